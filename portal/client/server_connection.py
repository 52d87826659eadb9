"""Reaching the server from the portal's host or from a node, where the kernel names the caller."""

import _socket
import sys
import time

from . import wire

# What `os` is built on. Importing that would add a fifth to the time that a command takes to start.
if sys.platform == "win32":
    import nt as system
else:
    import posix as system

__all__ = ["ServerSockets", "fail", "original_environment", "own_name", "say", "system", "write"]
RETRY_SECONDS = 20


class ServerSockets:
    """`calls` and `lines` are sockets for commands and for sessions. On a node both are the gate's,
    which may first have to be asked for at the `bell`."""

    def __init__(self, calls: str, lines: str, bell: str) -> None:
        self.calls, self.lines, self.bell = calls, lines, bell

    def open_line(self) -> _socket.socket:
        return self._connect(self.lines)

    def _connect(self, path: str) -> _socket.socket:
        connection = _socket.socket(_socket.AF_UNIX)
        directory = -1
        try:
            parent, _, name = path.rpartition("/")
            directory = system.open(parent, system.O_PATH)
            inside = f"/proc/self/fd/{directory}/"  # An address may be 107 bytes long at most.
            try:
                connection.connect(inside + name)
            except (FileNotFoundError, ConnectionError):
                if not self.bell:
                    raise
                bell = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
                try:
                    bell.sendto(b"!", inside + self.bell.rpartition("/")[2])
                except BlockingIOError:
                    pass
                finally:
                    bell.close()
                raise TimeoutError("the portal has not answered this node") from None
        except OSError:
            connection.close()
            raise
        finally:
            if directory >= 0:
                system.close(directory)
        return connection

    def ask_once(self, body: bytes, long: bool = False) -> wire.Fields:
        """Raises OSError or ValueError. A call that may take `long` goes where sessions do."""
        connection = self._connect(self.lines if long else self.calls)
        try:
            return _exchange(connection, body)
        except OSError as error:  # The server may have acted, so it is worth waiting to hear how.
            raise ValueError(error.strerror) from None
        finally:
            connection.close()

    def ask(self, body: bytes, patient: bool, long: bool = False) -> wire.Fields:
        began, has_told = time.monotonic(), False
        while True:
            try:
                return self.ask_once(body, long)
            except (OSError, ValueError) as error:
                waited = time.monotonic() - began
                may_come = isinstance(error, (TimeoutError, ValueError)) and waited < RETRY_SECONDS
                if isinstance(error, PermissionError) or not (patient or may_come):
                    why = getattr(error, "strerror", None) or error
                    fail(f"cannot reach Fairway at {self.calls} ({why}); is `fairway up` running?")
                if patient and not has_told and not (may_come and waited < 5):
                    say("Fairway does not answer; waiting for it")
                    has_told = True
            time.sleep(min(0.02 + waited / 10, 1))


def _exchange(connection: _socket.socket, body: bytes) -> wire.Fields:
    connection.sendall(b"POST / HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    received = bytearray()
    while data := connection.recv(1 << 20):
        received += data
        if received.endswith(b"end 0\n"):
            try:
                return wire.unpack(bytes(received.partition(b"\r\n\r\n")[2]))
            except ValueError:  # Those bytes were only part of some output.
                continue
    raise ValueError("the answer was cut short")


def write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[system.write(descriptor, data) :]


def own_name() -> str:
    return sys.argv[0].replace("\\", "/").rpartition("/")[2]


def say(message: str, name: str = "") -> None:
    line = f"{name or own_name()}: {message}\n"
    write(2, line.encode("utf-8", "surrogateescape"))


def fail(message: str) -> None:
    say(message)
    system._exit(1)


def original_environment() -> "dict[str, str]":
    """As the caller had it: Python sets LC_CTYPE for itself where the locale is C."""
    try:
        with open("/proc/self/environ", "rb", buffering=0) as file:
            data = file.read()
    except OSError:
        data = b"\0".join(b"=".join(item) for item in system.environ.items())
    items = (item.partition("=") for item in data.decode("utf-8", "surrogateescape").split("\0"))
    return {name: value for name, equals, value in items if name and equals}
