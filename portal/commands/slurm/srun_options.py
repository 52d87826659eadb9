"""The options of srun, the variables that stand for them, and the parts of `srun a : b`."""

import re
from itertools import pairwise

from portal.commands.common.call import Call
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import MAX_COMPONENTS
from scheduling.dialects import values, variables
from scheduling.dialects.options import Option, OptionTable, ParsedOptions, one_of
from scheduling.dialects.slurm import step_parsers
from scheduling.dialects.slurm.options import ALLOCATION_OPTIONS

MPI_TYPES = ("none", "pmi2", "pmix")
MAX_PROGRAMS = 128
OUTPUTS = ("output", "error")  # Each component of a heterogeneous job may have its own.


def _mpi_type(text: str) -> str:
    name = re.sub(r"(?<=^pmix)_v\d$", "", text.lower())
    return one_of(*MPI_TYPES, "list")({"pmi": "pmi2", "openmpi": "pmix"}.get(name, name))


def _accelerator_letters(text: str) -> str:
    if not re.fullmatch("[gmnv]+", text):
        raise ValueError("expected some of the letters g, n and v")
    return text


def _from_zero(text: str) -> int:
    return units.parse_count(text, 0)


def _offsets(text: str) -> list[int]:
    """Parse --het-group into the numbers of components, in order."""
    offsets: set[int] = set()
    for item in text.removeprefix("[").removesuffix("]").split(","):
        first, dash, last = item.partition("-")
        low = units.parse_count(first, 0, MAX_COMPONENTS - 1)
        high = units.parse_count(last, low, MAX_COMPONENTS - 1) if dash else low
        offsets.update(range(low, high + 1))
    return sorted(offsets)


# fmt: off
# These apply to the whole step, so only the first program of `a : b` may set them.
WHOLE_STEP_OPTIONS = (
    Option("-l --label", help="Start each line of output with the task's rank."),
    Option("-u --unbuffered", help="Pass output on without waiting for the end of a line."),
    Option("-o --output", "PATH|RANK|none", "The tasks' output file; %t is the rank.", values.path),
    Option("-e --error", "PATH|RANK|none", "The tasks' error file.", values.path),
    Option("-i --input", "PATH|RANK|none", "The tasks' input. By default each gets srun's own."),
    Option("--open-mode", "append|truncate", "How to open those.", one_of("append", "truncate")),
    Option("-K --kill-on-bad-exit", "[0|1]", "End the other tasks when one fails."),
    Option("-W --wait", "SECONDS", "End the other tasks so long after the first has ended.",
           _from_zero),
    Option("--overlap", help="Share cores, GPUs and memory with other steps, and do not wait."),
    Option("--mpi", "TYPE", "PMI-1, PMI-2 and PMIx are all offered, unless it is none; or list.",
           _mpi_type),
    Option("--pty", help="Give the first task a terminal."),
    Option("--bcast", "[PATH]", "Copy the program to each node first."),
    Option("--compress", "[TYPE]", "Accepted; the copy is not compressed."),
    Option("--task-prolog", "PATH", "Run this before each task; it can print `export NAME=VALUE`."),
    Option("--task-epilog", "PATH", "Run this after each task."),
    Option("--prolog", "PATH", "Run this once, before the step."),
    Option("--epilog", "PATH", "Run this once, after the step."),
    Option("-X --disable-status", help="Pass Ctrl-C on to the tasks at once."),
    Option("--quit-on-interrupt", help="End the step at the first Ctrl-C."),
    Option("-E --preserve-env", help="Leave SLURM_NTASKS and SLURM_NNODES as the job has them."),
)
PROGRAM_OPTIONS = (
    Option("--multi-prog", help="The program is a file with a command for each rank."),
    Option("--exact", help="Confine the step to its tasks' cores, as -c also does."),
    Option("--whole", help="Take all of the job's cores on the step's nodes."),
    Option("-O --overcommit", help="Allow more tasks than cores."),
    Option("-r --relative", "N", "Start at the job's Nth node, counted from 0.", _from_zero),
    Option("--cpu_bind --cpu-bind", "TYPE",
           "none, threads, cores, sockets, ldoms, rank, map_cpu: or mask_cpu:; and verbose.",
           step_parsers.cpu_binding),
    Option("--accel-bind", "g|n|v", "With g, as --gpu-bind=closest.", _accelerator_letters),
    Option("--export", "ALL|NONE|NAME[=VALUE],...", "Variables for the tasks (ALL).",
           variables.parse_list),
)
# fmt: on
JOB_OPTIONS = tuple(option for option in ALLOCATION_OPTIONS if option.key != "overcommit")
OPTIONS = OptionTable(
    "srun [options] program [arguments] [: [options] program [arguments]] ...",
    *WHOLE_STEP_OPTIONS,
    *PROGRAM_OPTIONS,
    Option("--x11", "[WHICH]", "Show its windows on your DISPLAY."),
    Option("--jobid", "JOB", "Run in that job of yours."),
    Option("--pack-group --het-group", "N,N-N", "Run in these components of the job.", _offsets),
    *JOB_OPTIONS,
    *(
        Option(names, "N", ignored="srun has no daemons or ports of Slurm's")
        for names in ("-T --threads", "--slurmd-debug", "--msg-timeout")
    ),
    Option("--resv-ports", "[N]", ignored="srun has no daemons or ports of Slurm's"),
    Option("--test-only", help="Only say when a new job of this size would start."),
)

