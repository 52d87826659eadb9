"""Works out what one run of a job gets on its node: variables, files, limits and output paths."""

from typing import NamedTuple

from nodes.agent.launch.rlimits import MAX_VALUE, Limits
from scheduling.core.jobspec import JobSpec
from scheduling.core.units import format_duration, format_size
from scheduling.dialects import DIALECTS, mpi
from scheduling.dialects.base import JobEnvironment, RunContext

# Variables that differ between a job's nodes. So do the paths that each node fills in itself.
PER_NODE_VARIABLES = (
    *("HOSTNAME", "ARC", "SGE_ARCH", "PBS_NODENUM", "SLURMD_NODENAME"),
    *("SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_NODEID"),
    *("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
)
SUBMIT_DIR_VARIABLES = ("PBS_O_WORKDIR", "SGE_O_WORKDIR", "SLURM_SUBMIT_DIR")


class OutputPath(NamedTuple):
    """Where an output stream goes. If `path` is a directory, the file is `name_in_directory`."""

    path: str
    name_in_directory: str


def fill_path(template: str, spec: JobSpec, run: RunContext) -> str:
    """Fill in the fields of a path template: see paths.py."""
    return template.format(
        job=run.job,
        number=run.number,
        index=DIALECTS[spec.dialect].index_outside_array if run.index is None else run.index,
        name=spec.name,
        user=run.user,
        node=run.shares[0].node if run.shares else "%N",
        server=run.server,
        pbs_id=run.pbs_id,
    )


def output_paths(spec: JobSpec, run: RunContext) -> tuple[OutputPath, OutputPath | None]:
    """Return where stdout and stderr go. None for stderr means that it is joined to stdout."""

    def target(stream: str) -> OutputPath:
        path, name = DIALECTS[spec.dialect].default_output(spec, stream)
        return OutputPath(
            fill_path(getattr(spec, stream) or path, spec, run), fill_path(name, spec, run)
        )

    out, error = target("stdout"), target("stderr")
    if spec.join == "error" and error.path:
        return error, None
    if spec.join or not error.path:
        return out, None
    return out, error


def build(spec: JobSpec, run: RunContext, also: str = "") -> JobEnvironment:
    """Build the job's environment on one node, with the variables of its dialects and of `also`."""
    memory = format_size(run.shares[0].mem_bytes)
    environment = JobEnvironment(
        variables={"FAIRWAY_JOB_ID": str(run.job), "FAIRWAY_JOB_NODE": run.here.node}
    )
    mpi.add_environment(spec, run, environment)
    environment.notes["memory"] = (
        f"Cgroup mem limit exceeded: job {run.job} was killed for using more than its {memory}"
    )
    if spec.walltime_seconds:
        environment.notes["walltime"] = (
            f"Job {run.job} was killed at the end of its walltime, "
            f"{format_duration(spec.walltime_seconds)}"
        )
    for name in filter(
        None, (also if also != spec.dialect else "", spec.second_dialect, spec.dialect)
    ):
        DIALECTS[name].add_environment(spec, run, environment)
    return environment


def process_limits(spec: JobSpec, run: RunContext) -> Limits:
    """Return the job's rlimits on one node. Grid Engine's are multiplied by the slots there."""
    slots = sum(run.here.chunks) if spec.limits_per_slot else 1
    limits = dict(spec.process_limits)
    if "AS" in limits:
        limits.setdefault("DATA", limits["AS"])

    def scaled(value: int | None) -> int | None:
        return None if value is None else min(value * slots, MAX_VALUE)

    return {name: (scaled(soft), scaled(hard)) for name, (soft, hard) in limits.items()}
