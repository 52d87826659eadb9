"""One description of a past run, which each system's reader fills in."""

import hashlib
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from uuid import UUID
from zoneinfo import ZoneInfo

from scheduling.core import units
from scheduling.core.errors import excerpt
from scheduling.indices import MAX_INDEX, MAX_TASKS, IndexSet

LONGEST_SECONDS = 10 * 366 * 86400
MAX_CORES = 100_000_000
_EARLIEST = 631152000  # 1990.


@dataclass(slots=True)
class ImportedRun:
    """Times are seconds since 1970. One that never started has no `started`."""

    original_id: str
    indices: IndexSet | None  # In an array. Several only if they never started.
    user: str
    submitted: float
    started: float | None
    ended: float
    name: str = ""
    project: str = ""
    label: str = ""  # An account, which stands for a project only if there is one of that name.
    queue: str = ""
    eligible: float | None = None
    seconds: float = 0  # Without suspension, where the system tells.
    ncpus: int = 1
    ngpus: int = 0
    mem_bytes: int = 0
    walltime_seconds: int | None = None
    hosts: list[str] = field(default_factory=list)
    parallel_environment: str = ""
    cause: str = "exit"  # As an attempt's.
    exit_code: int | None = None
    signal: int | None = None
    cpu_seconds: float = 0
    peak_mem_bytes: int = 0
    peak_vmem_bytes: int = 0
    sums: list[float] | None = None  # See ImportedRecord.
    is_part: bool = False  # Of a parallel job, whose own record has the charge.
    marks: tuple[object, ...] = ()  # Each tells it from the other records of its task.
    doubts: list[str] = field(default_factory=list)  # The report counts the runs that have each.

    def checked(self) -> "ImportedRun":
        if not self.user:
            raise ValueError("it names no user")
        for moment in filter(None, (self.submitted, self.started, self.eligible)):
            if not _EARLIEST < moment < time.time() + 86400:
                raise ValueError("one of its times is before 1990, or in the future")
        if not _EARLIEST < self.ended < time.time() + 86400:
            raise ValueError("its end is before 1990, or in the future")
        if self.ended < (self.started or 0):
            raise ValueError("it ends before it starts")
        if self.seconds > LONGEST_SECONDS:
            raise ValueError("it ran for over ten years")
        if max(self.ncpus, self.ngpus) > MAX_CORES or self.mem_bytes > units.MAX_BYTES:
            raise ValueError("its cores, GPUs or memory are beyond reason")
        if self.indices and (self.indices.last > MAX_INDEX or len(self.indices) > MAX_TASKS):
            raise ValueError(f"an array may have {MAX_TASKS:,} tasks, up to number {MAX_INDEX}")
        self.submitted = min(self.submitted or self.ended, self.started or self.ended)
        return self

    @property
    def task(self) -> str:
        return f"{self.original_id}[{self.indices or ''}] {self.user}"

    def keys(self, system: str) -> list[UUID]:
        """A record is known if any of these is. They are stored: never change how they are made."""
        texts = (f"{system} {self.task} {mark}".encode() for mark in self.marks)
        return [UUID(bytes=hashlib.sha256(text).digest()[:16]) for text in texts]


# With its line's number: a run, why a line is passed over, or why it is bad.
Found = tuple[int, ImportedRun | str | ValueError]
Reader = Callable[[Iterable[str], ZoneInfo], Iterator[Found]]


def whole(text: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError(f"{what} is {excerpt(text) or 'empty'}, not a whole number")
    return int(text)


def status(text: str, what: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise ValueError(f"{what} is {excerpt(text) or 'empty'}, not an exit status")
    return int(text)


def size(text: str, *, bare: int = 1) -> int:
    """Of what is only shown, and so is no reason to refuse a record."""
    try:
        return units.parse_size(text, bare=bare) if text else 0
    except ValueError:
        return 0


def limit(text: str, *, bare: int = 1) -> int | None:
    """Likewise. A word such as UNLIMITED gives none."""
    try:
        return units.parse_duration(text, bare=bare) or None
    except ValueError:
        return None


def duration(text: str, what: str) -> int:
    try:
        return units.parse_duration(text)
    except ValueError:
        raise ValueError(f"{what} is {excerpt(text) or 'empty'}, not a length of time") from None


def each_line(lines: Iterable[str], read: Callable[[str], ImportedRun | str]) -> Iterator[Found]:
    for number, line in enumerate(lines, 1):
        if (text := line.strip()) and not text.startswith("#"):
            try:
                found = read(text)
                if isinstance(found, ImportedRun) and not line.endswith("\n"):
                    raise ValueError("it has no line end, so it may have been cut short")
                yield number, found
            except ValueError as error:
                yield number, error
