"""Distributes a step's ranks over a job's nodes.

The server uses it to check that a step can fit, and srun uses it to place the step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def slots_on(
    node: dict[str, Any],
    cores: int,
    gpus: int,
    cores_per_rank: int,
    gpus_per_rank: int,
    gpus_per_node: int,
) -> int:
    """Return how many ranks fit in these free cores and GPUs of a node."""
    if gpus < gpus_per_node:
        return 0
    slots: int = min(node["most"], cores // cores_per_rank)
    return min(slots, gpus // gpus_per_rank) if gpus_per_rank else slots


def distribute(
    ranks: int, slots: Sequence[int], min_nodes: int, max_nodes: int
) -> list[int] | None:
    """Return each node's number of ranks, spread as evenly as its `slots` allow.

    The first nodes are used if they have enough slots, and otherwise the largest. The result is
    None if the ranks do not fit.
    """
    usable = [n for n in range(len(slots)) if slots[n] > 0]
    node_count = min(max_nodes, ranks, len(usable))
    chosen = usable[:node_count]
    if sum(slots[n] for n in chosen) < ranks:
        chosen = sorted(usable, key=lambda n: -slots[n])[:node_count]
    if node_count < min_nodes or sum(slots[n] for n in chosen) < ranks:
        return None
    counts = [0] * len(slots)
    for done, node in enumerate(sorted(chosen, key=lambda n: (slots[n], -n))):
        counts[node] = min(slots[node], ranks // (node_count - done))
        ranks -= counts[node]
    return counts
