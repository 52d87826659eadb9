"""srun in a job: find free cores, and start the ranks there, here or through the agents."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import time
from collections.abc import Sequence
from typing import Any

from . import mpi, ranks, wire
from .server_connection import ServerSockets, original_environment, say
from .task_distribution import distribute, slots_on

Plan = dict[str, Any]


def run(plan: Plan, way: ServerSockets, request: wire.Fields) -> int:
    """`plan` has the job's nodes, each with its cores and the most ranks that it may get."""
    step, environment = plan["step"], original_environment()
    books = environment.get("FAIRWAY_JOB_DIR") or environment.get("FAIRWAY_JOB_STEPS")
    books = books if plan["is_own_job"] else None
    counts, cards = _take(plan, books if plan["waits"] else None)
    places = [(n, node["name"], counts[n]) for n, node in enumerate(plan["nodes"]) if counts[n]]
    step.update(number=_next_number(books) if books else 0, places=places)
    step.update(gpus=[cards[n] for n, _, _ in places], gpus_each=plan["each"][1])
    launcher = step["guards_mpi"] and mpi.launch_command(step, environment)
    if launcher:
        step.update(command=launcher, places=[(*places[0][:2], 1)], guards_mpi=False, label=False)
        step.update(is_launcher=True, gpus=[[]])
    if [name for _, name, _ in step["places"]] == [plan["own_node"]]:
        return ranks.run({**step, "place": 0}, environment)
    from .session_client import Remote, attach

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
        wish.update(directory=plan["directory"], caller=plan["caller"])
        remotes.append(Remote(plan["attempt"], node, wish, [None if place else 0, *streams]))
    return attach(remotes, way, request, all_or_none=step["kill_on_bad_exit"])


def _take(plan: Plan, books: str | None) -> tuple[list[int], list[list[int]]]:
    """For each node, its count of ranks and which of the job's GPUs there the step has.

    Steps that run side by side wait for each other: a lock on a byte stands for a core or a GPU.
    """
    nodes, (cores_each, gpus_each, gpus_per_node) = plan["nodes"], plan["each"]
    sizes = [node[kind] for kind in ("cores", "gpus") for node in nodes]
    firsts = [0, *itertools.accumulate(sizes)]
    everything = [range(first, after) for first, after in zip(firsts, firsts[1:])]

    def choose(free: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]], set[int]]:
        pairs = list(zip(free, free[len(nodes) :]))
        room = [slots_on(n, len(c), len(g), *plan["each"]) for n, (c, g) in zip(nodes, pairs)]
        counts = distribute(plan["ranks"], room, plan["least_nodes"], plan["most_nodes"]) or []
        cards, kept = [], set[int]()
        for count, (cores, gpus), first in zip(counts, pairs, firsts[len(nodes) :]):
            own = gpus[: count and (count * gpus_each or gpus_per_node)]
            kept.update(cores[: count * cores_each], own)
            cards.append([gpu - first for gpu in own])
        return counts, cards, kept

    has_told = False
    while books:
        with open(f"{books}/cores", "a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            held = os.open(f"{books}/cores.held", os.O_RDWR | os.O_CREAT, 0o600)
            free = [[unit for unit in units if _lock(held, unit)] for units in everything]
            counts, cards, kept = choose(free)
            if counts:
                for unit in set().union(*free) - kept:
                    fcntl.lockf(held, fcntl.LOCK_UN, 1, unit)
                return counts, cards  # The other locks end with this process.
            os.close(held)
        if not has_told:
            say("waiting for other steps of the job to free their cores or GPUs")
            has_told = True
        time.sleep(0.1)
    return choose(everything)[:2]


def _lock(descriptor: int, core: int) -> bool:
    with contextlib.suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, core)
        return True
    return False


def _next_number(books: str) -> int:
    with open(f"{books}/steps", "ab", buffering=0) as file:
        file.write(b".")
        return file.tell() - 1