# The variables that stand for options, weakest first. The command line overrides them all.
_FROM_ENVIRONMENT = {
    **{
        f"SLURM_{name}": f"--{option}"
        for name, option in {
            "ACCOUNT": "account", "BCAST": "bcast", "CONSTRAINT": "constraint",
            "CPU_BIND": "cpu-bind", "CPUS_PER_GPU": "cpus-per-gpu",
            "CPUS_PER_TASK": "cpus-per-task", "DISTRIBUTION": "distribution", "EPILOG": "epilog",
            "EXPORT_ENV": "export", "GPU_BIND": "gpu-bind", "GPUS": "gpus",
            "GPUS_PER_NODE": "gpus-per-node", "GPUS_PER_TASK": "gpus-per-task", "GRES": "gres",
            "HINT": "hint", "NTASKS_PER_CORE": "ntasks-per-core",
            "NTASKS_PER_SOCKET": "ntasks-per-socket", "THREADS_PER_CORE": "threads-per-core",
            "IMMEDIATE": "immediate", "JOB_NAME": "job-name", "KILL_BAD_EXIT": "kill-on-bad-exit",
            "MEM_PER_CPU": "mem-per-cpu", "MEM_PER_GPU": "mem-per-gpu", "MEM_PER_NODE": "mem",
            "MPI_TYPE": "mpi", "NNODES": "nodes", "JOB_NUM_NODES": "nodes", "NPROCS": "ntasks",
            "NTASKS": "ntasks", "NTASKS_PER_GPU": "ntasks-per-gpu",
            "NTASKS_PER_NODE": "ntasks-per-node", "OPEN_MODE": "open-mode",
            "PARTITION": "partition", "PROLOG": "prolog", "QOS": "qos", "REMOTE_CWD": "chdir",
            "RESERVATION": "reservation", "SIGNAL": "signal", "STDERRMODE": "error",
            "STDINMODE": "input", "STDOUTMODE": "output", "TASK_EPILOG": "task-epilog",
            "TASK_PROLOG": "task-prolog", "TIMELIMIT": "time", "WAIT": "wait", "WCKEY": "wckey",
            "WORKING_DIR": "chdir",
        }.items()
    },
    "SRUN_CPUS_PER_TASK": "--cpus-per-task", "SRUN_EXPORT_ENV": "--export",
    "SRUN_ERROR": "--error", "SRUN_INPUT": "--input", "SRUN_OUTPUT": "--output",
}  # fmt: skip
_FLAGS_FROM_ENVIRONMENT = {
    "SLURM_DISABLE_STATUS": "--disable-status", "SLURM_EXACT": "--exact",
    "SLURM_EXCLUSIVE": "--exclusive", "SLURM_LABELIO": "--label",
    "SLURM_OVERCOMMIT": "--overcommit",
    "SLURM_OVERLAP": "--overlap", "SLURM_UNBUFFEREDIO": "--unbuffered", "SLURM_WHOLE": "--whole",
}  # fmt: skip
# A job has these too, to describe itself. In a job, only a value that differs asks for anything.
_DESCRIBE_THE_JOB = re.compile(
    r"SLURM_(N(?!TASKS_PER_(CORE|SOCKET))[A-Z_]+|JOB_NUM_NODES|CPUS_PER_TASK|GPUS.*|MEM_PER_CPU)"
)
# In a job, these never do: they describe its name, one of its nodes, or an enclosing step.
_NOT_READ_IN_A_JOB = {"SLURM_JOB_NAME", "SLURM_MEM_PER_NODE"}
_NOT_READ_IN_A_STEP = {"SLURM_NNODES", "SLURM_NPROCS", "SLURM_CPU_BIND", "SLURM_OVERCOMMIT"}
# Options that say the same thing in different ways. The command line's replaces the variables'.
_ALTERNATIVES = (
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"gpus", "gpus-per-node", "gpus-per-task", "gres"},
    {"exact", "exclusive", "whole"},
    {"hint", "extra-node-info", "threads-per-core", "ntasks-per-core"},
)


