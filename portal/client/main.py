"""Send the command's name, arguments, directory and environment, and do as the answer says."""

import _socket
import os
import sys
import time

from . import wire

RETRY_SECONDS = 20


def main(socket_path: str) -> None:
    try:
        status = _converse(socket_path)
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # As in `qstat | head`.
        status = 141
    os._exit(status)


def _converse(socket_path: str) -> int:
    request = _describe_call()
    resume: wire.Fields = []
    while True:
        # A wait for a job, or a step inside one, outlasts any restart of the portal.
        patient = bool(resume) or "FAIRWAY_JOB_DIR" in os.environ
        answer = _ask(socket_path, wire.pack(request + resume), patient)
        for name, value in answer:
            if name in ("stdout", "stderr"):
                _write(1 if name == "stdout" else 2, value)
            elif name == "need":
                request += _supply(value)
            elif name == "resume":
                resume = [(name, value)]
            elif name == "pause":
                time.sleep(float(value))
            elif name == "step":
                from . import step

                return step.run(wire.unpack(value))
            elif name == "exit":
                return int(value)


def _describe_call() -> wire.Fields:
    os.umask(umask := os.umask(0))
    try:
        directory = os.getcwdb()
    except OSError:
        directory = b""
    try:  # The shell's name for it keeps symbolic links, which may differ between nodes.
        if os.environb[b"PWD"].startswith(b"/") and os.path.samefile(os.environb[b"PWD"], b"."):
            directory = os.environb[b"PWD"]
    except (KeyError, OSError):
        pass
    return [
        ("name", os.fsencode(os.path.basename(sys.argv[0]))),
        ("arguments", b"".join(os.fsencode(word) + b"\0" for word in sys.argv[1:])),
        ("environment", b"".join(b"%s=%s\0" % pair for pair in original_environment().items())),
        ("directory", directory),
        ("host", os.fsencode(os.uname().nodename)),
        ("umask", b"%d" % umask),
        ("terminal", b"%d" % os.isatty(0)),
        ("key", os.urandom(16).hex().encode()),  # Makes it harmless to send the call again.
    ]


def original_environment() -> dict[bytes, bytes]:
    """As the caller had it: Python sets LC_CTYPE for itself where the locale is C."""
    try:
        with open("/proc/self/environ", "rb") as file:
            items = [item.partition(b"=") for item in file.read().split(b"\0")]
        return {name: value for name, equals, value in items if name and equals}
    except OSError:
        return dict(os.environb)


def _supply(need: bytes) -> wire.Fields:
    """The script, from a file that the arguments name or from standard input."""
    limit, _, path = need.partition(b" ")
    if path and path not in map(os.fsencode, sys.argv[1:]):
        _fail("the server asked for a file that the command does not name")
    try:
        with open(path or 0, "rb", closefd=bool(path)) as file:
            return [("script", file.read(int(limit)))]
    except OSError as error:
        return [("unreadable", str(error.strerror).encode())]


def _ask(socket_path: str, body: bytes, patient: bool) -> wire.Fields:
    deadline, has_told = 0.0, False
    while True:
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            _connect(connection, socket_path)
            # From here on the server may have acted, so it is worth waiting to hear how.
            deadline = deadline or time.monotonic() + RETRY_SECONDS
            return _exchange(connection, body)
        except (OSError, ValueError) as error:
            elsewhere = isinstance(error, PermissionError)
            if elsewhere or (not patient and time.monotonic() > deadline):
                why = getattr(error, "strerror", None) or error
                _fail(f"cannot reach Fairway at {socket_path} ({why}); is `fairway up` running?")
        finally:
            connection.close()
        if patient and not has_told:
            _say("Fairway does not answer; waiting for it")
            has_told = True
        time.sleep(0.5)


def _connect(connection: _socket.socket, socket_path: str) -> None:
    directory, name = os.path.split(socket_path)
    opened = os.open(directory, os.O_PATH)  # A socket's address may be 107 bytes at most.
    try:
        connection.connect(f"/proc/self/fd/{opened}/{name}")
    finally:
        os.close(opened)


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


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _say(message: str) -> None:
    _write(2, os.fsencode(f"{os.path.basename(sys.argv[0])}: {message}\n"))


def _fail(message: str) -> None:
    _say(message)
    os._exit(1)
