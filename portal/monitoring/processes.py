"""Which parts of this controller are not running, or keep dying, and why."""

import fcntl
import time
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from portal.config import home
from portal.config.log_format import without_secrets
from scheduling import process_records
from scheduling.core.errors import printable
from scheduling.process_records import Record

PARTS = {"web": ("web", "switchboard"), "scheduler": ("loop", "tasks")}  # Of each service.
TITLES = {
    "web": "web server",
    "switchboard": "switchboard",
    "loop": "scheduling loop",
    "tasks": "task worker",
}
# A part keeps dying once it has died this often within that time.
DEATHS, DEATHS_SECONDS = 3, 300
SETTLING_SECONDS = 5  # It has recovered when it has outlived this, and twice its shortest life.
TOGETHER_SECONDS = 0.1  # Workers that end together, with their parent, are one death.
NOT_RUNNING, KEEPS_DYING = "is not running", "keeps dying"


class Trouble(NamedTuple):
    part: str
    condition: str
    error: str = ""  # The name of an exception or a signal. Anyone may see it.
    message: str = ""  # For admins alone.

    def __str__(self) -> str:
        return f"{TITLES.get(self.part, self.part)} {self.summary}" + (
            f": {self.message}" if self.message else ""
        )

    @property
    def summary(self) -> str:
        return f"{self.condition} ({self.error})" if self.error else self.condition


def is_running(service: str) -> bool:
    """Whether it runs from this home, in this release or an earlier one."""
    try:
        with home.LOCKS[service].open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def running_parts() -> list[str]:
    return [part for service, parts in PARTS.items() if is_running(service) for part in parts]


def troubles(parts: Iterable[str]) -> list[Trouble]:
    judged = (judge(part, process_records.read(part), time.time()) for part in parts)
    return [trouble for trouble in judged if trouble]


def has_just_died(part: str) -> bool:
    since = time.time() - SETTLING_SECONDS
    return any((record.ended_at or 0) > since for record in process_records.read(part))


def judge(part: str, records: Sequence[Record], now: float) -> Trouble | None:
    ends = sorted(record.ended_at for record in records if record.ended_at)
    deaths = [end for before, end in pairwise([0, *ends]) if end - before > TOGETHER_SECONDS]
    deaths = deaths[-DEATHS:]
    keeps_dying = False
    if len(deaths) == DEATHS and deaths[-1] - deaths[0] < DEATHS_SECONDS:
        shortest_life = min(later - earlier for earlier, later in pairwise(deaths))
        keeps_dying = now - deaths[-1] < max(SETTLING_SECONDS, 2 * shortest_life)
    if not keeps_dying and any(record.is_ready and not record.ended_at for record in records):
        return None
    condition = KEEPS_DYING if keeps_dying else NOT_RUNNING
    if not deaths:
        return Trouble(part, condition)
    since = deaths[0] if keeps_dying else deaths[-1]
    if failed := [record for record in records if record.error and (record.ended_at or 0) >= since]:
        last = max(failed, key=lambda record: record.ended_at or 0)
        message = printable(" ".join(without_secrets(last.message).split()))
        return Trouble(part, condition, last.error, message)
    why = "it raised no error, so it was killed: for hanging, for lack of memory, or by hand"
    return Trouble(part, condition, "killed", why)
