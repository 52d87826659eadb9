"""What a spool remembers of attempts that are forgotten, for a site that is being restored.

Such a site has jobs as waiting that have run since its backup. `started` has a line for each start
of one that is not rerunnable: the attempt, the job, and its index in an array. When that file is
full it becomes `started.old`.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re

from ..protocol import LaunchRequest, encode
from ..util import rawfiles
from .spool import Spool

MAX_BYTES = 8 << 20  # Some 250,000 starts.
SPARE_NUMBERS = 1000  # So that the spool's identity is seldom written.


def note_start(spool_path: str, order: LaunchRequest) -> None:
    path, task = f"{spool_path}/started", order["label"].rpartition(".")[0].replace(".", " ")
    with contextlib.suppress(FileNotFoundError):
        if os.stat(path).st_size >= MAX_BYTES:
            os.replace(path, f"{path}.old")
    # The leading line end keeps a line apart from one that a full disk cut short.
    rawfiles.write(path, f"\n{order['attempt']} {task};".encode(), os.O_APPEND, 0o600)


def _starts(path: str) -> list[tuple[int, int, int | None]]:
    try:
        with open(path, "rb") as file:
            lines = re.findall(rb"\n(\d+) (\d+)(?: (\d+))?;", file.read())
    except FileNotFoundError:
        return []
    return [
        (int(attempt), int(job), int(index) if index else None) for attempt, job, index in lines
    ]


def mark_as_linked(spool_path: str) -> None:
    """For as long as this process lasts, whatever program it becomes."""
    with contextlib.suppress(OSError):
        lock = os.open(f"{spool_path}/attempts", os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_SH)
        os.set_inheritable(lock, True)


def is_led(spool_path: str) -> bool:
    lock = os.open(f"{spool_path}/attempts", os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(lock)
    return False


def serve(spool_path: str, after_attempt: int) -> None:
    spool, has_leader = Spool(spool_path), is_led(spool_path)
    identity, older = spool.identity(), _starts(f"{spool_path}/started.old")
    starts = older + _starts(f"{spool_path}/started")
    answer = {
        "owner": identity["owner"],
        "spool_id": identity["id"],
        "is_led": has_leader,
        "is_whole": not older or older[0][0] <= after_attempt,
        "started": [task for attempt, *task in starts if attempt > after_attempt],
        "highest": max([identity["epoch"], *spool.attempts()]),
        "job_number": identity.get("job_number", 0),
    }
    print(encode(answer).decode())
