"""Choosing an attempt's cores: the least used, close to each other and to its GPUs.

The scheduler counts a node's CPUs. If it counts no more than the node has cores, each is a whole
core with all of its threads. Otherwise each is a thread, and an attempt's threads are taken from as
few cores as possible, so that attempts share a core only once no whole one is free.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

from ..host.topology import Core

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


class Wanted(NamedTuple):
    """What an attempt asks of the node's CPUs."""

    cpus: int
    counts_threads: bool = False
    near: Sequence[int] = ()  # The NUMA node of each of its GPUs.
    avoided: Collection[int] = ()  # The NUMA nodes of free GPUs, whose cores other jobs will want.
    one_thread: bool = False  # It uses one thread of each core.
    spreads: bool = False  # It wants the memory bandwidth of as many NUMA nodes as it can get.
    per_socket: int = 0  # The most to take from one socket, while another has some to give.


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def within_limit_first(
    items: Iterable[_Item], place: Callable[[_Item], object], limit: int
) -> tuple[list[_Item], list[_Item]]:
    """Split off the items that come after the first `limit` of their place. 0 is no limit."""
    counts: Counter[object] = Counter()
    within: list[_Item] = []
    beyond: list[_Item] = []
    for item in items:
        counts[place(item)] += 1
        (beyond if 0 < limit < counts[place(item)] else within).append(item)
    return within, beyond


def choose(
    cores: Sequence[Core], use: Mapping[int, int], lent: Collection[int], wanted: Wanted
) -> list[Core]:
    """Return a core or a single thread for each CPU that is wanted, or for all that the node has.

    `use` has the number of attempts on each thread, and `lent` the threads of suspended attempts.
    """
    ranked = list(_ranked(cores, use, wanted))
    # Only an attempt that has preempted others needs their cores. It takes those first, since any
    # that it leaves may go to a third, which would share them when their owner resumes.
    free = sum(1 for rank, unit in ranked if not rank[0] and unit.cpus[0] not in lent)
    takes_lent = free < wanted.cpus
    tiers = grouped(
        ranked, lambda pair: (pair[0][0], (pair[1].cpus[0] in lent) != takes_lent, pair[0])
    )
    sockets = {core.numa_node: core.socket for core in cores}
    order: list[Core] = []
    for key in sorted(tiers):
        if len(order) >= wanted.cpus and (key[0] or not wanted.per_socket):
            break
        order += _closest_first([unit for _, unit in tiers[key]], order, sockets, wanted)
    within, beyond = within_limit_first(order, lambda unit: unit.socket, wanted.per_socket)
    # Steps take the first of these, so they keep the limit even if the attempt has more.
    return sorted(within[: wanted.cpus]) + sorted(beyond[: max(wanted.cpus - len(within), 0)])


def _ranked(
    cores: Sequence[Core], use: Mapping[int, int], wanted: Wanted
) -> Iterable[tuple[tuple[int, ...], Core]]:
    """Yield each core or thread that could be given, with a rank that starts with its use."""
    for core in cores:
        total = sum(use[cpu] for cpu in core.cpus)
        if not wanted.counts_threads:
            yield (max(use[cpu] for cpu in core.cpus), total), core
            continue
        for position, cpu in enumerate(sorted(core.cpus, key=use.__getitem__)):
            rank = use[cpu], total, position if wanted.one_thread else 0
            yield rank, core._replace(cpus=(cpu,))


def _closest_first(
    units: list[Core], taken: list[Core], sockets: Mapping[int, int], wanted: Wanted
) -> list[Core]:
    """Put equally used cores in the order in which to take them, after those that are `taken`."""
    needed = wanted.cpus - len(taken)
    domains = grouped(units, lambda unit: (unit.socket, unit.numa_node))
    if wanted.spreads:
        return [unit for turn in zip_longest(*domains.values()) for unit in turn if unit]
    order = _beside_gpus(units, needed, wanted)
    for unit in order:
        domains[unit.socket, unit.numa_node].remove(unit)
    used_nodes = {*wanted.near, *(unit.numa_node for unit in taken)}
    used_sockets = {sockets[node] for node in used_nodes if node in sockets}
    socket_sizes = Counter(unit.socket for unit in units)
    while domains:
        missing = needed - len(order)

        def preference(domain: tuple[int, int], missing: int = missing) -> tuple[int, ...]:
            socket, node = domain
            distance = node not in used_nodes, socket not in used_sockets
            size, socket_size = len(domains[domain]), socket_sizes[socket]
            # The smallest place that is large enough leaves the large ones to large jobs.
            if size >= missing:
                return *distance, 0, node in wanted.avoided, size, socket_size
            if socket_size >= missing:
                return *distance, 1, node in wanted.avoided, socket_size, -size
            return *distance, 2, -socket_size, -size

        socket, node = min(domains, key=preference)
        order += domains.pop((socket, node))
        used_sockets.add(socket)
    return order


def _beside_gpus(units: list[Core], needed: int, wanted: Wanted) -> list[Core]:
    """Return, for each NUMA node that has some of the attempt's GPUs, as large a share of cores."""
    by_node = grouped(units, lambda unit: unit.numa_node)
    shares = Counter(wanted.near[n % len(wanted.near)] for n in range(needed) if wanted.near)
    return list(chain(*(by_node.get(node, [])[:share] for node, share in shares.items())))
