"""Showing a job's windows on the user's X server, as `ssh -X` does.

The job gets a display on its node's loopback, with a cookie made up for it. The client lets in only
connections that have that cookie, and puts the real one in its place, so that never leaves it.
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
from collections.abc import Iterator

from .session import Channel, Conversation, Watch

SCHEME = b"MIT-MAGIC-COOKIE-1"
FIRST_PORT = 6000
ANY_HOST = 0xFFFF


class _Socket(Channel):
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        super().__init__(connection.fileno(), connection.fileno())
        self.connection = connection  # Closed when the channel is dropped.

    def close_sink(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


class Display:
    """The keeper's side."""

    def __init__(self, conversation: Conversation, cookie: str, directory: str) -> None:
        self._conversation, self._numbers = conversation, itertools.count(3)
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
            self._conversation.channels[number := next(self._numbers)] = _Socket(connection)
            self._conversation.tell(x11=number)


class Screen:
    """The client's side. Raises ValueError if `display` names no X server."""

    def __init__(self, display: str) -> None:
        import subprocess

        if not (match := re.fullmatch(r"(.*):(\d{1,4})(\.\d+)?", display)):
            raise ValueError(f"DISPLAY={display} names no X server")
        self._host, self._number = match[1], int(match[2])
        self.cookie, self._real = os.urandom(16), b""
        name = re.sub(r"\Alocalhost:", "unix:", display)  # As sshd stores it.
        with contextlib.suppress(OSError):
            listed = subprocess.run(["xauth", "list", name], capture_output=True).stdout
            if found := re.search(SCHEME + rb"\s+([0-9a-f]+)", listed):
                self._real = bytes.fromhex(found[1].decode())

    def connect(self) -> Channel:
        """If the X server cannot be reached, the channel ends at once."""
        try:
            if self._host not in ("", "unix"):
                connection = socket.create_connection((self._host, FIRST_PORT + self._number), 10)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            else:
                path, connection = f"/tmp/.X11-unix/X{self._number}", socket.socket(socket.AF_UNIX)
                connection.connect(path if os.path.exists(path) else f"\0{path}")
        except OSError:
            connection = socket.socketpair()[0]
        return _Guarded(connection, self.cookie, self._real)


class _Guarded(_Socket):
    def __init__(self, connection: socket.socket, cookie: bytes, real: bytes) -> None:
        super().__init__(connection)
        self._cookie, self._real = cookie, real
        self._opening: bytes | None = b""

    def take(self, data: bytes) -> None:
        if self._opening is None:
            super().take(data)
            return
        # Byte order, version, two lengths and padding; then the scheme, padded, and the cookie.
        opening = self._opening = self._opening + data
        if len(opening) >= 48 and not self.has_ended:
            order, scheme = "<" if opening[:1] == b"l" else ">", SCHEME * bool(self._real)
            if hmac.compare_digest(opening[12:30] + opening[32:48], SCHEME + self._cookie):
                self._opening = None
                lengths = struct.pack(f"{order}HHxx", len(scheme), len(self._real))
                padded = (text + bytes(-len(text) % 4) for text in (scheme, self._real))
                super().take(opening[:6] + lengths + b"".join(padded) + opening[48:])
            else:
                self.has_ended = True
        elif len(opening) >= 12 and (self.has_ended or opening[6:8] == b"\0\0"):
            self.has_ended, self._opening = True, b""
