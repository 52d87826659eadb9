"""Calls the server over Unix sockets, on a controller or a node. The kernel identifies the caller.

The few helpers that every command needs are here too, since each module adds to start-up time.
"""

import _socket
import sys
import time

from . import wire

# `os` is built on these modules. Importing `os` itself would add a fifth to a command's start-up.
if sys.platform == "win32":
    import nt as system
else:
    import posix as system

__all__ = [
    "ServerSockets",
    "command_name",
    "fail",
    "original_environment",
    "print_error",
    "system",
    "write",
]
OUTPUT_LOST = -1  # In place of a status, if what a remote command printed could not be written.
RETRY_SECONDS = 20
CUT_SHORT = "the answer was cut short"
TYPE_CHECKING = False  # Importing `typing` would slow every command.
if TYPE_CHECKING:
    from collections.abc import Generator, Iterable, Iterator
    from typing import NoReturn


class ServerSockets:
    """The paths of the server's sockets: one for commands, and one for long-lived streams.

    On a node, the tunnel endpoint serves both. It starts on demand, when a datagram arrives at the
    wake-up socket. A controller has no wake-up socket.
    """

    def __init__(self, command_socket: str, stream_socket: str, wakeup_socket: str) -> None:
        self.command_socket = command_socket
        self.stream_socket = stream_socket
        self.wakeup_socket = wakeup_socket

    def open_stream(self) -> _socket.socket:
        """Connect to the gateway, for a session."""
        return self._connect(self.stream_socket)

    def _connect(self, path: str) -> _socket.socket:
        """Connect to a socket.

        If the tunnel endpoint is not running, request it and raise TimeoutError.
        """
        connection = _socket.socket(_socket.AF_UNIX)
        directory = -1
        try:
            parent, _, name = path.rpartition("/")
            directory = system.open(parent, system.O_PATH)
            # A socket's address may be 107 bytes long at most.
            short_prefix = f"/proc/self/fd/{directory}/"
            try:
                connection.connect(short_prefix + name)
            except (FileNotFoundError, ConnectionError):
                if not self.wakeup_socket:
                    raise
                sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
                try:
                    sender.sendto(b"!", short_prefix + self.wakeup_socket.rpartition("/")[2])
                except BlockingIOError:
                    pass
                finally:
                    sender.close()
                raise TimeoutError("the portal has not answered this node") from None
        except OSError:
            connection.close()
            raise
        finally:
            if directory >= 0:
                system.close(directory)
        return connection

    def ask_once(self, body: bytes, is_slow: bool = False) -> "Iterator[tuple[str, bytes]]":
        """Make one call, and yield the fields of the answer.

        Raises OSError if the call was not sent, and ValueError if it may have been. A slow call
        goes to the gateway, where it holds no thread of the web server.
        """
        connection = self._connect(self.stream_socket if is_slow else self.command_socket)
        try:
            last_part = yield from read_answer(
                _exchange(connection, body, bool(self.wakeup_socket))
            )
        except OSError as error:  # The server may have acted, so the caller should try again.
            raise ValueError(error.strerror) from None
        finally:
            connection.close()
        yield from last_part  # It may start a session, so the connection has been closed first.

    def ask(
        self, body: bytes, retry_forever: bool, is_slow: bool = False
    ) -> "Iterator[tuple[str, bytes]]":
        """Make a call, with retries, and yield the fields of the answer. Exit if that fails."""
        began = time.monotonic()
        has_warned = has_yielded = False
        progress = b""  # How far a long command has got.
        while True:
            try:
                for name, value in self.ask_once(body, is_slow):
                    has_yielded = True
                    if name == "progress":
                        progress = value
                    yield name, value
                return
            except (OSError, ValueError) as error:
                if progress:
                    print_error(progress.decode())
                if has_yielded:  # Another call would repeat the output.
                    fail(CUT_SHORT)
                waited = time.monotonic() - began
                is_transient = (
                    isinstance(error, (TimeoutError, ValueError)) and waited < RETRY_SECONDS
                )
                if isinstance(error, PermissionError) or not (retry_forever or is_transient):
                    reason = getattr(error, "strerror", None) or error
                    path = self.command_socket
                    fail(f"cannot reach Fairway at {path} ({reason}); is `fairway up` running?")
                if retry_forever and not has_warned and not (is_transient and waited < 5):
                    print_error("Fairway does not answer; waiting for it")
                    has_warned = True
            time.sleep(min(0.02 + waited / 10, 1))


class GivenUpError(Exception):
    """The command cannot go on, and has said why. The job that it has made is to be cancelled."""


def _exchange(connection: _socket.socket, body: bytes, acknowledges: bool) -> "Iterator[bytes]":
    """Send an HTTP request, and yield the body of the response as it arrives."""
    if acknowledges:
        body += wire.pack([("acknowledges", b"")])
    connection.sendall(b"POST / HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    if command_name() == "srun":  # This takes about as long as the server needs to answer.
        from .steps import reservation  # noqa: F401
    received = b""
    while b"\r\n\r\n" not in received and (data := connection.recv(1 << 18)):
        received += data
    data = received.partition(b"\r\n\r\n")[2] or connection.recv(1 << 18)
    unacknowledged = 0
    while data:
        yield data
        count, unacknowledged = divmod(unacknowledged + len(data), wire.ACKNOWLEDGED_BYTES)
        if acknowledges and count:
            try:  # noqa: SIM105  (Importing contextlib would slow every command.)
                connection.sendall(b"+" * count)
            except ConnectionError:  # The rest of the answer has been sent, and can still be read.
                pass
        data = connection.recv(1 << 18)


def read_answer(blocks: "Iterable[bytes]") -> "Generator[tuple[str, bytes], None, wire.Fields]":
    """Yield the fields of an answer's early parts, and return those of its last part.

    Raises ValueError if the answer is cut short.
    """
    received = bytearray()
    part: wire.Fields = []
    for block in blocks:
        received += block
        fields, length = wire.unpack_whole_fields(received)
        del received[:length]
        for name, value in fields:
            if name == "end":
                return part
            if name == "flush":
                yield from part
                part = []
            else:
                part.append((name, value))
    raise ValueError(CUT_SHORT)


def write(descriptor: int, data: bytes) -> None:
    """Write all of the data to a descriptor."""
    while data:
        data = data[system.write(descriptor, data) :]


def command_name() -> str:
    """Return the name that this program was run by, such as "qsub"."""
    return sys.argv[0].replace("\\", "/").rpartition("/")[2]


def print_error(message: str, name: str = "") -> None:
    """Print "NAME: message" to standard error. The name defaults to this command's."""
    line = f"{name or command_name()}: {message}\n"
    write(2, line.encode("utf-8", "surrogateescape"))


def fail(message: str) -> "NoReturn":
    """Print an error, and exit with status 1."""
    print_error(message)
    system._exit(1)


def original_environment() -> "dict[str, str]":
    """Return the environment as the caller had it.

    `os.environ` may differ, since Python sets LC_CTYPE for itself where the locale is C.
    """
    try:
        with open("/proc/self/environ", "rb", buffering=0) as file:
            data = file.read()
    except OSError:
        data = b"\0".join(b"=".join(item) for item in system.environ.items())
    items = (item.partition("=") for item in data.decode("utf-8", "surrogateescape").split("\0"))
    return {name: value for name, equals, value in items if name and equals}
