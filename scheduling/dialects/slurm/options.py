"""The options of sbatch and #SBATCH, most of which salloc and srun share.

To add an option, start with an `Option` in `SBATCH` below, and run `make docs`. An option that acts
on the node then passes through these files:

1. scheduling/core/jobspec.py: add a field with a default to `JobSpec`, and name it in the
   option's `sets=`. An option that does more is applied in __init__.py or resources.py here.
2. scheduling/models/jobs.py: if the field has no bearing on where the job can run, list it
   among the fields that `Job.shape` leaves out.
3. nodes/agent/protocol.py: add a key to `LaunchRequest`. An older agent will not know it.
4. scheduling/execution/launch_requests.py: fill that key in from the spec.
5. nodes/agent/launch/: act on it as the job starts.

An option that only sets a variable for the job needs step 1, and `Slurm.add_environment`.
"""

from dataclasses import replace
from functools import partial

from nodes.agent.launch import rlimits
from scheduling.core import units
from scheduling.dialects import checkpointing, containers, values
from scheduling.dialects.options import REQUIREMENTS, Option, OptionTable, one_of, yes_or_no
from scheduling.dialects.slurm import node_lists, parsers, step_parsers, topology

_count = units.parse_count
_ALWAYS_BOUND = "every job is bound to its cores and memory"
_NO_SUCH_FEATURE = "Fairway has no such feature"


def _nice(text: str) -> int:
    """Parse --nice into the job's priority, which has the opposite sign."""
    return -units.parse_count(text or "100", -2147483645, 2147483645)


def _appends(text: str) -> bool:
    return one_of("append", "truncate")(text) == "append"


def _limit_names(text: str) -> tuple[str, ...]:
    """Parse --propagate into the names of rlimits. With no value it means all of them."""
    words = {word.strip().removeprefix("RLIMIT_") for word in text.upper().split(",")} - {""}
    if not words <= {"ALL", "NONE", *rlimits.NAMES} or ("NONE" in words and len(words) > 1):
        raise ValueError(f"expected ALL, NONE, or some of {', '.join(rlimits.NAMES)}")
    return tuple(name for name in rlimits.NAMES if not words or words & {"ALL", name})


def _ignored(reason: str, *synopses: str) -> list[Option]:
    """Make options that are accepted with a warning. A synopsis is such as `-q --qos=NAME`."""
    pairs = (synopsis.partition("=") for synopsis in synopses)
    return [Option(names, argument, ignored=reason) for names, _, argument in pairs]


# fmt: off
_RESOURCE_OPTIONS = (
    Option("-n --ntasks", "N", "Tasks to make room for.", _count),
    Option("-c --cpus-per-task", "N", "Cores for each task.", _count),
    Option("-N --nodes", "MIN[-MAX]", "Nodes to use.", parsers.node_range),
    Option("--tasks-per-node --ntasks-per-node", "N", "Tasks on each node.", _count),
    Option("--mem", "SIZE", "Memory on each node; a number alone is MB, 0 is all.", parsers.memory),
    Option("--mem-per-cpu", "SIZE", "Memory for each core.", parsers.memory),
    Option("--mem-per-gpu", "SIZE", "Memory for each GPU.", parsers.memory),
    Option("--gres", "NAME[:TYPE]:N,...", "GPUs or site resources on each node.",
           parsers.generic_resources),
    Option("-G --gpus", "N|TYPE:N,...", "GPUs for the whole job.", parsers.gpu_counts),
    Option("--gpus-per-node", "N|TYPE:N,...", "GPUs on each node.", parsers.gpu_counts),
    Option("--gpus-per-task", "N|TYPE:N", "GPUs for each task.", parsers.gpu_counts),
    Option("--gpus-per-socket", "N|TYPE:N,...", "GPUs for each of --sockets-per-node.",
           parsers.gpu_counts),
    Option("--cpus-per-gpu", "N", "Cores for each GPU.", _count, sets="cpus_per_gpu"),
    Option("--ntasks-per-gpu", "N", "Tasks for each GPU.", _count),
    Option("--mincpus", "N", "Cores that each node must have.", _count),
    Option("-B --extra-node-info", "S[:C[:T]]", "The next three at once; * is any.",
           topology.node_info),
    Option("--sockets-per-node", "N", "Sockets that each node must have.", topology.minimum,
           sets="sockets_per_node"),
    Option("--cores-per-socket", "N", "Cores that each socket must have.", topology.minimum,
           sets="cores_per_socket"),
    Option("--threads-per-core", "N", "Threads that each core must have, and the most to use.",
           topology.minimum, sets="threads_per_core"),
    Option("--ntasks-per-socket", "N", "The most tasks on a socket.", _count,
           sets="tasks_per_socket"),
    Option("--ntasks-per-core", "N", "The most tasks on a core.", _count, sets="tasks_per_core"),
    Option("--hint", "HINT", "nomultithread, multithread, compute_bound or memory_bound.",
           topology.hint),
    Option("--tmp", "SIZE", "Scratch space on each node.",
           partial(units.parse_size, default_unit=units.MB)),
    Option("-L --licenses", "NAME[:N],...", "Site resources for the whole job.",
           parsers.generic_resources),
    Option("--exclusive", "[user]", "Share no node with other jobs."),
    Option("-C --constraint", "FEATURES", "Features that nodes must have, with & and |.",
           parsers.constraint, sets="features"),
    REQUIREMENTS,
    *checkpointing.OPTIONS,
    Option("-w --nodelist", "NODES|PATH", "Nodes that must be used.", node_lists.names_or_path),
    Option("-F --nodefile", "FILE", "A file of such nodes.", values.path),
    Option("-x --exclude", "NODES|PATH", "Nodes to avoid.", node_lists.names_or_path),
)

