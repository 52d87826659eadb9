"""Send the command's name, arguments, directory and environment, and do as the answer says."""

import sys
import time

from . import wire
from .server_connection import (
    ServerSockets,
    fail,
    original_environment,
    own_name,
    say,
    system,
    write,
)


def main(sockets: "tuple[str, str, str]") -> None:
    call = describe_call(original_environment(), _directory())
    system._exit(run(ServerSockets(*sockets), [*call, *_describe_process(), *_request_files()]))


def run(way: ServerSockets, request: wire.Fields) -> int:
    """`farewell` is what to resume with if the user gives up, so that the server can cancel."""
    name = own_name()
    resume = farewell = b""
    status = 0
    try:
        while True:
            # A wait for a job, or a step inside one, outlasts any restart of the portal.
            patient = bool(resume) or b"FAIRWAY_JOB_DIR" in system.environ
            body = wire.pack([*request, ("resume", resume)])
            for field, value in way.ask(body, patient, long=name == "fairway-stage"):
                if field in ("stdout", "stderr"):
                    write(1 if field == "stdout" else 2, value)
                elif field == "need":
                    request += _supply(value)
                elif field == "resume":
                    resume = value
                elif field == "farewell":
                    farewell = value
                    _on_hang_up(interrupt=True)
                elif field == "pause":
                    time.sleep(float(value))
                elif field == "run":
                    from . import remote_commands

                    status = remote_commands.run(value, way, request)
                elif field == "exit":
                    return int(value or status)
    except (KeyboardInterrupt, BrokenPipeError) as error:  # The second as in `qstat | head`.
        if farewell:
            _on_hang_up(interrupt=False)  # A second signal must not cut this short.
            way.ask(wire.pack([*request, ("resume", farewell)]), False)
        return 130 if isinstance(error, KeyboardInterrupt) else 141


def _on_hang_up(interrupt: bool) -> None:
    import signal

    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler if interrupt else signal.SIG_IGN)


def _directory() -> str:
    try:  # The shell's name for it keeps symbolic links, which may differ between nodes.
        named = system.environ[b"PWD"]
        if named.startswith(b"/") and system.stat(named)[1:3] == system.stat(".")[1:3]:  # Inodes.
            return named.decode("utf-8", "surrogateescape")
    except (KeyError, OSError):
        pass
    try:
        return system.getcwd()
    except OSError:
        return ""


def _describe_process() -> wire.Fields:
    """The group and the resource limits, which mean something only on the cluster's own hosts."""
    with open("/proc/self/limits", "rb", buffering=0) as file:
        return [("gid", b"%d" % system.getgid()), ("limits", file.read())]


def _request_files() -> wire.Fields:
    """Grid Engine's default options. Only the server can tell whether they are meant."""
    if own_name() not in ("qsub", "qrsh", "qlogin", "qsh"):
        return []
    found, home = [], system.environ.get(b"HOME", b"")
    for field, directory in (("home_requests", home), ("local_requests", b".")):
        try:
            with open(directory + b"/.sge_request", "rb", opener=_without_waiting) as file:
                found.append((field, file.read(65537) or b""))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            if system.access(directory + b"/.sge_request", system.F_OK):
                say(f"warning: {directory.decode(errors='replace')}/.sge_request: {error.strerror}")
    return found


def _without_waiting(path: str, flags: int) -> int:
    return system.open(path, flags | system.O_NONBLOCK)


def describe_call(environment: "dict[str, str]", directory: str, host: str = "") -> wire.Fields:
    system.umask(umask := system.umask(0))
    texts = {
        "name": own_name(),
        "arguments": "".join(f"{word}\0" for word in sys.argv[1:]),
        "environment": "".join(f"{name}={value}\0" for name, value in environment.items()),
        "directory": directory,
        "host": host or system.uname().nodename,
        "umask": str(umask),
        "terminal": str(int(system.isatty(0))),
        "key": system.urandom(16).hex(),  # Makes it harmless to send the call again.
    }
    return [(name, text.encode("utf-8", "surrogateescape")) for name, text in texts.items()]


def _supply(need: bytes) -> wire.Fields:
    """The script, from a file that the arguments name or from standard input."""
    limit, _, path = need.decode("utf-8", "surrogateescape").partition(" ")
    if path and path not in sys.argv[1:]:
        fail("the server asked for a file that the command does not name")
    try:
        with open(path or 0, "rb", closefd=bool(path)) as file:
            return [("script", file.read(int(limit)))]
    except OSError as error:
        return [("unreadable", str(error.strerror).encode())]
