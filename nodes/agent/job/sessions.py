"""A shepherd's door. By it, terminals and remote ranks get a process inside the attempt.

The first connection with a new name starts the session's *keeper*, which is a program of the
commands' and runs as the user. That one and every later connection are handed to the keeper, so a
session outlives the connections that carry it.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable

from ..state.spool import short_path

NAME_BYTES = 32
MAIN = "main"  # The session that is an interactive job.
BROWSER_SECONDS = 300  # For which a terminal waits for a browser to come, or to come back.


def group_of(session: str) -> str:
    """A name may end in a dot and the caller's group id, since only root can give a group."""
    return session.partition(".")[2]


class SessionListener:
    def __init__(self, path: str, start_keeper: Callable[[str, int], int]) -> None:
        """`start_keeper` takes the name and the keeper's end of a socket, and returns a pid."""
        self._path, self._start_keeper = path, start_keeper
        self._keepers: dict[str, tuple[int, socket.socket]] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        with short_path(path) as address:
            self._listener.bind(address)
        self._listener.listen(1024)
        self.fileno = self._listener.fileno

    def answer(self) -> None:
        with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
            connection.settimeout(5)
            if not (name := connection.recv(NAME_BYTES).decode().strip()):
                return
            if name not in self._keepers:
                ours, theirs = socket.socketpair()
                ours.setblocking(False)  # The keeper may be stopped.
                with theirs:
                    self._keepers[name] = self._start_keeper(name, theirs.fileno()), ours
            socket.send_fds(self._keepers[name][1], [b"."], [connection.fileno()])

    def forget(self, pid: int) -> None:
        for name in [name for name, (keeper, _) in self._keepers.items() if keeper == pid]:
            self._keepers.pop(name)[1].close()

    def close(self) -> None:
        self._listener.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)
