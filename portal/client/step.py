"""srun in a job: find free cores, and start the ranks there, here or through the agents."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import time
from typing import Any

from . import mpi, ranks, wire
from .calling import Way, original_environment, say
from .dealing import deal

Plan = dict[str, Any]


def run(plan: Plan, way: Way, request: wire.Fields) -> int:
    """`plan` has the job's nodes, each with its cores and the most ranks that it may get."""
    step, environment = plan["step"], original_environment()
    books = environment.get("FAIRWAY_JOB_DIR") or environment.get("FAIRWAY_JOB_STEPS")
    books = books if plan["is_own_job"] else None
    counts = _take_cores(plan, books if plan["waits"] else None)
    places = [(n, node["name"], counts[n]) for n, node in enumerate(plan["nodes"]) if counts[n]]
    step.update(number=_next_number(books) if books else 0, places=places)
    launcher = step["guards_mpi"] and mpi.launch_command(step, environment)
    if launcher:
        step.update(command=launcher, places=[(*places[0][:2], 1)], guards_mpi=False, label=False)
        step["is_launcher"] = True
    if [name for _, name, _ in step["places"]] == [plan["own_node"]]:
        return ranks.run({**step, "place": 0}, environment)
    from .attaching import Remote, attach

    streams = [1, 2]
    try:
        opened: set[str] = set()
        for position, name in enumerate(("stdout", "stderr")):
            if step[name] and not ranks.differs_by_rank(
                step[name]
            ):  # All nodes' output meets here.
                path = ranks.fill(step[name], step, 0, 0)
                streams[position], step[name] = ranks.open_output(path, step, opened), ""
    except OSError as error:
        say(f"error: cannot write to {error.filename}: {error.strerror}")
        return 1
    remotes = []
    for place, (_, node, _) in enumerate(step["places"]):
        wish = {"step": {**step, "place": place}, "environment": environment}
        wish["directory"] = plan["directory"]
        remotes.append(Remote(plan["attempt"], node, wish, [None if place else 0, *streams]))
    return attach(remotes, way, request, all_or_none=step["kill_on_bad_exit"])


def _take_cores(plan: Plan, books: str | None) -> list[int]:
    """Steps that run side by side wait for each other's cores: a lock on a byte stands for each."""

    def dealt(free: list[int]) -> list[int] | None:
        room = [min(n["most"], cores // each) for n, cores in zip(plan["nodes"], free)]
        return deal(plan["ranks"], room, plan["least_nodes"], plan["most_nodes"])

    each, sizes = plan["cores_each"], [node["cores"] for node in plan["nodes"]]
    if not books:
        return dealt(sizes) or []
    has_told, firsts = False, [0, *itertools.accumulate(sizes)]
    while True:
        with open(f"{books}/cores", "a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            held = os.open(f"{books}/cores.held", os.O_RDWR | os.O_CREAT, 0o600)
            free = [[c for c in range(a, b) if _lock(held, c)] for a, b in zip(firsts, firsts[1:])]
            if counts := dealt([len(cores) for cores in free]):
                for count, cores in zip(counts, free):
                    for core in cores[count * each :]:
                        fcntl.lockf(held, fcntl.LOCK_UN, 1, core)
                return counts  # The other locks end with this process.
            os.close(held)
        if not has_told:
            say("waiting for other steps of the job to free their cores")
            has_told = True
        time.sleep(0.1)


def _lock(descriptor: int, core: int) -> bool:
    with contextlib.suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, core)
        return True
    return False


def _next_number(books: str) -> int:
    with open(f"{books}/steps", "ab", buffering=0) as file:
        file.write(b".")
        return file.tell() - 1
