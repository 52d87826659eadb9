"""What each of a controller's processes says of itself: that it is ready, and why it failed.

Three different parents restart these processes (Fairway, gunicorn and django-q2), so none of them
knows the whole story. Instead each process keeps a file of JSON lines in the home, and holds a lock
on it. A file that is not locked belongs to a process that has ended.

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

MAX_KEPT = 100  # For each part, of the processes that have ended.
_SIGNALS = {
    "SIGALRM": "it hung, and was ended",
    "SIGKILL": "it was killed by hand, for lack of memory, or for staying stopped",
}
_own: int | None = None  # Forked processes write to their parent's until they begin their own.
_part = ""


@dataclass
class Record:
    is_ready: bool = False
    ended_at: float | None = None  # When that was first noticed.
    error: str = ""  # The name of an exception or a signal.
    message: str = ""


def _directory(part: str) -> Path:
    return Path(settings.PRIVATE_DIR, "processes", part)


def _append(descriptor: int | None, **facts: object) -> bool:
    line = b"\n" + json.dumps(facts).encode()  # The line before may have been cut short.
    with suppress(OSError):
        return descriptor is not None and os.write(descriptor, line) == len(line)
    return False


def begin(part: str) -> None:
    """This process now serves that part of the controller."""
    global _own, _part
    _part = part
    if _own is not None:
        os.close(_own)
        _own = None
    with suppress(OSError):
        (directory := _directory(part)).mkdir(parents=True, exist_ok=True)
        read(part)  # Which notes the end of the process that this one replaces.
        draft = directory / f".{time.time_ns()}-{os.getpid()}"
        with draft.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            draft.rename(directory / draft.name[1:])
            _own = os.dup(file.fileno())


def note_ready() -> None:
    """If the disk is full it is noted later, or a sound process would look dead for good."""

    def keep_trying() -> None:
        while not _append(_own, is_ready=True):
            time.sleep(1)
            if _own is None:
                begin(_part)

    if _part and not _append(_own, is_ready=True):
        threading.Thread(target=keep_trying, daemon=True).start()


def note_failure(error: BaseException) -> None:
    if isinstance(error, SystemExit):  # A library has caught the real error, and left.
        error = error.__context__ or error
    _append(_own, error=type(error).__name__, message=str(error)[:500])


def note_signal(part: str, pid: int, number: int) -> None:
    """For a parent, since a process that is killed cannot say so."""
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    why = _SIGNALS.get(name, "it was ended by this signal")
    for path in _directory(part).glob(f"*-{pid}"):
        with suppress(OSError), path.open("ab") as file:
            _append(file.fileno(), error=name, message=why)


def read(part: str) -> list[Record]:
    """The oldest first."""
    found = []
    for path in sorted(_directory(part).glob("[0-9]*")):
        with suppress(OSError):
            found.append((path, _read(path)))
    for path in [path for path, record in found if record.ended_at][:-MAX_KEPT]:
        path.unlink(missing_ok=True)
    return [record for _, record in found]


def _read(path: Path) -> Record:
    with open(os.open(path, os.O_RDWR | os.O_APPEND), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            has_ended = True
        except BlockingIOError:
            has_ended = False
        record = Record()
        for line in file:
            with suppress(ValueError):  # It is empty, or was cut short.
                vars(record).update(json.loads(line))
        if has_ended and not record.ended_at:
            record.ended_at = time.time()
            _append(file.fileno(), ended_at=record.ended_at)
        return record


def forget(part: str) -> None:
    for path in _directory(part).glob("*"):
        path.unlink(missing_ok=True)
