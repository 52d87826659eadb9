"""The memory of a site's processes: what each had after the set-up, and the most since then."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import holders, megabytes, process_tree
from tests.support.site import Site

_ENDED = (OSError, StopIteration)  # What reading the memory of a process that has ended raises.
_RESET_PEAK = "5"  # For /proc/PID/clear_refs.


class Growth(NamedTuple):
    megabytes: float
    role: str


def roles(site: Site) -> dict[int, str]:
    """The controller's processes, each with the name under which it keeps its record."""
    records = (site.home / "private/processes").glob("*/*-*")
    named = {int(path.name.rpartition("-")[2]): path.parent.name for path in records}
    return {pid: named.get(pid, "other") for pid in process_tree(site.process.pid)}


def loop_pid(site: Site) -> int:
    return next(pid for pid, role in roles(site).items() if role == "loop")


class MemoryWatch:
    """Compares each process with its size when the watch was made.

    A later process is compared with the smallest earlier one in the same role. The peak is the
    kernel's own, so a spike between two samples is not missed.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._agents = dict.fromkeys(holders(site.spool / "news"), "agent")
        self._roles: dict[int, str] = {}
        self._baselines = self._read("VmRSS")
        self._peaks: dict[int, float] = {}

    def reset_peaks(self) -> None:
        self._peaks = {}
        for pid in self._read("VmRSS"):
            with suppress(FileNotFoundError, ProcessLookupError):
                Path(f"/proc/{pid}/clear_refs").write_text(_RESET_PEAK)

    def sample(self) -> None:
        """Read the peaks. Call it often, since a process's peak is lost when it ends."""
        self._peaks |= self._read("VmHWM")

    def peak_growth(self) -> Growth:
        return self._largest_growth(self._peaks)

    def present_growth(self) -> Growth:
        return self._largest_growth(self._read("VmRSS"))

    def _read(self, measure: str) -> dict[int, float]:
        sizes = {}
        for pid, role in (roles(self._site) | self._agents).items():
            with suppress(*_ENDED):
                sizes[pid] = megabytes(pid, measure)
                self._roles[pid] = role
        return sizes

    def _largest_growth(self, sizes: dict[int, float]) -> Growth:
        return max(
            Growth(size - self._baseline(pid), self._roles[pid]) for pid, size in sizes.items()
        )

    def _baseline(self, pid: int) -> float:
        if pid in self._baselines:
            return self._baselines[pid]
        role = self._roles[pid]
        alike = [size for other, size in self._baselines.items() if self._roles[other] == role]
        return min(alike or self._baselines.values())
