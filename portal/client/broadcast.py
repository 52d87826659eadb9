"""Copies a file to a job's nodes, for sbcast and `srun --bcast`.

Each node gets the file as the input of a session, and moves it into place only once it is whole.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
import tempfile
from typing import Any

from .relay import Relay
from .server_connection import original_environment, print_error
from .session_client import RemoteCommand, Server
from .task_environment import job_tmpdir, translate_tmpdir

NODES_AT_ONCE = 32


def send(file: dict[str, Any], targets: list[dict[str, Any]], server: Server) -> int:
    """Copy the file's `source` to each target's `path`, and return the exit status.

    A target also has the `attempt`, the `node` and the `caller`'s umask and limits.
    """
    worst = 0
    for start in range(0, len(targets), NODES_AT_ONCE):
        with contextlib.ExitStack() as stack:
            try:
                remotes = [_copy(file, each, stack) for each in targets[start:][:NODES_AT_ONCE]]
            except OSError as error:
                print_error(f"error: Can't open `{file['source']}`: {error.strerror}")
                return 1
            worst = max(worst, Relay(remotes, server).run())
    return worst


def _copy(
    file: dict[str, Any], target: dict[str, Any], stack: contextlib.ExitStack
) -> RemoteCommand:
    status = os.stat(file["source"])
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "it is not a regular file")
    source = os.open(file["source"], os.O_RDONLY)
    stack.callback(os.close, source)
    copy = {
        "path": target["path"],
        "size": status.st_size,
        "mode": status.st_mode & 0o777,
        "times": [status.st_atime_ns, status.st_mtime_ns] if file["preserves"] else None,
        "replaces": file["replaces"],
    }
    request = {"file": copy, "caller": target["caller"], "environment": original_environment()}
    return RemoteCommand(target["attempt"], target["node"], request, (source, 1, 2))


def receive(copy: dict[str, Any], node: str, caller_environment: dict[str, str]) -> int:
    """Write standard input to the copy's path on this node, and return the exit status."""
    path = translate_tmpdir(copy["path"], caller_environment, job_tmpdir(os.environ))
    try:
        if os.path.lexists(path) and not copy["replaces"]:
            raise OSError(errno.EEXIST, "File exists; give --force to replace it")
        with tempfile.TemporaryDirectory(prefix=".sbcast-", dir=os.path.dirname(path)) as drafts:
            with open(f"{drafts}/file", "wb") as draft:
                shutil.copyfileobj(sys.stdin.buffer, draft)
                if draft.tell() != copy["size"]:
                    raise OSError(0, "the source changed, or the copy was cut short")
            os.chmod(draft.name, copy["mode"])
            if copy["times"]:
                os.utime(draft.name, ns=tuple(copy["times"]))
            os.replace(draft.name, path)
    except OSError as error:
        print_error(f"error: {node}: cannot write {path}: {error.strerror}", "sbcast")
        return error.errno or 1
    return 0
