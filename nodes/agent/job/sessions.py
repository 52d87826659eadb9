"""The session listener, through which terminals, remote commands and steps reach an attempt.

The first connection with a new session name starts a keeper (portal/client/keeper.py), which runs
as the user. The listener passes that connection and every later one of that name to the keeper, so
a session outlives the connections that carry it.

Connections come from the tunnel endpoint, by a socket in the spool. The job's own processes on this
node use a second socket, which has an abstract name, and so need no gateway.

A keeper's start is most of the time of a short step. So while the job has a step manager, one step
host is started ahead of its step, whenever no other is running.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..state.spool import short_path
from ..util.accounts import peer_uid
from .steps import MANAGER_SESSION, is_step_session

NAME_BYTES = 32  # Each connection begins with the session's name, padded to this length.
MAIN_SESSION = "main"  # The name of an interactive job's own session.
BROWSER_ATTACH_SECONDS = 300  # How long a terminal waits for a browser to connect or reconnect.
MAX_UNNAMED = 256  # Connections that have not sent their names. Beyond this, the oldest is closed.
_SPARE_HOST = "step00"  # No step has this name.
_TUNNELLED, _DIRECT = b".", b"L"  # A keeper gets one of these with each connection.


class _Keeper(NamedTuple):
    """A running keeper, and the socket on which it is passed connections."""

    pid: int
    channel: socket.socket
    group: str


def _is_step_host(name: str) -> bool:
    return name != MANAGER_SESSION and is_step_session(name)


class SessionListener:
    """A shepherd's listening sockets, and the keepers that it has started."""

    def __init__(self, path: str, uid: int, start_keeper: Callable[[str, str, int], int]) -> None:
        """`start_keeper` takes a session's name, its caller's group and the keeper's socket.

        It returns the keeper's process id, or 0 to refuse the session.
        """
        self._path = path
        self._uid = uid
        self._start_keeper = start_keeper
        self._keepers: dict[str, _Keeper] = {}
        self._unnamed: dict[socket.socket, bytes] = {}
        self.direct_name = f"fairway-{os.urandom(12).hex()}"
        self._listeners = {kind: socket.socket(socket.AF_UNIX) for kind in (_TUNNELLED, _DIRECT)}
        with short_path(path) as address:
            self._listeners[_TUNNELLED].bind(address)
        self._listeners[_DIRECT].bind(f"\0{self.direct_name}")
        for listener in self._listeners.values():
            listener.listen(4096)

    def watches(self) -> dict[int, Callable[[], None]]:
        """Return the descriptors to wait on, each with what to do when it is readable."""
        watches: dict[int, Callable[[], None]] = {
            connection.fileno(): partial(self._pass_on, connection) for connection in self._unnamed
        }
        for kind, listener in self._listeners.items():
            watches[listener.fileno()] = partial(self._accept, kind)
        return watches

    def _accept(self, kind: bytes) -> None:
        with contextlib.suppress(OSError):
            connection = self._listeners[kind].accept()[0]
            if kind == _DIRECT and peer_uid(connection) != self._uid:
                connection.close()
                return
            if len(self._unnamed) >= MAX_UNNAMED:
                oldest = next(iter(self._unnamed))
                del self._unnamed[oldest]
                oldest.close()
            self._unnamed[connection] = kind

    def _pass_on(self, connection: socket.socket) -> None:
        """Pass a connection to the keeper of the session that it names.

        The name may end in `.GID`, because only the shepherd, as root, can set the caller's group.
        """
        if not (kind := self._unnamed.pop(connection, None)):
            return
        with contextlib.suppress(OSError, ValueError), connection:
            name, _, group = connection.recv(NAME_BYTES).decode().strip().partition(".")
            if name and (name in self._keepers or self._add_keeper(name, group)):
                socket.send_fds(self._keepers[name].channel, [kind], [connection.fileno()])

    def _add_keeper(self, name: str, group: str) -> bool:
        spare = self._keepers.get(_SPARE_HOST)
        if spare and spare.group == group and _is_step_host(name):
            self._keepers[name] = self._keepers.pop(_SPARE_HOST)
            return True
        ours, theirs = socket.socketpair()
        ours.setblocking(False)  # The keeper may be suspended.
        with theirs:
            if pid := self._start_keeper(name, group, theirs.fileno()):
                self._keepers[name] = _Keeper(pid, ours, group)
            else:
                ours.close()
        if name == MANAGER_SESSION:
            self._add_spare_host(group)
        return bool(pid)

    def _add_spare_host(self, group: str) -> None:
        if MANAGER_SESSION in self._keepers and not any(map(_is_step_host, self._keepers)):
            with contextlib.suppress(OSError):
                self._add_keeper(_SPARE_HOST, group)

    def forget(self, pid: int) -> None:
        """Drop the session whose keeper was this process, if there is one."""
        for name in [name for name, keeper in self._keepers.items() if keeper.pid == pid]:
            keeper = self._keepers.pop(name)
            keeper.channel.close()
            if name == MANAGER_SESSION and _SPARE_HOST in self._keepers:
                self._keepers.pop(_SPARE_HOST).channel.close()  # It then exits.
            elif _is_step_host(name) and name != _SPARE_HOST:
                self._add_spare_host(keeper.group)

    def close(self) -> None:
        for each in (*self._listeners.values(), *self._unnamed):
            each.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)
