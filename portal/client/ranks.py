"""Runs one node's ranks of an srun step, as children of a process that is already inside the job.

Each rank leads a process group and leaves a file `rank.PID` in the job's directory, by which the
agent finds the groups to signal.

A step is a dict that travels as JSON. Its "places" are the step's nodes, each as (index among the
job's nodes, name, number of ranks), and its "place" is this node's index in that list.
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
from .server_connection import print_error

Step = dict[str, Any]
_FORWARDED_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
# The server writes srun's %s, %t, %n and %N in a path like this, with an optional width. They stand
# for the step's number, the rank, the node's index and the node's name.
_PLACEHOLDER = re.compile("\0([stnN])([0-9]*)\0")


def _node_name(step: Step, place: int) -> str:
    _, name, _ = step["places"][place]
    return str(name)


def expand_path(path: str, step: Step, rank: int, place: int) -> str:
    """Return an input or output path with its placeholders filled in for one rank."""
    values = {"s": step["number"], "t": rank, "n": place, "N": _node_name(step, place)}
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]).zfill(int(match[2] or 0)), path)


def differs_by_rank(path: str) -> bool:
    """Return whether a path has a placeholder for the rank or the node."""
    return any(letter != "s" for letter, _ in _PLACEHOLDER.findall(path))


def open_output(path: str, step: Step, opened: set[str]) -> int:
    """Open an output file for appending.

    It is truncated first, unless the step appends or the path is in `opened` already.
    """
    path = os.path.abspath(path)
    truncate = 0 if step["append"] or path in opened else os.O_TRUNC
    opened.add(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | truncate, 0o666)


def run(step: Step, environment: dict[str, str]) -> int:
    """Run this node's ranks to their end, and return the highest exit status."""
    place = step["place"]
    counts = [count for _, _, count in step["places"]]
    total = sum(counts)
    local_ranks = range(sum(counts[:place]), sum(counts[: place + 1]))
    environment = {**environment, **step["variables"]}
    environment.update(_slurm_variables(step, counts, local_ranks))
    # The GPU variables of an enclosing step are kept.
    environment = {**_step_gpu_variables(step, environment), **environment}
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *_FORWARDED_SIGNALS})
    mpi_detector = mpi.MpiDetector(total) if step["guards_mpi"] and total > 1 else None
    ranks: dict[int, int] = {}  # By process id.
    opened: set[str] = set()
    label_threads = []
    for local_rank, rank in enumerate(local_ranks):
        streams = []
        try:
            for descriptor, name in ((1, "stdout"), (2, "stderr")):
                path = expand_path(step[name], step, rank, place)
                streams.append(open_output(path, step, opened) if path else os.dup(descriptor))
        except OSError as error:
            _print_error(f"error: cannot write to {error.filename}: {error.strerror}")
            _signal_ranks(ranks, signal.SIGKILL)
            return 1
        if step["label"]:
            label = b"%*d: " % (len(str(total - 1)), rank)
            for position, target in enumerate(streams):
                source, streams[position] = os.pipe()
                thread = threading.Thread(target=_copy_with_label, args=(source, target, label))
                label_threads.append(thread)
        variables = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local_rank)}
        variables.update(_rank_gpu_variables(step, local_rank, environment))
        if mpi_detector:
            variables.update(mpi_detector.variables(rank))
        stdin = expand_path(step["stdin"], step, rank, place)
        if not stdin and rank > 0:  # Only the first rank reads srun's own input.
            stdin = os.devnull
        pid = os.fork()
        if pid == 0:
            _exec_rank(step, {**environment, **variables}, stdin, streams)
        ranks[pid] = rank
        for stream in streams:
            os.close(stream)
    if mpi_detector:
        mpi_detector.start(lambda: _signal_ranks(ranks, signal.SIGKILL))
    for thread in label_threads:
        thread.start()
    status = _wait_for_ranks(ranks, step, environment["FAIRWAY_JOB_DIR"], mpi_detector)
    for thread in label_threads:
        thread.join()
    return status


def _step_gpu_variables(step: Step, environment: dict[str, str]) -> dict[str, str]:
    """Return SLURM_STEP_GPUS, in the node's own numbering rather than CUDA's.

    A step that chose no GPUs has all of the job's.
    """
    if not (job_gpus := environment.get("FAIRWAY_JOB_GPU_NUMBERS")):
        return {}
    chosen = step["gpus"][step["place"]]
    numbers = [
        n for position, n in enumerate(job_gpus.split(",")) if not chosen or position in chosen
    ]
    return {"SLURM_STEP_GPUS": ",".join(numbers)}


