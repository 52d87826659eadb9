"""Formats states, task ranges, sizes and resource requests as Grid Engine does."""

import signal

from portal.commands.common.pending_rows import ListedJob, ListedTask
from scheduling.core import units
from scheduling.core.states import ACTIVE, State
from scheduling.indices import IndexSet
from scheduling.models import Attempt, Job

_ACTIVE_STATES: dict[str, str] = {
    State.STARTING: "t",
    State.RUNNING: "r",
    State.SUSPENDED: "s",
    State.EXITING: "dr",
}


def state_letters(task: ListedTask) -> str:
    """Return the task's state as qstat shows it, such as `r` or `hqw`."""
    held = "h" if task.holds or task.blocked else ""
    if task.state in ACTIVE:
        return held + _ACTIVE_STATES[task.state]
    return "Eqw" if task.state == State.ERROR else held + "qw"


def task_list(indices: IndexSet) -> str:
    """Write indices as `3-8:1`, but a single one or a pair as `5` or `5,6`."""
    return ",".join(
        f"{piece.start}-{piece[-1]}:{piece.step}" if len(piece) > 2 else ",".join(map(str, piece))
        for piece in indices.ranges
    )


def submitted_range(job: Job) -> str:
    """Return an array's range as it was submitted: `FIRST-LAST:STEP`."""
    indices = job.spec.indices
    return job.spec.array_as_given or f"{indices.first}-{indices.last}:{indices.step}"


def slot_ranges(ranges: list[tuple[int, int]]) -> str:
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in ranges)


def gigabyte_seconds(attempt: Attempt) -> float:
    """Return Grid Engine's integral memory usage, estimated as peak memory times CPU time."""
    return float(attempt.cpu_seconds * attempt.peak_mem_bytes / units.GB)


def signal_name(attempt: Attempt) -> str:
    known = {member.value: member.name for member in signal.Signals}
    return known.get(attempt.signal or signal.SIGKILL, str(attempt.signal))


def size(number: float, digits: int = 1) -> str:
    for unit, scale in (("T", units.TB), ("G", units.GB), ("M", units.MB), ("K", units.KB)):
        if number >= scale:
            return f"{number / scale:.{digits}f}{unit}"
    return f"{number:.{digits}f}"


def requests(job: ListedJob) -> dict[str, str]:
    """Return the job's size and requirements as `-l` would state them."""
    spec = job.spec
    resources = {"h_rt": str(job.walltime_seconds)} if job.walltime_seconds else {}
    for rlimit, (soft, hard) in spec.process_limits.items():
        name = "vmem" if rlimit == "AS" else rlimit.lower()
        for prefix, value in (("s", soft), ("h", hard)):
            if value is not None:
                resources[f"{prefix}_{name}"] = str(value) if name == "cpu" else _exact_size(value)
    if spec.qos:
        resources["qos"] = spec.qos
    resources["memory"] = _exact_size(job.mem_bytes // job.ncpus)
    for name, minimum in spec.minimums.items():
        resources[name] = str(minimum) if name == "num_proc" else _exact_size(minimum)
    if job.ngpus:
        resources["gpus"] = str(job.ngpus)
    if spec.arch:
        resources["arch"] = spec.arch
    if hosts := "|".join(spec.hosts):
        resources["hostname"] = hosts
    return resources | spec.chunks[0].resources | spec.job_resources


def _exact_size(number: int) -> str:
    """Write `4G` for 4GB. A plain number of bytes keeps its B, as a bare number may mean GB."""
    text = units.format_exact_size(number)
    short = text.removesuffix("B")
    return text if short[-1:].isdigit() else short