_IGNORED_OPTIONS = (
    *_ignored("queues, QOS and fair share set priority", "--priority=N"),
    *_ignored("a job gets its whole time limit or waits", "--time-min=TIME"),
    *_ignored("there are no deadlines", "--deadline=TIME"),
    *_ignored("the site decides whether cores are shared", "-s --oversubscribe", "-O --overcommit"),
    *_ignored("a job ends if it loses a node", "-k --no-kill=[off]"),
    *_ignored(
        "Fairway chooses the nodes, and knows no switches", "--switches=N", "--contiguous",
        "--spread-job", "--use-min-nodes",
    ),
    *_ignored("no cores are set aside for the system", "-S --core-spec=N", "--thread-spec=N"),
    *_ignored(_ALWAYS_BOUND, "--mem-bind=TYPE", "--gres-flags=FLAG"),
    *_ignored(
        _NO_SUCH_FEATURE, "--prefer=FEATURES", "--cpu-freq=F", "--gpu-freq=F", "--network=TYPE",
        "--profile=TYPE", "--acctg-freq=N", "--power=FLAGS", "--reboot", "--delay-boot=MINUTES",
        "--mcs-label=LABEL", "--batch=FEATURES", "--cluster-constraint=FEATURES",
        "--get-user-env=[MODE]",
    ),
)