def _rank_gpu_variables(step: Step, local_rank: int, environment: dict[str, str]) -> dict[str, str]:
    """Return CUDA_VISIBLE_DEVICES for one rank, if the step has chosen among the job's GPUs."""
    visible = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
    chosen = step["gpus"][step["place"]]
    if per_rank := step["gpus_each"]:
        chosen = chosen[local_rank * per_rank : (local_rank + 1) * per_rank]
    if not chosen or max(chosen) >= len(
        visible
    ):  # An outer step, or the script, has chosen already.
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible[position] for position in chosen)}


def _slurm_variables(step: Step, counts: list[int], local_ranks: range) -> dict[str, str]:
    """Return the SLURM_* variables that describe the step. An MPI launcher gets none."""
    if step.get("is_launcher"):
        return {}
    runs = [(count, len(list(same))) for count, same in groupby(counts)]
    layout = ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
    values = {
        **dict.fromkeys(("STEP_ID", "STEPID"), step["number"]),
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), sum(counts)),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), layout),
        **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(counts)),
        "STEP_NODELIST": ",".join(name for _, name, _ in step["places"]),
        "NODEID": step["place"],
        "GTIDS": ",".join(map(str, local_ranks)),
    }
    variables = {f"SLURM_{name}": str(value) for name, value in values.items()}
    return {**variables, "SLURMD_NODENAME": _node_name(step, step["place"])}


def execute(command: list[str], environment: dict[str, str]) -> None:
    """Replace this process with a command.

    As in Slurm, it is looked for in PATH and then in the working directory.
    """
    directories = [] if "/" in command[0] else [*environment.get("PATH", "").split(":"), "."]
    candidates = (os.path.join(directory, command[0]) for directory in directories)
    runnable = (path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK))
    os.execve(next(runnable, command[0]), command, environment)


def _exec_rank(step: Step, environment: dict[str, str], stdin: str, streams: list[int]) -> None:
    """Turn this forked child into a rank. This never returns."""
    try:
        # A background group would be stopped for reading the terminal, but a new session is not.
        if os.isatty(0):
            os.setsid()
        else:
            os.setpgid(0, 0)
        rank_file = f"{environment['FAIRWAY_JOB_DIR']}/rank.{os.getpid()}"
        os.close(os.open(rank_file, os.O_WRONLY | os.O_CREAT, 0o600))
        for descriptor, stream in enumerate(streams, 1):
            os.dup2(stream, descriptor)
        if stdin:
            os.dup2(os.open(stdin, os.O_RDONLY), 0)
        os.chdir(step["directory"] or ".")
        # Python changed the handling of these signals at its start.
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
            signal.signal(ignored, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        execute(step["command"], {**environment, "SLURM_TASK_PID": str(os.getpid())})
    except OSError as error:
        failure = {stdin: "cannot read", step["directory"]: "cannot enter"}.get(error.filename)
        path = error.filename or step["command"][0]
        _print_error(f"error: {failure or 'execve():'} {path}: {error.strerror}")
        os._exit(error.errno or 1)
    finally:
        os._exit(1)


def _copy_with_label(source: int, target: int, label: bytes) -> None:
    with contextlib.suppress(OSError), open(source, "rb") as lines, open(target, "wb") as out:
        for line in lines:
            out.write(label + line)
            out.flush()


def _wait_for_ranks(
    ranks: dict[int, int], step: Step, job_directory: str, mpi_detector: mpi.MpiDetector | None
) -> int:
    """Forward signals to the ranks until all have ended, and return the highest exit status."""
    highest = 0
    node = _node_name(step, step["place"])
    while ranks:
        received = signal.sigwaitinfo({signal.SIGCHLD, *_FORWARDED_SIGNALS})
        if received.si_signo != signal.SIGCHLD and not is_from_agent(received.si_pid):
            _signal_ranks(ranks, received.si_signo)
        for pid, rank in list(ranks.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            del ranks[pid]
            _signal_ranks({pid: rank}, signal.SIGKILL)  # Kill whatever the rank left running.
            with contextlib.suppress(OSError):
                os.unlink(f"{job_directory}/rank.{pid}")
            if mpi_detector and mpi_detector.has_detected:
                highest = 1
            elif code := os.waitstatus_to_exitcode(status):
                cause = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
                _print_error(f"error: {node}: task {rank}: {cause}")
                highest = max(highest, code if code > 0 else 128 - code)
                if step["kill_on_bad_exit"]:
                    _signal_ranks(ranks, signal.SIGTERM)
    return highest


def is_from_agent(pid: int) -> bool:
    """Return whether a signal from this process id came from a shepherd.

    A shepherd leads a session outside the job's. It signals all of the job's processes itself, so
    forwarding its signal would deliver that twice.
    """
    try:
        return pid > 0 and os.getsid(pid) == pid != os.getsid(0)
    except OSError:
        return False


def _signal_ranks(ranks: dict[int, int], number: int) -> None:
    for pid in list(ranks):
        with contextlib.suppress(OSError):
            os.killpg(pid, number)


def _print_error(message: str) -> None:
    print_error(message, "srun")
