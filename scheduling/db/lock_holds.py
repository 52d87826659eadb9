"""Who holds the scheduler lock in this process, for how long, and for which user and job.

Each entry point, such as a command or a page, names its work with `operation`. Every hold is then
counted in memory, and a long one is logged. lock_watcher.py looks into holds while they last, and
portal/monitoring/lock_metrics.py adds the counts of all processes up in the database.
"""

import logging
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from types import FrameType
from typing import NamedTuple, TypeVar

from django import db

from scheduling.core.errors import RequestError, printable
from scheduling.models import Job

_Key = TypeVar("_Key")

log = logging.getLogger(__name__)
LONG_SECONDS = 0.2  # A longer hold is logged, and listed in the metrics.
WARNING_SECONDS = 1.0  # A longer hold is logged as a warning, and a longer wait is logged too.
BUCKET_SECONDS = (0.01, 0.05, LONG_SECONDS, WARNING_SECONDS, 5.0, 30.0)  # Upper bounds.
MAX_LONG_HOLDS = 10  # Only the longest are kept.
MAX_NAMED_JOBS = 5


class Operation(NamedTuple):
    """A piece of work that may take the lock. The names must be few, since they label metrics."""

    name: str
    user: Callable[[], object]  # It returns a user or a name, and is called only for a long hold.


_operation = ContextVar("lock_operation", default=Operation("other", str))  # noqa: B039


@contextmanager
def operation(name: str, user: Callable[[], object] = str) -> Iterator[None]:
    """Attribute the holds that begin in the block to this operation and user."""
    token = _operation.set(Operation(name, user))
    try:
        yield
    finally:
        _operation.reset(token)


def set_operation(name: str, user: Callable[[], object] = str) -> None:
    """Attribute this thread's holds until the next call, or the end of an `operation` block."""
    _operation.set(Operation(name, user))


class HoldSummary(NamedTuple):
    """What an admin is told about a long hold."""

    seconds: float
    operation: str
    step: str
    user: str
    jobs: str

    def log(self, level: int, verb: str, ending: str = "") -> None:
        facts = {"step": self.step, "user": self.user, "job": self.jobs}
        known = {name: value for name, value in facts.items() if value}
        details = "".join(f", {name} {value}" for name, value in known.items())
        text = "%s %s the scheduler lock for %.2f s%s%s"
        log.log(level, text, self.operation, verb, self.seconds, details, ending, extra=known)


@dataclass
class Hold:
    """One thread's hold of the lock, from when it began to wait."""

    caller: FrameType  # The function whose `with` statement took the lock.
    operation: Operation = field(default_factory=_operation.get)
    asked_at: float = field(default_factory=lambda: perf_counter())
    taken_at: float | None = None
    job_ids: Collection[int] = ()  # The jobs that it changes.
    # The watcher's samples, which only a hold that lasts a while has.
    seconds_by_step: dict[str, float] = field(default_factory=dict)
    seconds_by_job: dict[int, float] = field(default_factory=dict)

    def mark_taken(self) -> None:
        self.taken_at = perf_counter()
        hold_begun.set()

    def summary(self, seconds: float) -> HoldSummary:
        """Describe the hold. Fairway's own work is put down to the owner of its slowest job."""
        user = ""
        with suppress(RequestError, db.Error):
            user = str(self.operation.user())
        job_ids = list(self.job_ids)
        if slowest_job := _slowest(self.seconds_by_job):
            job_ids = [slowest_job]
            with suppress(db.Error):
                owners = Job.objects.filter(id=slowest_job).values_list("owner__username")
                user = user or "".join(name for (name,) in owners)
        jobs = " ".join(map(str, job_ids[:MAX_NAMED_JOBS]))
        if len(job_ids) > MAX_NAMED_JOBS:
            jobs += f" and {len(job_ids) - MAX_NAMED_JOBS} more"
        step = _slowest(self.seconds_by_step) or self.caller.f_code.co_qualname
        return HoldSummary(seconds, self.operation.name, step, printable(user), jobs)


def _slowest(seconds: dict[_Key, float]) -> _Key | None:
    seconds = seconds.copy()  # The watcher's thread may be adding to it.
    return max(seconds, key=seconds.__getitem__, default=None)


class Bucket(NamedTuple):
    """One bar of a histogram."""

    kind: str  # "hold" or "wait".
    operation: str
    position: int  # In `BUCKET_SECONDS`, or one past its end.


@dataclass
class Totals:
    """The holds and waits that this process has not yet published."""

    counts: Counter[Bucket] = field(default_factory=Counter)
    seconds: dict[Bucket, float] = field(default_factory=dict)
    long_holds: list[HoldSummary] = field(default_factory=list)

    def add(self, kind: str, name: str, seconds: float) -> None:
        bucket = Bucket(kind, name, bisect_left(BUCKET_SECONDS, seconds))
        self.counts[bucket] += 1
        self.seconds[bucket] = self.seconds.get(bucket, 0) + seconds


holds_by_thread: dict[int, Hold] = {}
hold_begun = threading.Event()  # It wakes the watcher.
_totals = Totals()
_totals_lock = threading.Lock()


def take_totals() -> Totals:
    """Return the totals, and start new ones."""
    global _totals
    with _totals_lock:
        taken, _totals = _totals, Totals()
    return taken


def name_jobs(job_ids: Collection[int]) -> None:
    """Say which jobs this thread's hold is about. The collection may still grow."""
    holds_by_thread[threading.get_ident()].job_ids = job_ids


def record_end(hold: Hold, failure: type[BaseException] | None) -> None:
    """Count a hold that has ended, or a wait that has failed, and log it if it was long."""
    now = perf_counter()
    taken_at = now if hold.taken_at is None else hold.taken_at
    waited, held = taken_at - hold.asked_at, now - taken_at
    summary = hold.summary(held) if held > LONG_SECONDS else None
    with _totals_lock:
        _totals.add("wait", hold.operation.name, waited)
        if hold.taken_at is not None:
            _totals.add("hold", hold.operation.name, held)
        if summary:
            longest_first = sorted([*_totals.long_holds, summary], reverse=True)
            _totals.long_holds = longest_first[:MAX_LONG_HOLDS]
    ending = f", and failed with {failure.__name__}" if failure else ""
    if waited > WARNING_SECONDS:
        hold.summary(waited).log(logging.INFO, "waited for", ending)
    if summary:
        summary.log(logging.WARNING if held > WARNING_SECONDS else logging.INFO, "held", ending)
