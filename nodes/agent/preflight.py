"""Looking over a machine before it becomes a node. Nothing is left on it, and no daemon is met."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import signal
import sys
import tempfile
import time

from . import bootstrap, confinement
from .confinement.cgroup_v2 import occupy_scope
from .daemon import systemd_scope
from .file_ops import server
from .host import facts
from .protocol import encode

DEADLINE_SECONDS = 25


def serve() -> None:
    """Answer one request, which names a spool, a scratch directory and some accounts."""
    signal.alarm(DEADLINE_SECONDS)
    if descriptors := systemd_scope.handed_over():  # Run again by `_kind_in_scope`.
        with contextlib.suppress(OSError):
            occupy_scope()
        os.write(descriptors[0], _kind_here().encode())
        return
    request = json.loads(sys.stdin.buffer.readline())
    kind = (systemd_scope.is_offered() and _kind_in_scope()) or _kind_here()
    found = {**facts.hardware(), **facts.load(), "confinement": kind, "root": os.getuid() == 0}
    answer = {
        "facts": found,
        "spool_problem": _spool_problem(request["spool"]),
        "scratch_problem": _unwritable(request["scratch"]),
        "sftp_server": bool(server.sftp_server()),
        "missing_accounts": [name for name in request["accounts"] if not _has_account(name)],
        "time": time.time(),
    }
    sys.stdout.buffer.write(b"\n" + encode(answer))


def _kind_here() -> str:
    return confinement.best(f"fairway-survey-{os.getpid()}").kind


def _kind_in_scope() -> str:
    """The daemon gets a scope from systemd, and may do more in it than an SSH session may."""
    reading, writing = os.pipe()
    started = systemd_scope.rerun_inside([writing])
    os.close(writing)
    with open(reading) as answer:
        return answer.read() if started else ""


def _unwritable(path: str) -> str:
    """Why nothing can be made in a directory, which need not exist yet; or nothing."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    try:
        os.rmdir(tempfile.mkdtemp(prefix=".fairway-survey-", dir=path))
    except OSError as error:
        return f"{path}: {error.strerror}"
    return ""


def _spool_problem(spool: str) -> str:
    if not spool:
        return _unwritable("/var/spool/fairway" if os.getuid() == 0 else "/var/tmp")
    if os.path.isdir(spool):
        try:
            bootstrap.private_directory(spool, 0o711, os.getuid())
        except SystemExit as refusal:
            return str(refusal)
    return _unwritable(spool)


def _has_account(name: str) -> bool:
    try:
        pwd.getpwnam(name)
    except KeyError:
        return False
    return True
