"""Runs an srun step: it reserves free cores and GPUs of the job, and starts the ranks on them.

Ranks on this node alone are forked directly. Otherwise each node's ranks run in a session. The
server makes the plan, in portal/commands/slurm/steps.py.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import time
from collections.abc import Sequence
from typing import Any

from . import mpi, ranks, wire
from .server_connection import ServerSockets, original_environment, print_error
from .task_distribution import distribute, slots_on

Plan = dict[str, Any]


def run(plan: Plan, sockets: ServerSockets, request: wire.Fields) -> int:
    """Run the step, and return its exit status.

    The plan lists the job's nodes, each with its cores, its GPUs and the most ranks it may get.
    """
    step = plan["step"]
    environment = original_environment()
    state_directory = None  # Where the steps of one job keep their locks and their counter.
    if plan["is_own_job"]:
        state_directory = environment.get("FAIRWAY_JOB_DIR") or environment.get("FAIRWAY_JOB_STEPS")
    counts, gpus = _reserve(plan, state_directory if plan["waits"] else None)
    places = [(n, node["name"], counts[n]) for n, node in enumerate(plan["nodes"]) if counts[n]]
    _, gpus_per_rank, _ = plan["each"]
    step.update(number=_next_step_number(state_directory) if state_directory else 0, places=places)
    step.update(gpus=[gpus[n] for n, _, _ in places], gpus_each=gpus_per_rank)
    launcher = step["guards_mpi"] and mpi.launch_command(step, environment)
    if launcher:  # mpiexec runs as the only rank, on the first node, and starts the real ones.
        index, name, _ = places[0]
        step.update(command=launcher, places=[(index, name, 1)], guards_mpi=False, label=False)
        step.update(is_launcher=True, gpus=[[]])
    if [name for _, name, _ in step["places"]] == [plan["own_node"]]:
        return ranks.run({**step, "place": 0}, environment)
    return _run_in_sessions(plan, environment, sockets, request)


def _run_in_sessions(
    plan: Plan, environment: dict[str, str], sockets: ServerSockets, request: wire.Fields
) -> int:
    from .session_client import RemoteCommand, attach

    step = plan["step"]
    outputs = {"stdout": 1, "stderr": 2}
    opened: set[str] = set()
    try:
        for name in outputs:
            # A file that all nodes share is written by this process alone.
            if step[name] and not ranks.differs_by_rank(step[name]):
                path = ranks.expand_path(step[name], step, 0, 0)
                outputs[name] = ranks.open_output(path, step, opened)
                step[name] = ""
    except OSError as error:
        print_error(f"error: cannot write to {error.filename}: {error.strerror}")
        return 1
    remotes = []
    for place, (_, node, _) in enumerate(step["places"]):
        start_request = {"step": {**step, "place": place}, "environment": environment}
        start_request.update(directory=plan["directory"], caller=plan["caller"])
        streams = [0 if place == 0 else None, outputs["stdout"], outputs["stderr"]]
        remotes.append(RemoteCommand(plan["attempt"], node, start_request, streams))
    return attach(remotes, sockets, request, all_or_none=step["kill_on_bad_exit"])


def _reserve(plan: Plan, state_directory: str | None) -> tuple[list[int], list[list[int]]]:
    """Return, for each node, the step's number of ranks and its indices among the job's GPUs.

    Given a directory, wait until other steps have freed enough. Each core and each GPU of the job
    is a unit, and a step holds a unit by a lock on that byte of a file. The units are numbered
    with every node's cores first, and then every node's GPUs.
    """
    nodes = plan["nodes"]
    cores_per_rank, gpus_per_rank, gpus_per_node = plan["each"]
    sizes = [node[resource] for resource in ("cores", "gpus") for node in nodes]
    starts = [0, *itertools.accumulate(sizes)]
    all_units = [range(start, end) for start, end in zip(starts, starts[1:])]

    def choose(free: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]], set[int]]:
        """Return the ranks and the GPUs of each node, and the units that they use."""
        free_cores, free_gpus = free[: len(nodes)], free[len(nodes) :]
        slots = [
            slots_on(node, len(cores), len(gpus), cores_per_rank, gpus_per_rank, gpus_per_node)
            for node, cores, gpus in zip(nodes, free_cores, free_gpus)
        ]
        counts = distribute(plan["ranks"], slots, plan["least_nodes"], plan["most_nodes"]) or []
        gpu_indices = []
        used: set[int] = set()
        for index, count in enumerate(counts):
            gpu_count = (count * gpus_per_rank or gpus_per_node) if count else 0
            gpus = free_gpus[index][:gpu_count]
            used.update(free_cores[index][: count * cores_per_rank], gpus)
            gpu_indices.append([unit - starts[len(nodes) + index] for unit in gpus])
        return counts, gpu_indices, used

    has_warned = False
    while state_directory:
        with open(f"{state_directory}/cores", "a") as mutex:  # One step chooses at a time.
            fcntl.flock(mutex, fcntl.LOCK_EX)
            held = os.open(f"{state_directory}/cores.held", os.O_RDWR | os.O_CREAT, 0o600)
            free = [[unit for unit in units if _try_lock(held, unit)] for units in all_units]
            counts, gpu_indices, used = choose(free)
            if counts:
                for unit in set().union(*free) - used:
                    fcntl.lockf(held, fcntl.LOCK_UN, 1, unit)
                return counts, gpu_indices  # The other locks end with this process.
            os.close(held)
        if not has_warned:
            print_error("waiting for other steps of the job to free their cores or GPUs")
            has_warned = True
        time.sleep(0.1)
    counts, gpu_indices, _ = choose(all_units)
    return counts, gpu_indices


def _try_lock(descriptor: int, unit: int) -> bool:
    with contextlib.suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, unit)
        return True
    return False


def _next_step_number(state_directory: str) -> int:
    """Count this step by appending one byte to a file, which is atomic, and return its number."""
    with open(f"{state_directory}/steps", "ab", buffering=0) as file:
        file.write(b".")
        return file.tell() - 1
