"""One node's ranks of a step, as children of a process that is inside the job already.

Each rank leads a process group and leaves a file `rank.PID` in the job's directory, by which the
agent finds the groups that a signal is for.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
from itertools import groupby
from typing import Any

from . import mpi
from .server_connection import say

Step = dict[str, Any]
_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_MARK = re.compile("\0([stnN])([0-9]*)\0")  # In a path: step, rank, node's number, node; a width.


def fill(path: str, step: Step, rank: int, place: int) -> str:
    values = {"s": step["number"], "t": rank, "n": place, "N": step["places"][place][1]}
    return _MARK.sub(lambda mark: str(values[mark[1]]).zfill(int(mark[2] or 0)), path)


def differs_by_rank(path: str) -> bool:
    return any(letter != "s" for letter, _ in _MARK.findall(path))


def open_output(path: str, step: Step, opened: set[str]) -> int:
    path = os.path.abspath(path)
    fresh = 0 if step["append"] or path in opened else os.O_TRUNC
    opened.add(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | fresh, 0o666)


def run(step: Step, environment: dict[str, str]) -> int:
    """The ranks of `step["place"]`. Returns the highest of their statuses."""
    place, counts = step["place"], [count for _, _, count in step["places"]]
    own = range(sum(counts[:place]), sum(counts[: place + 1]))
    environment = {**environment, **step["variables"], **_describe(step, counts, own)}
    environment = {**_step_gpus(step, environment), **environment}  # An outer step's stay.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *_PASSED_ON})
    guard = mpi.Guard(sum(counts)) if step["guards_mpi"] and sum(counts) > 1 else None
    ranks: dict[int, int] = {}
    opened: set[str] = set()
    threads = []
    for rank in own:
        paths = [fill(step[name], step, rank, place) for name in ("stdin", "stdout", "stderr")]
        try:
            streams = [
                open_output(paths[n], step, opened) if paths[n] else os.dup(n) for n in (1, 2)
            ]
        except OSError as error:
            _say(f"error: cannot write to {error.filename}: {error.strerror}")
            _send(ranks, signal.SIGKILL)
            return 1
        label = b"%*d: " % (len(str(sum(counts) - 1)), rank)
        for position, target in enumerate(streams) if step["label"] else ():
            source, streams[position] = os.pipe()
            threads.append(threading.Thread(target=_label, args=(source, target, label)))
        variables = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank - own[0])}
        variables.update(_own_gpus(step, rank - own[0], environment))
        variables.update(guard.variables(rank) if guard else {})
        if (pid := os.fork()) == 0:
            stdin = paths[0] or os.devnull * (rank > 0)
            _become_rank(step, {**environment, **variables}, stdin, streams)
        ranks[pid] = rank
        for stream in streams:
            os.close(stream)
    if guard:
        guard.start(lambda: _send(ranks, signal.SIGKILL))
    for thread in threads:
        thread.start()
    status = _wait(ranks, step, environment["FAIRWAY_JOB_DIR"], guard)
    for thread in threads:
        thread.join()
    return status


def _step_gpus(step: Step, environment: dict[str, str]) -> dict[str, str]:
    """By the node's numbers, whatever CUDA calls them. A step that chose none has all the job's."""
    if not (of_job := environment.get("FAIRWAY_JOB_GPU_NUMBERS")):
        return {}
    own = step["gpus"][step["place"]]
    numbers = [n for position, n in enumerate(of_job.split(",")) if not own or position in own]
    return {"SLURM_STEP_GPUS": ",".join(numbers)}


def _own_gpus(step: Step, local_rank: int, environment: dict[str, str]) -> dict[str, str]:
    visible = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
    own, each = step["gpus"][step["place"]], step["gpus_each"]
    own = own[local_rank * each :][:each] if each else own
    if not own or max(own) >= len(visible):  # An outer step, or the script, has chosen already.
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible[position] for position in own)}


def _describe(step: Step, counts: list[int], own: range) -> dict[str, str]:
    if step.get("is_launcher"):
        return {}
    runs = [(count, len(list(same))) for count, same in groupby(counts)]
    layout = ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
    found = {
        **dict.fromkeys(("STEP_ID", "STEPID"), step["number"]),
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), sum(counts)),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), layout),
        **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(counts)),
        "STEP_NODELIST": ",".join(name for _, name, _ in step["places"]),
        "NODEID": step["place"],
        "GTIDS": ",".join(map(str, own)),
    }
    described = {f"SLURM_{name}": str(value) for name, value in found.items()}
    return {**described, "SLURMD_NODENAME": step["places"][step["place"]][1]}


def execute(command: list[str], environment: dict[str, str]) -> None:
    """As Slurm does, look in the working directory too."""
    places = [] if "/" in command[0] else [*environment.get("PATH", "").split(":"), "."]
    candidates = (os.path.join(place, command[0]) for place in places)
    runnable = (c for c in candidates if os.path.isfile(c) and os.access(c, os.X_OK))
    os.execve(next(runnable, command[0]), command, environment)


def _become_rank(step: Step, environment: dict[str, str], stdin: str, streams: list[int]) -> None:
    try:
        # At a terminal, only the group that has it may read from it.
        os.setsid() if os.isatty(0) else os.setpgid(0, 0)
        mark = f"{environment['FAIRWAY_JOB_DIR']}/rank.{os.getpid()}"
        os.close(os.open(mark, os.O_WRONLY | os.O_CREAT, 0o600))
        for descriptor, stream in enumerate(streams, 1):
            os.dup2(stream, descriptor)
        if stdin:
            os.dup2(os.open(stdin, os.O_RDONLY), 0)
        os.chdir(step["directory"] or ".")
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):  # By Python, for itself.
            signal.signal(ignored, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        execute(step["command"], {**environment, "SLURM_TASK_PID": str(os.getpid())})
    except OSError as error:
        what = {stdin: "cannot read", step["directory"]: "cannot enter"}.get(error.filename)
        _say(
            f"error: {what or 'execve():'} {error.filename or step['command'][0]}: {error.strerror}"
        )
        os._exit(error.errno or 1)
    finally:
        os._exit(1)


def _label(source: int, target: int, label: bytes) -> None:
    with contextlib.suppress(OSError), open(source, "rb") as lines, open(target, "wb") as out:
        for line in lines:
            out.write(label + line)
            out.flush()


def _wait(ranks: dict[int, int], step: Step, directory: str, guard: mpi.Guard | None) -> int:
    highest, node = 0, step["places"][step["place"]][1]
    while ranks:
        received = signal.sigwaitinfo({signal.SIGCHLD, *_PASSED_ON})
        if received.si_signo != signal.SIGCHLD and not is_from_agent(received.si_pid):
            _send(ranks, received.si_signo)
        for pid, rank in list(ranks.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del ranks[pid]
                _send({pid: rank}, signal.SIGKILL)  # Whatever it left running.
                with contextlib.suppress(OSError):
                    os.unlink(f"{directory}/rank.{pid}")
                if guard and guard.has_tripped:
                    highest = 1
                elif code := os.waitstatus_to_exitcode(status):
                    how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
                    _say(f"error: {node}: task {rank}: {how}")
                    highest = max(highest, code if code > 0 else 128 - code)
                    if step["kill_on_bad_exit"]:
                        _send(ranks, signal.SIGTERM)
    return highest


def is_from_agent(pid: int) -> bool:
    """A shepherd leads a session outside the job's, and signals all of its processes itself."""
    try:
        return pid > 0 and os.getsid(pid) == pid != os.getsid(0)
    except OSError:
        return False


def _send(ranks: dict[int, int], number: int) -> None:
    for pid in list(ranks):
        with contextlib.suppress(OSError):
            os.killpg(pid, number)


def _say(message: str) -> None:
    say(message, "srun")
