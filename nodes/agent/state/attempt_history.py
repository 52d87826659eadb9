"""The spool's log of started attempts, and the `history` command that reports it.

A site that is restored from a backup lists as waiting some jobs that have run since the backup.
This log lets the restore hold those that must not run twice (nodes/control/restore_query.py).

The file `started` has a line for each start of a job that is not rerunnable: the attempt, the job,
and its array index. When the file is full it becomes `started.old`.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from typing import NamedTuple

from ..protocol import LaunchRequest, encode
from ..util import rawfiles
from .spool import Spool

MAX_BYTES = 8 << 20  # Some 250,000 starts.
# The highest job number is recorded this far ahead, so that the identity file is seldom written.
JOB_NUMBER_MARGIN = 1000


class _Start(NamedTuple):
    """One line of the log."""

    attempt: int
    job: int
    array_index: int | None


def record_start(spool_path: str, request: LaunchRequest) -> None:
    """Append the start of an attempt to the log."""
    path = f"{spool_path}/started"
    task = request["label"].rpartition(".")[0].replace(".", " ")  # "JOB" or "JOB INDEX".
    with contextlib.suppress(FileNotFoundError):
        if os.stat(path).st_size >= MAX_BYTES:
            os.replace(path, f"{path}.old")
    # The leading newline separates this line from one that a full disk cut short.
    rawfiles.write(path, f"\n{request['attempt']} {task};".encode(), os.O_APPEND, 0o600)


def _read_starts(path: str) -> list[_Start]:
    try:
        with open(path, "rb") as file:
            lines = re.findall(rb"\n(\d+) (\d+)(?: (\d+))?;", file.read())
    except FileNotFoundError:
        return []
    return [
        _Start(int(attempt), int(job), int(index) if index else None)
        for attempt, job, index in lines
    ]


def mark_as_linked(spool_path: str) -> None:
    """Record that a controller is linked to this spool, until this process ends.

    The mark is a shared lock, which survives an exec.
    """
    with contextlib.suppress(OSError):
        lock = os.open(f"{spool_path}/attempts", os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_SH)
        os.set_inheritable(lock, True)


def has_controller_link(spool_path: str) -> bool:
    """Return whether any controller has a link to this spool."""
    lock = os.open(f"{spool_path}/attempts", os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(lock)
    return False


def serve(spool_path: str, after_attempt: int) -> None:
    """Print the jobs that started after that attempt, and the highest numbers seen here."""
    spool = Spool(spool_path)
    is_linked = has_controller_link(spool_path)
    identity = spool.identity()
    older = _read_starts(f"{spool_path}/started.old")
    starts = older + _read_starts(f"{spool_path}/started")
    answer = {
        "owner": identity["owner"],
        "spool_id": identity["id"],
        "is_led": is_linked,
        "is_whole": not older or older[0].attempt <= after_attempt,
        "started": [
            (start.job, start.array_index) for start in starts if start.attempt > after_attempt
        ],
        "highest": max([identity["epoch"], *spool.attempts()]),
        "job_number": identity.get("job_number", 0),
    }
    print(encode(answer).decode())
