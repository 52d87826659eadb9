"""Values as Grid Engine writes them."""

import signal

from scheduling.core import units
from scheduling.core.states import ACTIVE, State
from scheduling.indices import IndexSet
from scheduling.models import Attempt, Job, Task

_RUNNING: dict[str, str] = {
    State.STARTING: "t",
    State.RUNNING: "r",
    State.SUSPENDED: "s",
    State.EXITING: "dr",
}


def state_letters(task: Task) -> str:
    held = "h" if task.holds or task.blocked else ""
    if task.state in ACTIVE:
        return held + _RUNNING[task.state]
    return "Eqw" if task.state == State.ERROR else held + "qw"


def task_list(indices: IndexSet) -> str:
    """`3-8:1`, but `5` and `5,6`."""
    return ",".join(
        f"{piece.start}-{piece[-1]}:{piece.step}" if len(piece) > 2 else ",".join(map(str, piece))
        for piece in indices.pieces
    )


def submitted_range(job: Job) -> str:
    indices = job.spec.indices
    return job.spec.array_as_given or f"{indices.first}-{indices.last}:{indices.step}"


def gigabyte_seconds(attempt: Attempt) -> float:
    """Memory at its peak, times CPU time."""
    return float(attempt.cpu_seconds * attempt.peak_mem_bytes / units.GB)


def signal_name(attempt: Attempt) -> str:
    known = {member.value: member.name for member in signal.Signals}
    return known.get(attempt.signal or signal.SIGKILL, str(attempt.signal))


def size(number: float, digits: int = 1) -> str:
    for unit, scale in (("T", units.TB), ("G", units.GB), ("M", units.MB), ("K", units.KB)):
        if number >= scale:
            return f"{number / scale:.{digits}f}{unit}"
    return f"{number:.{digits}f}"


def requests(job: Job) -> dict[str, str]:
    """The job's size and requirements as `-l` would state them."""
    spec = job.spec
    found = {"h_rt": str(job.walltime_seconds)} if job.walltime_seconds else {}
    names = {"AS": "vmem", "RSS": "rss", "CPU": "cpu"}
    for limit, pair in spec.process_limits.items():
        for kind, value in zip("sh", pair, strict=True):
            if value is not None:
                text = str(value) if limit == "CPU" else _exact(value)
                found[f"{kind}_{names.get(limit, limit.lower())}"] = text
    found["memory"] = _exact(job.mem_bytes // job.ncpus)
    found |= {
        name: str(v) if name == "num_proc" else _exact(v) for name, v in spec.minimums.items()
    }
    others = {"gpus": str(job.ngpus or ""), "arch": spec.arch, "hostname": "|".join(spec.hosts)}
    return (
        found
        | {n: v for n, v in others.items() if v}
        | spec.chunks[0].resources
        | spec.job_resources
    )


def _exact(number: int) -> str:
    text = units.exact_size(number)
    return text.removesuffix("B") + "B" * text[-2:-1].isdigit()
