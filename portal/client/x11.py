"""X11 forwarding, which shows a job's windows on the user's X server as `ssh -X` does.

The job gets a display on its node's loopback, with a random cookie. The client admits only
connections that have that cookie, and puts the real cookie in its place. So the real cookie never
leaves the client.
"""

from __future__ import annotations

import contextlib
import hmac
import itertools
import os
import re
import select
import socket
import struct
from typing import TYPE_CHECKING

from .session import Channel, Session

if TYPE_CHECKING:
    from collections.abc import Iterator

    from .session import Watch

SCHEME = b"MIT-MAGIC-COOKIE-1"
FIRST_PORT = 6000
ANY_HOST = 0xFFFF  # The address family of an Xauthority entry that matches every host.


class _SocketChannel(Channel):
    """A channel that both reads and writes one socket."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        super().__init__(connection.fileno(), connection.fileno())
        self.connection = connection  # Closed when the channel is dropped.

    def close_sink(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


class ForwardedDisplay:
    """The session host's side: a display for the job, whose connections each become a channel."""

    def __init__(self, session: Session, cookie: str, directory: str) -> None:
        self._session = session
        self._numbers = itertools.count(3)
        for number in range(10, 1000):
            with contextlib.suppress(OSError):
                self._listener = socket.create_server(("127.0.0.1", FIRST_PORT + number))
                break
        fields = (b"", b"%d" % number, SCHEME, bytes.fromhex(cookie))
        path = f"{directory}/Xauthority.{number}"
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(struct.pack("!H", ANY_HOST))
            file.writelines(struct.pack("!H", len(field)) + field for field in fields)
        self.variables = {"DISPLAY": f"127.0.0.1:{number}.0", "XAUTHORITY": path}

    def watches(self) -> Iterator[Watch]:
        yield self._listener.fileno(), select.POLLIN, self._accept

    def _accept(self, _: int) -> None:
        with contextlib.suppress(OSError):
            connection = self._listener.accept()[0]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            number = next(self._numbers)
            self._session.channels[number] = _SocketChannel(connection)
            self._session.send_note(x11=number)


class LocalXServer:
    """The client's side: the user's own X server. Raises ValueError if `display` names none."""

    def __init__(self, display: str) -> None:
        import subprocess

        if not (match := re.fullmatch(r"(.*):(\d{1,4})(\.\d+)?", display)):
            raise ValueError(f"DISPLAY={display} names no X server")
        self._host, self._number = match[1], int(match[2])
        self.cookie = os.urandom(16)
        self._real_cookie = b""
        name = re.sub(r"\Alocalhost:", "unix:", display)  # As sshd stores it.
        with contextlib.suppress(OSError):
            listed = subprocess.run(["xauth", "list", name], capture_output=True).stdout
            if entry := re.search(SCHEME + rb"\s+([0-9a-f]+)", listed):
                self._real_cookie = bytes.fromhex(entry[1].decode())

    def connect(self) -> Channel:
        """Return a channel to the X server.

        If the server cannot be reached, the channel ends at once.
        """
        try:
            if self._host not in ("", "unix"):
                connection = socket.create_connection((self._host, FIRST_PORT + self._number), 10)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            else:
                path = f"/tmp/.X11-unix/X{self._number}"
                connection = socket.socket(socket.AF_UNIX)
                connection.connect(path if os.path.exists(path) else f"\0{path}")
        except OSError:
            connection = socket.socketpair()[0]
        return _AuthenticatingChannel(connection, self.cookie, self._real_cookie)


class _AuthenticatingChannel(_SocketChannel):
    """A channel to the X server, which checks the job's cookie and substitutes the real one."""

    def __init__(self, connection: socket.socket, cookie: bytes, real_cookie: bytes) -> None:
        super().__init__(connection)
        self._cookie, self._real_cookie = cookie, real_cookie
        self._setup: bytes | None = b""  # X11's setup request so far; None once it is accepted.

    def receive(self, data: bytes) -> None:
        if self._setup is None:
            super().receive(data)
            return
        # The setup request has 12 bytes of byte order, version, two lengths and padding. Then come
        # the scheme's name, padded to 20 bytes, and the 16 bytes of the cookie.
        setup = self._setup = self._setup + data
        if len(setup) >= 48 and not self.has_ended:
            byte_order = "<" if setup[:1] == b"l" else ">"
            scheme = SCHEME if self._real_cookie else b""
            if hmac.compare_digest(setup[12:30] + setup[32:48], SCHEME + self._cookie):
                self._setup = None
                lengths = struct.pack(f"{byte_order}HHxx", len(scheme), len(self._real_cookie))
                padded = (text + bytes(-len(text) % 4) for text in (scheme, self._real_cookie))
                super().receive(setup[:6] + lengths + b"".join(padded) + setup[48:])
            else:
                self.has_ended = True
        elif len(setup) >= 12 and (self.has_ended or setup[6:8] == b"\0\0"):
            self.has_ended = True
            self._setup = b""  # It was refused already, or offers no scheme.
