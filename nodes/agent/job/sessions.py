"""The session listener, through which terminals and remote ranks get a process in an attempt.

The first connection with a new session name starts a session host (portal/client/session_host.py),
which runs as the user. The listener passes that connection and every later one of that name to the
session host, so a session outlives the connections that carry it.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

from ..state.spool import short_path

NAME_BYTES = 32  # Each connection begins with the session's name, padded to this length.
MAIN_SESSION = "main"  # The name of an interactive job's own session.
BROWSER_ATTACH_SECONDS = 300  # How long a terminal waits for a browser to connect or reconnect.


def session_group(session: str) -> str:
    """Return the caller's group id from a session name of the form NAME.GID, or "".

    The group is part of the name because only the shepherd, as root, can set it.
    """
    return session.partition(".")[2]


class _SessionHost(NamedTuple):
    """A running session host, and the socket on which it is passed connections."""

    pid: int
    channel: socket.socket


class SessionListener:
    """A shepherd's listening socket, and the session hosts that it has started."""

    def __init__(self, path: str, start_host: Callable[[str, int], int]) -> None:
        """`start_host` takes a session's name and the host's end of a socket, and returns a pid."""
        self._path = path
        self._start_host = start_host
        self._hosts: dict[str, _SessionHost] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        with short_path(path) as address:
            self._listener.bind(address)
        self._listener.listen(1024)
        self.fileno = self._listener.fileno

    def accept(self) -> None:
        """Accept one connection, and pass it to the host of the session that it names."""
        with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
            connection.settimeout(5)
            name = connection.recv(NAME_BYTES).decode().strip()
            if not name:
                return
            if name not in self._hosts:
                ours, theirs = socket.socketpair()
                ours.setblocking(False)  # The session host may be suspended.
                with theirs:
                    self._hosts[name] = _SessionHost(self._start_host(name, theirs.fileno()), ours)
            socket.send_fds(self._hosts[name].channel, [b"."], [connection.fileno()])

    def forget(self, pid: int) -> None:
        """Drop the session whose host was this process, if there is one."""
        for name in [name for name, host in self._hosts.items() if host.pid == pid]:
            self._hosts.pop(name).channel.close()

    def close(self) -> None:
        self._listener.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)
