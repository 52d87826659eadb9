"""A record of each controller process: whether it became ready, and why it failed.

Three different parents restart these processes (Fairway, gunicorn and django-q2), so no parent has
the whole history. Instead each process keeps a file of JSON lines in the site's private directory,
and holds a lock on it. A file that is not locked belongs to a process that has ended. The files are
grouped by the part of the controller that the process serves.

A record that cannot be written, as on a full disk, never stops a process.
"""

import fcntl
import json
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from django.conf import settings

MAX_KEPT = 100  # Records of ended processes, for each part.
_SIGNAL_EXPLANATIONS = {
    "SIGALRM": "it hung, and was ended",
    "SIGKILL": "it was killed by hand, for lack of memory, or for staying stopped",
}
# A forked process writes to its parent's file until it calls `register`.
_own_descriptor: int | None = None
_part = ""


@dataclass
class ProcessRecord:
    """What is known about one process."""

    is_ready: bool = False
    ended_at: float | None = None  # When the end was first noticed.
    error: str = ""  # The name of an exception or a signal.
    message: str = ""


def _directory(part: str) -> Path:
    return Path(settings.PRIVATE_DIR, "processes", part)


def _append(descriptor: int | None, **facts: object) -> bool:
    """Append one line of facts to a record, and return whether all of it was written."""
    line = b"\n" + json.dumps(facts).encode()  # The line before may have been cut short.
    with suppress(OSError):
        return descriptor is not None and os.write(descriptor, line) == len(line)
    return False


def register(part: str) -> None:
    """Start a record for this process, which now serves the given part of the controller."""
    global _own_descriptor, _part
    _part = part
    if _own_descriptor is not None:
        os.close(_own_descriptor)
        _own_descriptor = None
    with suppress(OSError):
        directory = _directory(part)
        directory.mkdir(parents=True, exist_ok=True)
        read(part)  # Reading records the end of the process that this one replaces.
        draft = directory / f".{time.time_ns()}-{os.getpid()}"
        with draft.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            draft.rename(directory / draft.name.removeprefix("."))
            _own_descriptor = os.dup(file.fileno())


def record_ready() -> None:
    """Record that this process is ready.

    On a full disk a thread keeps trying, or a healthy process would look dead for good.
    """

    def keep_trying() -> None:
        while not _append(_own_descriptor, is_ready=True):
            time.sleep(1)
            if _own_descriptor is None:
                register(_part)

    if _part and not _append(_own_descriptor, is_ready=True):
        threading.Thread(target=keep_trying, daemon=True).start()


def record_failure(error: BaseException) -> None:
    """Record the exception with which this process is about to end."""
    if isinstance(error, SystemExit):  # A library caught the real error and then exited.
        error = error.__context__ or error
    _append(_own_descriptor, error=type(error).__name__, message=str(error)[:500])


def record_signal(part: str, pid: int, number: int) -> None:
    """Record that a signal ended a child process, which cannot record that itself."""
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    explanation = _SIGNAL_EXPLANATIONS.get(name, "it was ended by this signal")
    for path in _directory(part).glob(f"*-{pid}"):
        with suppress(OSError), path.open("ab") as file:
            _append(file.fileno(), error=name, message=explanation)


def read(part: str) -> list[ProcessRecord]:
    """Return the records of a part's processes, oldest first, and delete the surplus old ones."""
    records = []
    for path in sorted(_directory(part).glob("[0-9]*")):
        with suppress(OSError):
            records.append((path, _read_record(path)))
    for path in [path for path, record in records if record.ended_at][:-MAX_KEPT]:
        path.unlink(missing_ok=True)
    return [record for _, record in records]


def _read_record(path: Path) -> ProcessRecord:
    with open(os.open(path, os.O_RDWR | os.O_APPEND), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            has_ended = True
        except BlockingIOError:
            has_ended = False
        record = ProcessRecord()
        for line in file:
            with suppress(ValueError):  # The line is empty, or was cut short.
                vars(record).update(json.loads(line))
        if has_ended and not record.ended_at:
            record.ended_at = time.time()
            _append(file.fileno(), ended_at=record.ended_at)
        return record


def clear(part: str) -> None:
    """Delete all the records of a part."""
    for path in _directory(part).glob("*"):
        path.unlink(missing_ok=True)
