"""srun inside a job: start the ranks that the server described, as children of this process.

So they are in the job's cgroups already. Each rank leads a process group and leaves a file
`rank.PID` in the job's directory, by which the agent finds the groups that a signal is for.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import threading
import time

from . import wire
from .main import original_environment

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_STEP_MARK = b"\0step\0"  # Stands for the step's number in a path.


def run(fields: wire.Fields) -> int:
    step = dict(fields)
    directory = os.environ["FAIRWAY_JOB_DIR"]
    _take_cores(directory, int(step["cores"]), int(step["job_cores"]))
    number = b"%d" % _next_number(directory)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *_PASSED_ON})
    ranks: dict[int, int] = {}
    opened: set[bytes] = set()
    labellers = []
    for rank, packed in enumerate(value for name, value in fields if name == "rank"):
        own = dict(wire.unpack(packed))
        try:
            files = [_open(own[name], number, step, opened) for name in ("stdout", "stderr")]
        except OSError as error:
            _say(f"error: cannot write to {os.fsdecode(error.filename)}: {error.strerror}")
            _send(ranks, signal.SIGKILL)
            return 1
        streams = [os.dup(n) if file is None else file for n, file in enumerate(files, 1)]
        for position, target in enumerate(streams) if step["label"] else ():
            source, streams[position] = os.pipe()
            labellers.append(threading.Thread(target=_label, args=(source, target, own["label"])))
        if (pid := os.fork()) == 0:
            _become_rank(step, own, number, streams, directory)
        ranks[pid] = rank
        for stream in streams:
            os.close(stream)
    for labeller in labellers:
        labeller.start()
    status = _wait(ranks, step, directory)
    for labeller in labellers:
        labeller.join()
    return status


def _take_cores(directory: str, wanted: int, total: int) -> None:
    """Steps that run side by side wait for each other's cores. The locks end with this process."""
    has_told = False
    while wanted:
        with open(f"{directory}/cores", "a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            held = os.open(f"{directory}/cores.held", os.O_RDWR | os.O_CREAT, 0o600)
            taken = 0
            for core in range(total):
                with contextlib.suppress(OSError):
                    fcntl.lockf(held, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, core)
                    if (taken := taken + 1) == wanted:
                        return
            os.close(held)
        if not has_told:
            _say("waiting for other steps of the job to free their cores")
            has_told = True
        time.sleep(0.1)


def _next_number(directory: str) -> int:
    with open(f"{directory}/steps", "ab", buffering=0) as file:
        file.write(b".")
        return file.tell() - 1


def _open(path: bytes, number: bytes, step: dict[str, bytes], opened: set[bytes]) -> int | None:
    if not path:
        return None
    path = os.path.abspath(path.replace(_STEP_MARK, number))
    fresh = 0 if step["append"] or path in opened else os.O_TRUNC
    opened.add(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | fresh, 0o666)


def _become_rank(
    step: dict[str, bytes], own: dict[str, bytes], number: bytes, streams: list[int], directory: str
) -> None:
    command = step["command"].split(b"\0")
    try:
        os.setpgid(0, 0)
        os.close(os.open(f"{directory}/rank.{os.getpid()}", os.O_WRONLY | os.O_CREAT, 0o600))
        for descriptor, stream in enumerate(streams, 1):
            os.dup2(stream, descriptor)
        if own["stdin"]:
            os.dup2(os.open(own["stdin"], os.O_RDONLY), 0)
        os.chdir(step["directory"] or b".")
        environment = original_environment()
        for item in filter(None, (step["variables"] + own["variables"]).split(b"\0")):
            name, _, environment[name] = item.partition(b"=")
        environment[b"SLURM_STEP_ID"] = environment[b"SLURM_STEPID"] = number
        environment[b"SLURM_TASK_PID"] = b"%d" % os.getpid()
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # By Python, for itself.
            signal.signal(ignored, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        # As Slurm does, look in the working directory too.
        environment_path = environment.get(b"PATH", b"") + b":."
        places = [] if b"/" in command[0] else environment_path.split(b":")
        candidates = (os.path.join(place, command[0]) for place in places)
        runnable = (c for c in candidates if os.path.isfile(c) and os.access(c, os.X_OK))
        os.execve(next(runnable, command[0]), command, environment)
    except OSError as error:
        _say(f"error: execve(): {os.fsdecode(error.filename or command[0])}: {error.strerror}")
        os._exit(error.errno or 1)
    finally:
        os._exit(1)


def _label(source: int, target: int, label: bytes) -> None:
    with open(source, "rb") as lines, open(target, "wb") as out:
        for line in lines:
            out.write(label + line)
            out.flush()


def _wait(ranks: dict[int, int], step: dict[str, bytes], directory: str) -> int:
    """The step's status is the highest of its ranks'."""
    highest = 0
    while ranks:
        received = signal.sigwaitinfo({signal.SIGCHLD, *_PASSED_ON})
        if received.si_signo != signal.SIGCHLD and not _is_from_agent(received.si_pid):
            _send(ranks, received.si_signo)
        for pid, rank in list(ranks.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del ranks[pid]
                _send({pid: rank}, signal.SIGKILL)  # Whatever it left running.
                with contextlib.suppress(OSError):
                    os.unlink(f"{directory}/rank.{pid}")
                if code := os.waitstatus_to_exitcode(status):
                    how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
                    _say(f"error: {step['node'].decode()}: task {rank}: {how}")
                    highest = max(highest, code if code > 0 else 128 - code)
                    if step["kill_on_bad_exit"]:
                        _send(ranks, signal.SIGTERM)
    return highest


def _is_from_agent(pid: int) -> bool:
    """The agent is outside the job's session, and signals the ranks itself."""
    try:
        return os.getsid(pid) == pid != os.getsid(0)
    except OSError:
        return False


def _send(ranks: dict[int, int], number: int) -> None:
    for pid in ranks:
        with contextlib.suppress(OSError):
            os.killpg(pid, number)


def _say(message: str) -> None:
    os.write(2, os.fsencode(f"srun: {message}\n"))
