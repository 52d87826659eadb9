"""Decides which types of a node's GPUs a job gets.

On a node whose GPUs are all alike, their number says everything. Only a *mixed* node counts each
type in a dimension of its own. A job that is placed there holds particular types, even if it asked
for any, so that it never takes what a running job or a booking has.
"""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from scheduling.core.gpu_types import ANY, PREFIX
from scheduling.planner.cluster import GPU_DIM, GPUS, Amounts, Host, Vector


@lru_cache(maxsize=4096)
def _matching(pattern: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(n for n in names if any(fnmatchcase(n, each) for each in pattern.split("|")))


def suitable_types(host: Host, wanted: str) -> tuple[str, ...]:
    """Return the node's types that a request for this one may get. Untyped GPUs are `ANY`.

    A name that is none of the node's types may be one of its features, and then stands for all.
    """
    types = tuple(host.gpu_types) or (ANY,)
    if wanted == ANY:
        return types
    if named := _matching(wanted, tuple(host.gpu_types)):
        return named
    return types if _matching(wanted, host.gpu_labels) else ()


def capacity(host: Host, wanted: str) -> int:
    """Return how many of the node's GPUs are of a type that suits."""
    counts = host.gpu_types or {ANY: host.capacity.get(GPUS, 0)}
    return sum(counts[name] for name in suitable_types(host, wanted))


def free_by_type(host: Host, free: Vector, dimensions: Mapping[str, int]) -> dict[str, int]:
    if host.has_mixed_gpus:
        return {name: max(free[dimensions[name]], 0) for name in host.gpu_types}
    return {next(iter(host.gpu_types), ANY): max(free[GPU_DIM], 0)}


def choose(host: Host, free: Mapping[str, int], wanted: Mapping[str, int]) -> Counter[str] | None:
    """Return how many of each type to give for the wanted ones, or None if too few are free.

    Where there is a choice, a job gets GPUs of one type, and the first in the node's order.
    """
    if sum(wanted.values()) > sum(free.values()):
        return None
    # For each type, the requests that have been given one, as the types that would suit each.
    given: dict[str, list[tuple[str, ...]]] = {name: [] for name in free}

    def give_one(options: tuple[str, ...], tried: set[str]) -> bool:
        """Give a free GPU, or else one whose holder can have another instead."""
        name = next((name for name in options if len(given[name]) < free[name]), None)
        if name is not None:
            given[name].append(options)
            return True
        for name in options:
            if name not in tried:
                tried.add(name)
                for holder in dict.fromkeys(given[name]):
                    if give_one(holder, tried):
                        given[name][given[name].index(holder)] = options
                        return True
        return False

    demands = [(suitable_types(host, name), count) for name, count in wanted.items()]
    for types, count in sorted(demands, key=lambda demand: len(demand[0])):
        options = tuple(sorted(types, key=lambda name: free[name] - len(given[name]) < count))
        if not all(give_one(options, set()) for _ in range(count)):
            return None
    return Counter({name: len(holders) for name, holders in given.items() if holders})


def as_held_on(host: Host | None, amounts: Amounts) -> Amounts:
    """Return what a run or a reservation holds, by the types that its node has now.

    GPUs that it got before the node had those types may be any, so they count against each.
    """
    untyped = {name: amount for name, amount in amounts.items() if not name.startswith(PREFIX)}
    if not (host and host.has_mixed_gpus and amounts.get(GPUS)):
        return untyped
    held = {name: amounts.get(PREFIX + name, 0) for name in host.gpu_types}
    unknown = amounts[GPUS] - sum(held.values())
    typed = {PREFIX + n: min(held[n] + unknown, count) for n, count in host.gpu_types.items()}
    return untyped | typed
