"""The `preflight` command, which checks a machine before it becomes a node.

It leaves nothing on the machine and does not contact a daemon. nodes/control/preflight.py runs it
and interprets the answer.
"""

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
    if descriptors := systemd_scope.inherited_descriptors():  # `_confinement_in_scope` ran this.
        with contextlib.suppress(OSError):
            occupy_scope()
        os.write(descriptors[0], _confinement_here().encode())
        return
    request = json.loads(sys.stdin.buffer.readline())
    kind = (systemd_scope.is_offered() and _confinement_in_scope()) or _confinement_here()
    answer = {
        "facts": {
            **facts.hardware(),
            **facts.load(),
            "confinement": kind,
            "root": os.getuid() == 0,
        },
        "spool_problem": _spool_problem(request["spool"]),
        "scratch_problem": _write_problem(request["scratch"]),
        "sftp_server": bool(server.sftp_server()),
        "missing_accounts": [name for name in request["accounts"] if not _has_account(name)],
        "time": time.time(),
    }
    sys.stdout.buffer.write(b"\n" + encode(answer))


def _confinement_here() -> str:
    return confinement.detect_backend(f"fairway-preflight-{os.getpid()}").kind


def _confinement_in_scope() -> str:
    """Return the kind of confinement that works in a systemd scope, or "" if there is no scope.

    The daemon will run in a scope, where it may be allowed more than an SSH session is.
    """
    read_end, write_end = os.pipe()
    started = systemd_scope.rerun_in_scope([write_end])
    os.close(write_end)
    with open(read_end) as answer:
        return answer.read() if started else ""


def _write_problem(path: str) -> str:
    """Return why nothing can be created in a directory, or "". The directory need not exist yet."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    try:
        os.rmdir(tempfile.mkdtemp(prefix=".fairway-preflight-", dir=path))
    except OSError as error:
        return f"{path}: {error.strerror}"
    return ""


def _spool_problem(spool: str) -> str:
    if not spool:
        return _write_problem("/var/spool/fairway" if os.getuid() == 0 else "/var/tmp")
    if os.path.isdir(spool):
        try:
            bootstrap.ensure_private_directory(spool, 0o711, os.getuid())
        except SystemExit as error:
            return str(error)
    return _write_problem(spool)


def _has_account(name: str) -> bool:
    try:
        pwd.getpwnam(name)
    except KeyError:
        return False
    return True
