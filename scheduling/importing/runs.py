"""`ImportedRun`, the description of a past run that each system's reader fills in.

The parsers that the readers share are here too. They raise ValueError, naming the field as `what`.
"""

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

MAX_RUN_SECONDS = 10 * 366 * 86400
MAX_CORES = 100_000_000
_EARLIEST = 631152000  # 1990.
SGE_SUMS = ("ru_wallclock", "ru_utime", "ru_stime", "cpu", "mem", "io", "iow")  # Stored in order.


@dataclass(slots=True)
class ImportedRun:
    """A run from another system. Times are seconds since 1970; `started` may be None."""

    original_id: str
    indices: IndexSet | None  # None outside an array. Only tasks that never started share a record.
    user: str
    submitted: float
    started: float | None
    ended: float
    name: str = ""
    project: str = ""
    label: str = ""  # An account, which stands for a project only if there is one of that name.
    queue: str = ""
    eligible: float | None = None
    seconds: float = 0  # Time spent suspended is left out, where the system records it.
    ncpus: int = 1
    ngpus: int = 0
    mem_bytes: int = 0
    walltime_seconds: int | None = None
    hosts: list[str] = field(default_factory=list)
    parallel_environment: str = ""
    cause: str = "exit"  # One of the values of `Attempt.cause`.
    exit_code: int | None = None
    signal: int | None = None
    cpu_seconds: float = 0
    peak_mem_bytes: int = 0
    peak_vmem_bytes: int = 0
    sums: list[float] | None = None  # Grid Engine's figures, in the order of `SGE_SUMS`.
    is_part: bool = False  # A slave record of a parallel job, whose main record has the charge.
    # Each mark alone distinguishes this record from the others of its task.
    identity_marks: tuple[object, ...] = ()
    warnings: list[str] = field(default_factory=list)  # The report counts the runs that have each.

    def validated(self) -> "ImportedRun":
        """Return the run if its values are plausible, with a missing submission time filled in."""
        if not self.user:
            raise ValueError("it names no user")
        for moment in filter(None, (self.submitted, self.started, self.eligible)):
            if not _EARLIEST < moment < time.time() + 86400:
                raise ValueError("one of its times is before 1990, or in the future")
        if not _EARLIEST < self.ended < time.time() + 86400:
            raise ValueError("its end is before 1990, or in the future")
        if self.ended < (self.started or 0):
            raise ValueError("it ends before it starts")
        if self.seconds > MAX_RUN_SECONDS:
            raise ValueError("it ran for over ten years")
        if max(self.ncpus, self.ngpus) > MAX_CORES or self.mem_bytes > units.MAX_BYTES:
            raise ValueError("its cores, GPUs or memory are beyond reason")
        if self.indices and (self.indices.last > MAX_INDEX or len(self.indices) > MAX_TASKS):
            raise ValueError(f"an array may have {MAX_TASKS:,} tasks, up to number {MAX_INDEX}")
        self.submitted = min(self.submitted or self.ended, self.started or self.ended)
        return self

    @property
    def task(self) -> str:
        """A text that names the run's task in the system that ran it."""
        return f"{self.original_id}[{self.indices or ''}] {self.user}"

    def keys(self, system: str) -> list[UUID]:
        """Return the keys by which a repeated record is recognised; any one is enough.

        They are stored, so never change how they are made.
        """
        texts = (f"{system} {self.task} {mark}".encode() for mark in self.identity_marks)
        return [UUID(bytes=hashlib.sha256(text).digest()[:16]) for text in texts]


# A line's number, with a run, the reason for skipping the line, or the error in it.
ParsedLine = tuple[int, ImportedRun | str | ValueError]
Reader = Callable[[Iterable[str], ZoneInfo], Iterator[ParsedLine]]


def parse_whole_number(text: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError(f"{what} is {excerpt(text) or 'empty'}, not a whole number")
    return int(text)


def parse_exit_status(text: str, what: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise ValueError(f"{what} is {excerpt(text) or 'empty'}, not an exit status")
    return int(text)


def parse_size_or_zero(text: str, *, default_unit: int = 1) -> int:
    """Parse a size that is only shown, so that a bad one is no reason to refuse the record."""
    try:
        return units.parse_size(text, default_unit=default_unit) if text else 0
    except ValueError:
        return 0


def parse_time_limit(text: str, *, default_unit: int = 1) -> int | None:
    """Parse a time limit. Anything else, such as the word UNLIMITED, gives None."""
    try:
        return units.parse_duration(text, default_unit=default_unit) or None
    except ValueError:
        return None


def parse_duration(text: str, what: str) -> int:
    try:
        return units.parse_duration(text)
    except ValueError:
        raise ValueError(f"{what} is {excerpt(text) or 'empty'}, not a length of time") from None


def parse_lines(
    lines: Iterable[str], parse_record: Callable[[str], ImportedRun | str]
) -> Iterator[ParsedLine]:
    """Apply `parse_record` to each line that is neither empty nor a comment."""
    for number, line in enumerate(lines, 1):
        text = line.strip()
        if text and not text.startswith("#"):
            try:
                record = parse_record(text)
                if isinstance(record, ImportedRun) and not line.endswith("\n"):
                    raise ValueError("it has no line end, so it may have been cut short")
                yield number, record
            except ValueError as error:
                yield number, error
