"""The client's main loop: send the command to the server, and carry out the server's answer.

A call holds the command's name, arguments, directory and environment. The answer is a list of
fields, each an instruction: print this, send the script, pause, run a session, or exit. Until the
answer says to exit, the client calls again.
"""

import sys
import time

from . import wire
from .server_connection import (
    OUTPUT_LOST,
    GivenUpError,
    ServerSockets,
    command_name,
    fail,
    original_environment,
    print_error,
    system,
    write,
)


def main(sockets: "tuple[str, str, str]") -> None:
    """Run this command against the server's Unix sockets, and exit with its status."""
    while None in (sys.stdin, sys.stdout, sys.stderr):  # No socket may get a closed one's number.
        if (descriptor := system.open("/dev/null", system.O_RDWR)) > 2:
            system.close(descriptor)
            break
    call = describe_call(original_environment(), _working_directory())
    system._exit(
        run(ServerSockets(*sockets), [*call, *_describe_process(), *_read_sge_request_files()])
    )


def run(sockets: ServerSockets, request: wire.Fields) -> int:
    """Call the server until it gives an exit status, and return that status.

    `resume` is the server's own state, which each further call hands back. `resume_to_cancel` is
    sent in its place if the user gives up, so that the server can cancel the job.
    """
    name = command_name()
    resume = resume_to_cancel = progress = b""
    status = 0
    try:
        while True:
            # A wait for a job, or a step inside one, outlasts any restart of the portal.
            retry_forever = bool(resume) or b"FAIRWAY_JOB_DIR" in system.environ
            body = wire.pack([*request, ("resume", resume)])
            for field, value in sockets.ask(body, retry_forever, is_slow=name == "fairway-stage"):
                if field in ("stdout", "stderr"):
                    write(1 if field == "stdout" else 2, value)
                elif field == "need":
                    request += _read_script(value)
                elif field == "need_file":
                    request += _read_named_file(value, dict(request).get("script", b""))
                elif field == "resume":
                    resume = value
                elif field == "progress":
                    progress = value
                elif field == "farewell":
                    resume_to_cancel = value
                    _set_hang_up_handlers(interrupt=True)
                elif field == "pause":
                    time.sleep(float(value))
                elif field == "run":
                    from . import remote_commands

                    status = remote_commands.run(value, sockets, request)
                elif field == "exit":
                    return 1 if status == OUTPUT_LOST else int(value or status)
    except (KeyboardInterrupt, BrokenPipeError, GivenUpError) as error:  # As in `qstat | head`.
        if progress:
            print_error(progress.decode())
        if resume_to_cancel:
            _set_hang_up_handlers(interrupt=False)  # A second signal must not cut this short.
            list(sockets.ask(wire.pack([*request, ("resume", resume_to_cancel)]), False))
        return {KeyboardInterrupt: 130, BrokenPipeError: 141, GivenUpError: 1}[type(error)]


def _set_hang_up_handlers(interrupt: bool) -> None:
    """Make SIGHUP and SIGTERM raise KeyboardInterrupt or, without `interrupt`, ignore them."""
    import signal

    for number in (signal.SIGHUP, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler if interrupt else signal.SIG_IGN)


def _working_directory() -> str:
    """Return the working directory as the shell names it, or "" if it has been deleted.

    The shell's name keeps symbolic links, whose targets may differ between nodes.
    """
    try:
        shell_path = system.environ[b"PWD"]
        if shell_path.startswith(b"/"):
            named, actual = system.stat(shell_path), system.stat(".")
            if (named.st_ino, named.st_dev) == (actual.st_ino, actual.st_dev):
                return shell_path.decode("utf-8", "surrogateescape")
    except (KeyError, OSError):
        pass
    try:
        return system.getcwd()
    except OSError:
        return ""


def _describe_process() -> wire.Fields:
    """Return this process's group and resource limits.

    They mean something only on the cluster's own hosts, so the HTTPS client leaves them out.
    """
    with open("/proc/self/limits", "rb", buffering=0) as file:
        return [("gid", b"%d" % system.getgid()), ("limits", file.read())]


def _read_sge_request_files() -> wire.Fields:
    """Return Grid Engine's files of default options.

    They are always sent, since only the server can tell whether the job is Grid Engine's.
    """
    if command_name() not in ("qsub", "qrsh", "qlogin", "qsh"):
        return []
    fields = []
    home = system.environ.get(b"HOME", b"")
    for field, directory in (("home_requests", home), ("local_requests", b".")):
        try:
            with open(directory + b"/.sge_request", "rb", opener=_open_nonblocking) as file:
                fields.append((field, file.read(65537) or b""))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            if system.access(directory + b"/.sge_request", system.F_OK):
                print_error(
                    f"warning: {directory.decode(errors='replace')}/.sge_request: {error.strerror}"
                )
    return fields


def _open_nonblocking(path: str, flags: int) -> int:
    return system.open(path, flags | system.O_NONBLOCK)


def describe_call(environment: "dict[str, str]", directory: str, host: str = "") -> wire.Fields:
    """Return the fields that every call of this command carries."""
    umask = system.umask(0)  # The only way to read it is to set it.
    system.umask(umask)
    texts = {
        "name": command_name(),
        "arguments": "".join(f"{word}\0" for word in sys.argv[1:]),
        "environment": "".join(f"{name}={value}\0" for name, value in environment.items()),
        "directory": directory,
        "host": host or system.uname().nodename,
        "umask": str(umask),
        "terminal": str(int(system.isatty(0))),
        "version": str(wire.CLIENT_VERSION),
        "key": system.urandom(16).hex(),  # Makes it harmless to send the call again.
    }
    return [(name, text.encode("utf-8", "surrogateescape")) for name, text in texts.items()]


def _read_script(need: bytes) -> wire.Fields:
    """Return the job's script, which the server has asked for as "SIZE_LIMIT PATH".

    With no path the script is on standard input. A file is read only if the arguments name it.
    """
    limit, _, path = need.decode("utf-8", "surrogateescape").partition(" ")
    if path and path not in sys.argv[1:]:
        fail("the server asked for a file that the command does not name")
    try:
        with open(path or 0, "rb", closefd=bool(path)) as file:
            return [("script", file.read(int(limit)))]
    except OSError as error:
        return [("unreadable", str(error.strerror).encode())]


def _read_named_file(need: bytes, script: bytes) -> wire.Fields:
    """Return a file that the server has asked for as "FIELD SIZE_LIMIT PATH".

    It is read only if an argument, SLURM_HOSTFILE or a directive of the `script` names it.
    """
    field, limit, path = need.decode("utf-8", "surrogateescape").split(" ", 2)
    names = [*sys.argv[1:], original_environment().get("SLURM_HOSTFILE", "")]
    for line in script.decode("utf-8", "surrogateescape").splitlines():
        if line.lstrip().startswith("#SBATCH"):
            names += (word.strip("\"'") for word in line.split())
    if not (path and any(name.endswith(path) for name in names)):
        fail("the server asked for a file that the command does not name")
    try:
        with open(path, "rb") as file:
            return [(field, file.read(int(limit)))]
    except OSError as error:
        fail(f"error: cannot read {path}: {error.strerror}")
