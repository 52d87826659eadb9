"""Fitting one demand into what is free, on as few nodes as possible."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scheduling.planner.cluster import BOUNDLESS, CPUS, GPUS, MEM, Amounts, Host
from scheduling.planner.demand import Demand

Free = Callable[[Host], Amounts]


class Grant(NamedTuple):
    host: Host
    copies: list[int]  # Of each of the demand's pieces.
    amounts: Counter[str]


def place(
    demand: Demand, rule: str, hosts: Sequence[Host], free: Free, most_nodes: int = BOUNDLESS
) -> list[Grant] | None:
    """`rule` is the parallel environment's. A range of slots gets the most that fits."""
    most_nodes = 1 if rule == "single" else min(most_nodes, demand.max_nodes)
    each = int(rule) if rule.isdigit() else 0
    wanted = [piece.copies for piece in demand.pieces]
    if demand.slots:
        fits = (sum(_fill(demand, host, free(host), [BOUNDLESS], each, False)) for host in hosts)
        room = sum(sorted(fits, reverse=True)[:most_nodes])
        counts = ((low, min(high, room) // (each or 1) * (each or 1)) for low, high in demand.slots)
        wanted = [max((count for low, count in counts if count >= low), default=0)]
    if not sum(wanted) or demand.min_nodes > most_nodes:
        return None
    if demand.min_nodes == 1:
        for host in hosts:
            if all(map(host.is_called, demand.required_hosts)):
                if _fill(demand, host, free(host), wanted, each, True) == wanted:
                    return [_grant(demand, host, free(host), wanted, True)]
    return _spread(demand, hosts, free, wanted, each, most_nodes) if most_nodes > 1 else None


def _spread(
    demand: Demand, hosts: Sequence[Host], free: Free, left: list[int], each: int, most_nodes: int
) -> list[Grant] | None:
    named = [*demand.required_hosts, *(piece.host for piece in demand.pieces if piece.host)]
    grants: list[Grant] = []
    for host in sorted(hosts, key=lambda h: (not any(map(h.is_called, named)), -free(h)[CPUS])):
        kept_for_others = max(0, demand.min_nodes - len(grants) - 1)
        most = sum(left) - kept_for_others
        if any(copies := _fill(demand, host, free(host), left, each, not grants, most)):
            grants.append(_grant(demand, host, free(host), copies, not grants))
            left = [count - taken for count, taken in zip(left, copies, strict=True)]
        if not any(left) or len(grants) == most_nodes:
            break
    has_named = all(any(grant.host.is_called(name) for grant in grants) for name in named)
    return grants if has_named and not any(left) else None


def _fill(
    demand: Demand,
    host: Host,
    free: Amounts,
    wanted: list[int],
    exactly: int,
    first: bool,
    most: int = BOUNDLESS,
) -> list[int]:
    """How many of each piece this node can take, the largest pieces first."""
    copies = [0] * len(wanted)
    whole = [CPUS] * demand.exclusive + [MEM] * demand.all_memory
    if free[CPUS] < 1 or any(free[name] < host.capacity[name] for name in whole):
        return copies
    room = dict(free)
    for name, amount in demand.each_node + (demand.first_node if first else ()):
        room[name] = room.get(name, 0) - amount
        if room[name] < 0:
            return copies
    most = min(most, demand.pieces_per_node, exactly or BOUNDLESS)
    order = sorted(enumerate(demand.pieces), key=lambda p: (p[1].host, p[1].amounts), reverse=True)
    for position, piece in order:
        if not piece.host or host.is_called(piece.host):
            fit = min(room.get(name, 0) // amount for name, amount in piece.amounts)
            copies[position] = max(0, min(fit, wanted[position], most - sum(copies)))
            for name, amount in piece.amounts:
                room[name] = room.get(name, 0) - amount * copies[position]
    return copies if sum(copies) >= exactly else [0] * len(wanted)


def _grant(demand: Demand, host: Host, free: Amounts, copies: list[int], first: bool) -> Grant:
    amounts: Counter[str] = Counter()
    parts = [(count, piece.amounts) for count, piece in zip(copies, demand.pieces, strict=True)]
    for count, items in (*parts, (1, demand.each_node), (int(first), demand.first_node)):
        amounts.update({name: count * amount for name, amount in items})
    for name in [CPUS, MEM, GPUS] * demand.exclusive + [MEM] * demand.all_memory:
        amounts[name] = free.get(name, 0)
    return Grant(host, copies, +amounts)
