"""The client's end of a session: reaching a keeper in a job, and reaching it again if need be."""

from __future__ import annotations

import _socket
import contextlib
import json
import os
import struct
import time

from . import wire
from .server_connection import ServerSockets, print_error
from .session import Channel, Session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from .session import Note

LOST_STATUS = 255  # The exit status of a command whose job or session host has gone.
_NAME_BYTES = 32  # A shepherd reads a session's name, padded to this length.
_CREDENTIALS = struct.Struct("iII")  # The pid, uid and gid of a socket's peer.


def session_name(stem: str, gid: int | None) -> str:
    """Return a session's full name. The shepherd reads the group to run as from the suffix."""
    return stem if gid is None else f"{stem}.{gid}"


class Server:
    """The server, as the client of a session needs it. `request` is this command's own call."""

    def __init__(self, sockets: ServerSockets, request: wire.Fields) -> None:
        self.sockets = sockets
        self._request = request

    def is_running(self, attempt: int) -> bool:
        """Ask the server, which answers with exit status 3 for an attempt that has ended."""
        call = [*self._request, ("name", b"fairway-rsh"), ("resume", b"%d" % attempt)]
        try:
            return ("exit", b"3") not in self.sockets.ask_once(wire.pack(call))
        except (OSError, ValueError):
            return True


class SessionClient:
    """A session with one keeper on one node. `purpose` is the first byte of each connection."""

    purpose = b""

    def __init__(self, attempt: int, node: str, name: str) -> None:
        self.attempt = attempt
        self.node = node
        self.name = name
        self.session = Session(self.on_note)
        self.is_lost = False  # The job has ended, or the keeper has been replaced.
        self._retry_at = self._retry_delay = 0.0

    def on_note(self, note: Note) -> None:
        """Handle a note from the keeper."""

    def keep_connected(self, server: Server) -> None:
        """Connect if there is no connection and a try is due, or give the session up as lost."""
        if self.session.is_established:
            self._retry_delay = 0
        if self.session.connection or self.is_lost or time.monotonic() < self._retry_at:
            return
        if self.session.has_peer_changed:
            self.is_lost = True
        elif connection := self._connect_to_shepherd():
            preface = self.name.encode().ljust(_NAME_BYTES)
            self.session.connect(connection, preface + self.purpose, is_direct=True)
        elif self._retry_delay and not server.is_running(self.attempt):
            self.is_lost = True
        else:
            address = {"attempt": self.attempt, "node": self.node, "session": self.name}
            preface = b"SESSION %s\n" % json.dumps(address).encode()
            with contextlib.suppress(OSError):
                self.session.connect(server.sockets.open_stream(), preface + self.purpose)
        self._retry_at = time.monotonic() + self._retry_delay
        self._retry_delay = min(self._retry_delay * 1.3 + 0.02, 2)

    def _connect_to_shepherd(self) -> _socket.socket | None:
        """Connect without the gateway, if this process runs in the same job on the same node."""
        here = [os.environ.get(f"FAIRWAY_JOB_{name}") for name in ("ATTEMPT", "NODE", "SOCKET")]
        if here[:2] != [str(self.attempt), self.node] or not here[2]:
            return None
        connection = _socket.socket(_socket.AF_UNIX)
        with contextlib.suppress(OSError):
            connection.connect(f"\0{here[2]}")
            peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] in (0, os.getuid()):  # Anyone may bind such a name.
                return connection
        connection.close()
        return None


class RemoteCommand(SessionClient):
    """One command on one node. `start_request` is the note that asks the keeper to start it."""

    def __init__(
        self,
        attempt: int,
        node: str,
        start_request: Note,
        streams: Sequence[int | None],
        name: str = "",
    ) -> None:
        gid = start_request.get("caller", {}).get("gid")
        super().__init__(attempt, node, name or session_name(os.urandom(10).hex(), gid))
        self.start_request = start_request
        self.status: int | None = None
        self.open_x11: Callable[[], Channel] | None = None
        stdin, stdout, stderr = streams
        self.session.channels = {
            0: Channel(stdin),
            1: Channel(sink=stdout),
            2: Channel(sink=stderr),
        }
        self.session.send_note(start=start_request)
        if stdin is None:
            self.end_input()

    def end_input(self) -> None:
        """Tell the keeper that the command, which has no stream of ours to read, gets no input."""
        self.session.end(0)

    def on_note(self, note: Note) -> None:
        if "status" in note:
            self.status = note["status"] if note["status"] >= 0 else 128 - note["status"]
        elif "x11" in note and self.open_x11:
            self.session.channels[note["x11"]] = self.open_x11()

    @property
    def is_done(self) -> bool:
        """Whether the command has ended, and all of its output has been written."""
        return self.status is not None and not any(
            self.session.channels[n].unwritten for n in (1, 2)
        )

    def keep_connected(self, server: Server) -> None:
        if self.status is not None:
            return
        super().keep_connected(server)
        if self.is_lost:
            if self.session.has_peer_changed:
                print_error(self.describe_new_keeper())
            self.status = LOST_STATUS
            for channel in self.session.channels.values():
                channel.has_ended = True

    def describe_new_keeper(self) -> str:
        return f"the process that kept this command on {self.node} was killed"
