"""Finds the parts of this controller that are not running or keep dying, and the cause.

A controller has two services, and each service has two parts. A part is one or more processes,
whose records come from scheduling/process_records.py.
"""

import fcntl
import time
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from portal.config import home
from portal.config.log_format import without_secrets
from scheduling import process_records
from scheduling.core.errors import printable
from scheduling.process_records import ProcessRecord

PARTS = {"web": ("web", "gateway"), "scheduler": ("loop", "tasks")}
TITLES = {
    "web": "web server",
    "gateway": "gateway",
    "loop": "scheduling loop",
    "tasks": "task worker",
}
# A part keeps dying once it has died this often within that time.
DEATHS = 3
DEATHS_SECONDS = 300
# A part has recovered once it has lived for this long, and for twice its shortest recent life.
RECOVERY_SECONDS = 5
SAME_DEATH_SECONDS = 0.1  # Workers that end together, with their parent, count as one death.
NOT_RUNNING = "is not running"
KEEPS_DYING = "keeps dying"


class Fault(NamedTuple):
    """What is wrong with one part of a controller."""

    part: str
    condition: str
    error: str = ""  # The name of an exception or a signal. Anyone may see it.
    message: str = ""  # For admins alone.

    def __str__(self) -> str:
        text = f"{TITLES.get(self.part, self.part)} {self.summary}"
        return f"{text}: {self.message}" if self.message else text

    @property
    def summary(self) -> str:
        return f"{self.condition} ({self.error})" if self.error else self.condition


def is_running(service: str) -> bool:
    """Return whether a service is running from this home, in this release or an earlier one."""
    try:
        with home.LOCKS[service].open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def running_parts() -> list[str]:
    """Return the parts of the services that are running on this controller."""
    return [part for service, parts in PARTS.items() if is_running(service) for part in parts]


def faults(parts: Iterable[str]) -> list[Fault]:
    """Return the present faults of these parts."""
    diagnosed = (diagnose(part, process_records.read(part), time.time()) for part in parts)
    return [fault for fault in diagnosed if fault]


def has_just_died(part: str) -> bool:
    since = time.time() - RECOVERY_SECONDS
    return any((record.ended_at or 0) > since for record in process_records.read(part))


def diagnose(part: str, records: Sequence[ProcessRecord], now: float) -> Fault | None:
    """Return the fault that a part's process records show, or None if the part is healthy."""
    ends = sorted(record.ended_at for record in records if record.ended_at)
    deaths = [end for before, end in pairwise([0, *ends]) if end - before > SAME_DEATH_SECONDS]
    deaths = deaths[-DEATHS:]
    keeps_dying = False
    if len(deaths) == DEATHS and deaths[-1] - deaths[0] < DEATHS_SECONDS:
        shortest_life = min(later - earlier for earlier, later in pairwise(deaths))
        keeps_dying = now - deaths[-1] < max(RECOVERY_SECONDS, 2 * shortest_life)
    if not keeps_dying and any(record.is_ready and not record.ended_at for record in records):
        return None
    condition = KEEPS_DYING if keeps_dying else NOT_RUNNING
    if not deaths:
        return Fault(part, condition)
    since = deaths[0] if keeps_dying else deaths[-1]
    failed = [record for record in records if record.error and (record.ended_at or 0) >= since]
    if failed:
        last = max(failed, key=lambda record: record.ended_at or 0)
        message = printable(" ".join(without_secrets(last.message).split()))
        return Fault(part, condition, last.error, message)
    message = "it raised no error, so it was killed: for hanging, for lack of memory, or by hand"
    return Fault(part, condition, "killed", message)
