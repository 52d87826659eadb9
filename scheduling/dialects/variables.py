"""Decides which of the submitter's environment variables a job gets."""

import re

from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import Submission
from scheduling.core.units import KB, MB, format_size
from scheduling.dialects import mpi

MAX_ENVIRONMENT_BYTES = 1 * MB
MAX_VARIABLE_BYTES = 127 * KB  # Linux starts no program with a longer variable or argument.

_NAME = r"[A-Za-z_]\w*"
_NEXT = rf"(?:,\s*(?={_NAME}(?:[=,]|\Z))|,?\Z)"
_ITEM = re.compile(
    rf"""({_NAME}) (?: = (?: "([^"]*)" | '([^']*)' | (.*?) (?!(?<=\\),) ) )? {_NEXT}""",
    re.X | re.S | re.A,
)
# Variables that describe a running job, which a job that it submits must not inherit. Slurm's
# settings for srun are inherited.
_NOT_INHERITED = re.compile(
    r"PBS_(?!DPREFIX|DEFAULT).*|SGE_(?!ROOT|CELL).*|SLURMD_NODENAME"
    r"|FAIRWAY_(JOB_.*|CHECKPOINT_DIR|RESTART_DIR|RESTARTED)"
    r"|SLURM_(JOB.*|ARRAY_.*|STEP.*|N(TASKS.*|PROCS|NODES|ODE.*)|MEM_PER_.*|CPUS_.*|GPUS.*|SUBMIT_.*"
    r"|TASKS?_.*|PROCID|LOCALID|GTIDS|RESTART_COUNT|EXPORT_ENV|THREADS_PER_CORE|CONTAINER"
    r"|HET_SIZE|.*_HET_GROUP_\d+)"
    r"|JOB_(ID|NAME|SCRIPT)|NSLOTS|NHOSTS|NQUEUES|PE|PE_HOSTFILE|RESTARTED|CUDA_VISIBLE_DEVICES"
)
# What srun adds for a task. Outside a step, these are the user's own settings.
_OF_STEP = re.compile(
    r"PMI_(FD|RANK|SIZE|JOBID)|PMIX_(?!MCA_|INSTALL_PREFIX).*|OMPI_MCA_schizo|SRUN_DEBUG"
    r"|SLURM_(CPU_BIND.*|DISTRIBUTION|OVERCOMMIT|LAUNCH_.*|SRUN_.*|TOPOLOGY_.*|UMASK)"
    r"|SLURM_DIST_PLANESIZE|I_MPI_NODEMAP_ALGORITHM"
)


def parse_list(text: str) -> dict[str, str | None]:
    """Parse `A,B=1,C='x,y'`. A name without a value maps to None.

    A comma is part of a value if it is escaped, or if no name follows it.
    """
    if len(text) > MAX_ENVIRONMENT_BYTES:
        raise ValueError(f"variables may fill {format_size(MAX_ENVIRONMENT_BYTES)} at most")
    variables: dict[str, str | None] = {}
    position = 0
    while position < len(text) or not variables:
        if not (match := _ITEM.match(text, position)):
            raise ValueError(f"expected NAME or NAME=value at '{excerpt(text[position:])}'")
        name, double, single, bare = match.groups()
        quoted = single if double is None else double
        variables[name] = quoted if bare is None else bare.replace("\\,", ",")
        position = match.end()
    return variables


def export(submission: Submission, variables: dict[str, str | None]) -> None:
    """Pass these variables to the job. A variable without a value gets the submitter's."""
    for name, value in variables.items():
        if value is None:
            value = submission.origin.environment.get(name)
        if value is None:
            submission.warnings.append(f"{name} is not set here, so the job does not get it")
        else:
            submission.variables[name] = value


def inherited(environment: dict[str, str]) -> dict[str, str]:
    """Return the part of the submitter's environment that `qsub -V` or sbatch passes on."""
    set_for_mpi = mpi.VARIABLES if "FAIRWAY_JOB_ID" in environment else ()
    kept = (name for name in environment if not _NOT_INHERITED.fullmatch(name))
    if "SLURM_STEP_ID" in environment:
        kept = (name for name in kept if not _OF_STEP.fullmatch(name))
    return {name: environment[name] for name in kept if name not in set_for_mpi}


def check_size(environment: dict[str, str], arguments: list[str]) -> None:
    """Raise if the environment and arguments are too large for a program to start with."""
    items = [f"{name}={value}" for name, value in environment.items()] + arguments
    # The kernel also counts each item's pointer and its closing NUL.
    sizes = [len(item.encode("utf-8", "replace")) + 9 for item in items]
    if sizes and max(sizes) > MAX_VARIABLE_BYTES:
        name = excerpt(items[sizes.index(max(sizes))].partition("=")[0])
        limit = format_size(MAX_VARIABLE_BYTES)
        raise RequestError(
            ErrorCode.TOO_BIG, f"{name}: a variable or argument may be {limit} at most"
        )
    if sum(sizes) > MAX_ENVIRONMENT_BYTES:
        raise RequestError(
            ErrorCode.TOO_BIG,
            f"the job's environment and arguments fill {sum(sizes):,} bytes; "
            f"the limit is {format_size(MAX_ENVIRONMENT_BYTES)} ({MAX_ENVIRONMENT_BYTES:,})",
        )