def parse(arguments: list[str]) -> list[ParsedOptions]:
    """Return the options and the command of each program. One with no command gets the next's."""
    segments: list[list[str]] = [[]]
    for word in arguments:
        if word == ":":
            segments.append([])
        else:
            segments[-1].append(word)
    if len(segments) > MAX_PROGRAMS:
        raise RequestError(ErrorCode.TOO_BIG, f"a step may have {MAX_PROGRAMS} programs at most")
    programs = [OPTIONS.scan(words) for words in segments]
    for program, following in reversed(list(pairwise(programs))):
        program.operands = program.operands or following.operands
    for program in programs[1:]:
        for given in program.given:
            is_whole = given.option in WHOLE_STEP_OPTIONS or given.option.key in ("time", "jobid")
            is_whole &= given.option.key not in OUTPUTS
            if is_whole and programs[0].get(given.option.key) != given.value:
                message = (
                    f"{given.name} applies to the whole step: give it before the first program"
                )
                raise RequestError(ErrorCode.UNSUPPORTED, message)
    return programs


def with_words(options: ParsedOptions, *words: str) -> ParsedOptions:
    """Return the options as if these words had followed them on the command line."""
    return ParsedOptions([*options.given, *OPTIONS.scan(words).given], options.operands)


def with_variables(
    call: Call, options: ParsedOptions, job_variables: dict[str, str] | None
) -> ParsedOptions:
    """Add the options that the caller's variables stand for. A new job has no `job_variables`."""
    environment = call.environment
    unread: set[str] = set()
    if job_variables is not None:
        # The size of the caller's own job says nothing of a step in another.
        is_other = environment.get("SLURM_JOB_ID") not in (None, job_variables["SLURM_JOB_ID"])
        described = filter(_DESCRIBE_THE_JOB.fullmatch, _FROM_ENVIRONMENT)
        unread = {n for n in described if is_other or environment.get(n) == job_variables.get(n)}
        unread |= _NOT_READ_IN_A_JOB
    if "SLURM_STEP_ID" in environment:
        is_outer_binding = "SLURM_CPU_BIND_TYPE" in environment
        unread |= _NOT_READ_IN_A_STEP - (set() if is_outer_binding else {"SLURM_CPU_BIND"})
    words = call.options_from({n: o for n, o in _FROM_ENVIRONMENT.items() if n not in unread})
    for name, flag in _FLAGS_FROM_ENVIRONMENT.items():
        if name not in unread and environment.get(name, "0").lower() not in ("0", "no", "false"):
            words.append(flag)
    replaced = {given.option.key for given in options.given}
    replaced = replaced.union(*(keys for keys in _ALTERNATIVES if keys & replaced))
    implied = [given for given in OPTIONS.scan(words).given if given.option.key not in replaced]
    return ParsedOptions([*implied, *options.given], options.operands)