SBATCH = OptionTable(
    "sbatch [options] [: options] ... [script [arguments]]",
    Option("-J --job-name", "NAME", "The job's name.", values.job_name, sets="name"),
    Option("-p --partition", "QUEUE,...", "Queues, of which any will do.", values.words,
           sets="queues"),
    Option("-A --account", "PROJECT", "The project to charge.", values.word, sets="project"),
    Option("-q --qos", "QOS", "The quality of service.", values.word, sets="qos"),
    Option("-t --time", "TIME", "The time limit: minutes, H:M:S or D-H:M:S.", parsers.time_limit,
           sets="walltime_seconds"),
    *_RESOURCE_OPTIONS,
    Option("-m --distribution", "NODES[:SOCKETS][,Pack]",
           "How srun lays tasks out: block, cyclic, plane=N or arbitrary.",
           step_parsers.distribution),
    Option("--gpu-bind", "TYPE",
           "The GPUs of srun's tasks: closest, single:N, per_task:N, map_gpu:, mask_gpu: or none.",
           step_parsers.gpu_binding),
    Option("-a --array", "LIST[%MAX]", "Run an array, at most MAX tasks at once.", values.array),
    Option("-d --dependency", "TYPE:ID,...",
           "after, afterok, afternotok, afterany, aftercorr, singleton or same.",
           parsers.dependencies),
    Option("--kill-on-invalid-dep", "yes|no", "Cancel the job if its dependency cannot be met.",
           yes_or_no, sets="cancel_if_dependency_fails"),
    Option("-b --begin", "TIME", "The earliest start: 16:00, now+1hour, 2030-01-31T08:00."),
    Option("-H --hold", help="Submit the job held."),
    Option("--nice", "[N]", "Take N points off its priority.", _nice, sets="priority"),
    Option("--reservation", "NAME", "The reservation to run in.", values.word,
           sets="reservation"),
    Option("-D --chdir", "DIRECTORY", "Start there, not in this directory.", values.path),
    Option("-o --output", "PATH", "The output file; %j %A %a %x %u %N are filled in.",
           parsers.path_template, sets="stdout"),
    Option("-e --error", "PATH", "The error file; by default the output file.",
           parsers.path_template, sets="stderr"),
    Option("-i --input", "PATH", "The file for standard input.",
           parsers.path_template, sets="stdin"),
    Option("--open-mode", "append|truncate", "How to open existing output files.", _appends,
           sets="append"),
    Option("--export", "ALL|NONE|NAME[=VALUE],...", "Variables for the job (ALL)."),
    Option("--propagate", "[LIMIT,...]",
           "Your ulimits to pass on, or ALL or NONE (CORE,FSIZE,NOFILE,STACK).", _limit_names),
    Option("--gid", "GROUP", "Run with this Unix group of yours.", values.word),
    replace(containers.OPTION, extension=False),
    Option("--wrap", "COMMAND", "Run this command in place of a script."),
    Option("--mail-type", "TYPE,...", "BEGIN, END, FAIL, REQUEUE, TIME_LIMIT, ARRAY_TASKS, ALL.",
           parsers.mail_types),
    Option("--mail-user", "ADDRESS,...", "Who gets the mail.", values.addresses, sets="mail_to"),
    Option("--signal", "SIGNAL[@SECONDS]",
           "Signal srun's tasks before the time limit; after B:, the script.",
           parsers.warning_signal, sets="warning_signals"),
    Option("--requeue", help="The job may be run again (the default)."),
    Option("--no-requeue", help="The job may not be run again."),
    Option("--comment", "TEXT", "A label for the job."),
    Option("--wckey", "TEXT", "Another label."),
    Option("-W --wait", help="Wait for the job, and exit with its status."),
    Option("--wait-all-nodes", "0|1", "A job always starts with all of its nodes ready."),
    Option("--parsable", help="Print only the job's id."),
    Option("-Q --quiet", help="Do not print the job's id."),
    Option("-v --verbose", help="Accepted; there is no more to say."),
    Option("--test-only", help="Only say when the job would start."),
    Option("--ignore-pbs", help="Do not read other systems' directives."),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    *_IGNORED_OPTIONS,
    Option("--uid", "USER", refused="a job always runs as its owner"),
    Option("--bb", "SPEC", refused="there are no burst buffers"),
    Option("--bbf", "FILE", refused="there are no burst buffers"),
    Option("--export-file", "FILE", refused="set the variables, and use --export"),
    Option("-V --version", help="Print the version."),
    Option("-h --usage --help", help="Print this text."),
)
# fmt: on

_ONLY_FOR_SCRIPTS = (
    "array", "output", "error", "input", "open-mode", "export", "wrap", "requeue", "no-requeue",
    "wait", "parsable", "test-only", "ignore-pbs",
)  # fmt: skip
ALLOCATION_OPTIONS = (  # The options that salloc and srun share.
    *(option for option in SBATCH.options if option.key not in _ONLY_FOR_SCRIPTS),
    Option("-I --immediate", "[SECONDS]", "Start at once, or within that time, or not at all.",
           step_parsers.patience),
)  # fmt: skip
# The options of a job that its steps inherit, with the variables by which srun learns of them.
STEP_DEFAULTS = {"distribution": "SLURM_DISTRIBUTION", "gpu-bind": "SLURM_GPU_BIND"}

# The variables that stand for options. They override directives, but not the command line.
FROM_ENVIRONMENT = {
    f"SBATCH_{name}": f"--{option}"
    for name, option in {
        "ACCOUNT": "account",
        "ARRAY_INX": "array",
        "CONSTRAINT": "constraint",
        "CONTAINER": "container",
        "CPUS_PER_GPU": "cpus-per-gpu",
        "DISTRIBUTION": "distribution",
        "ERROR": "error",
        "EXPORT": "export",
        "GPU_BIND": "gpu-bind",
        "GPUS": "gpus",
        "GPUS_PER_NODE": "gpus-per-node",
        "GPUS_PER_TASK": "gpus-per-task",
        "GRES": "gres",
        "HINT": "hint",
        "INPUT": "input",
        "JOB_NAME": "job-name",
        "MEM_PER_CPU": "mem-per-cpu",
        "MEM_PER_GPU": "mem-per-gpu",
        "MEM_PER_NODE": "mem",
        "OPEN_MODE": "open-mode",
        "OUTPUT": "output",
        "PARTITION": "partition",
        "QOS": "qos",
        "RESERVATION": "reservation",
        "SIGNAL": "signal",
        "THREADS_PER_CORE": "threads-per-core",
        "TIMELIMIT": "time",
        "WCKEY": "wckey",
    }.items()
}
