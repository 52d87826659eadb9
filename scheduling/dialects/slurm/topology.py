"""The options about sockets, cores and threads: -B and its three parts, --hint and the like."""

from scheduling.core import units
from scheduling.core.jobspec import JobSpec, Submission
from scheduling.dialects.options import ParsedOptions

HINTS = ("compute_bound", "memory_bound", "multithread", "nomultithread")
# The options that say what --hint would. As in Slurm, it gives way to them.
OVERRIDE_HINT = ("extra-node-info", "threads-per-core", "ntasks-per-core")
# The options from which the number of tasks may follow.
COUNT_TASKS = (
    *("extra-node-info", "sockets-per-node", "cores-per-socket", "threads-per-core"),
    "ntasks-per-socket",
)
_FIELDS = ("sockets_per_node", "cores_per_socket", "threads_per_core")


def minimum(text: str) -> int:
    """Parse a least number, which may be written as a range. `*`, for any, is 0."""
    if text in ("", "*"):
        return 0
    least, is_range, most = text.partition("-")
    if is_range and most not in ("", "*"):
        units.parse_count(most, units.parse_count(least))
    return units.parse_count(least)


def node_info(text: str) -> tuple[int, ...]:
    """Parse `SOCKETS[:CORES[:THREADS]]` into three minimums."""
    parts = text.split(":")
    if len(parts) > len(_FIELDS):
        raise ValueError("expected SOCKETS[:CORES[:THREADS]], such as 2:8:1")
    return tuple(map(minimum, [*parts, "", ""][: len(_FIELDS)]))


def hint(text: str) -> str:
    """Parse a list of hints into the one that decides. All but multithread use one thread."""
    words = text.lower().split(",")
    if not set(words) <= set(HINTS):
        raise ValueError(f"expected one of {', '.join(HINTS)}")
    return next(name for name in ("multithread", *HINTS) if name in words)


def apply(options: ParsedOptions, submission: Submission) -> None:
    """Apply -B and --hint. Each of the other options sets a field of its own."""
    spec = submission.spec
    for name, count in zip(_FIELDS, options.get("extra-node-info", ()), strict=False):
        if name.replace("_", "-") not in options:
            setattr(spec, name, count)
    if "hint" in options and options.has_any(*OVERRIDE_HINT):
        other = options.occurrences(*OVERRIDE_HINT)[0].name
        submission.warnings.append(f"--hint has no effect beside {other}")
    if options.has_any(*OVERRIDE_HINT):
        spec.hint = ""
    elif "hint" in options:
        spec.hint = options["hint"]
        spec.threads_per_core = spec.tasks_per_core = 0


def implied_tasks_per_node(spec: JobSpec) -> int:
    """Return the tasks on each node of a job that gives its nodes, and no number of tasks."""
    if not spec.max_nodes:
        return 1
    on_socket = (spec.cores_per_socket or 1) * (spec.threads_per_core or 1)
    if spec.tasks_per_socket and spec.sockets_per_node:
        on_socket = spec.tasks_per_socket
    return (spec.sockets_per_node or 1) * on_socket


def variables(spec: JobSpec) -> dict[str, object]:
    """Return the job's variables for these options, without their `SLURM_`."""
    given = {
        "HINT": spec.hint,
        "THREADS_PER_CORE": spec.threads_per_core,
        "NTASKS_PER_CORE": spec.tasks_per_core,
        "NTASKS_PER_SOCKET": spec.tasks_per_socket,
        "GPUS_PER_SOCKET": spec.gpus_per_socket,
    }
    return {name: value for name, value in given.items() if value}
