"""Dealing a step's ranks out to a job's nodes. The server checks with it, and srun does it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def slots_on(node: dict[str, Any], cores: int, gpus: int, *each: int) -> int:
    """How many ranks fit in those. `each` has a rank's cores and GPUs, and a node's GPUs."""
    cores_each, gpus_each, gpus_per_node = each
    fits: int = min(node["most"], cores // cores_each, gpus // gpus_each if gpus_each else cores)
    return fits * (gpus >= gpus_per_node)


def distribute(
    ranks: int, room: Sequence[int], least_nodes: int, most_nodes: int
) -> list[int] | None:
    """How many each node gets, of the `room` that it has, as evenly as that allows."""
    usable = [n for n in range(len(room)) if room[n] > 0]
    count = min(most_nodes, ranks, len(usable))
    chosen = usable[:count]
    if sum(room[n] for n in chosen) < ranks:
        chosen = sorted(usable, key=lambda n: -room[n])[:count]
    if count < least_nodes or sum(room[n] for n in chosen) < ranks:
        return None
    dealt = [0] * len(room)
    for done, node in enumerate(sorted(chosen, key=lambda n: (room[n], -n))):
        dealt[node] = min(room[node], ranks // (count - done))
        ranks -= dealt[node]
    return dealt
