"""Fitting one need into what is free, on as few nodes as its rules allow."""

from collections.abc import Iterable, Iterator
from operator import sub
from typing import NamedTuple

from scheduling.planner.cluster import BOUNDLESS, Cluster, Host, Vector
from scheduling.planner.matching import Choice, Need


class Room(NamedTuple):
    host: Host
    size: Vector
    free: Vector


class Grant(NamedTuple):
    host: Host
    copies: list[int]  # Of each of the need's pieces.
    amounts: Vector

    @property
    def cores(self) -> int:
        return min(self.amounts[0], self.host.cores)


def place(
    need: Need, rule: str, rooms: Iterable[Room], most_slots: int = BOUNDLESS
) -> list[Grant] | None:
    """Rooms come in order of preference. A range of slots gets the most that fits."""
    demand, wanted = need.demand, need.copies
    most_nodes = 1 if rule == "single" else demand.max_nodes
    each = int(rule) if rule.isdigit() else 0
    least_nodes = demand.min_nodes
    if demand.slots:
        rooms = list(rooms)
        fits = sorted(
            (_fill(need, room, [BOUNDLESS], each, False)[0] for room in rooms), reverse=True
        )
        most, step = min(sum(fits[:most_nodes]), most_slots), each or 1
        counts = ((low, min(high, most) // step * step) for low, high in demand.slots)
        wanted = [max((count for low, count in counts if count >= low), default=0)]
        if rule == "round_robin":
            least_nodes = min(wanted[0], sum(map(bool, fits)), most_nodes)
    if not any(wanted) or least_nodes > most_nodes:
        return None
    seen = []
    for room in rooms:
        if least_nodes == 1 and _fill(need, room, wanted, each, True) == wanted:
            if all(map(room.host.is_called, demand.required_hosts)):
                return [_grant(need, room, wanted, True)]
        seen.append(room)
    if most_nodes == 1 or sum(wanted) == 1:
        return None
    parts = _spread(need, seen, wanted, each, range(least_nodes, most_nodes + 1))
    if need.scarcity and parts:  # Do without the scarcest nodes, if that takes no more of them.
        highest = max(need.scarcity[room.host.id] for room, _ in parts)
        for rank in sorted({rank for rank in need.scarcity.values() if rank < highest}):
            plainer = [room for room in seen if need.scarcity[room.host.id] <= rank]
            if other := _spread(need, plainer, wanted, each, range(least_nodes, len(parts) + 1)):
                parts = other
                break
    if parts and least_nodes > 1 and len(wanted) == 1 and not each:
        parts = _evened(need, parts)
    return [_grant(need, *part, not position) for position, part in enumerate(parts)] or None


def when_idle(
    cluster: Cluster, need: Need, choices: Iterable[Choice] | None = None
) -> tuple[Choice, list[Grant]] | None:
    """Where the need would go if nothing ran, or None if it can never run."""
    if any(need.demand.total()[name] > total for name, total in cluster.pools.items()):
        return None
    for choice in need.choices if choices is None else choices:
        if grants := place(need, choice.rule, idle_rooms(cluster, need, choice)):
            return choice, grants
    return None


def idle_rooms(cluster: Cluster, need: Need, choice: Choice) -> Iterator[Room]:
    window = cluster.reservations.get(need.demand.reservation)
    for host in choice.hosts:
        size = cluster.size(window.parts[host.id]) if window else cluster.sizes[host.id]
        yield Room(host, size, size)


def pieces_that_fit(need: Need, rule: str, room: Room) -> int:
    """How many copies of a need's pieces one node could take."""
    each = int(rule) if rule.isdigit() else 0
    return sum(_fill(need, room, [BOUNDLESS] * len(need.pieces), each, False))


def _spread(
    need: Need, rooms: list[Room], left: list[int], each: int, node_counts: range
) -> list[tuple[Room, list[int]]]:
    demand = need.demand
    if sum(room.free[0] for room in rooms) < need.cpus:
        return []
    named = [*demand.required_hosts, *(piece.host for piece in demand.pieces if piece.host)]
    rooms = sorted(rooms, key=lambda room: -sum(_fill(need, room, left, each, False)))
    if named:
        rooms.sort(key=lambda room: not any(map(room.host.is_called, named)))
    parts: list[tuple[Room, list[int]]] = []
    while rooms and any(left) and len(parts) + 1 < node_counts.stop:
        most = sum(left) - max(0, node_counts.start - len(parts) - 1)  # Keep some for the others.
        # The first node must also have room for what is not shared out, so it may be any of them.
        for room in rooms if not parts else rooms[:1]:
            if any(copies := _fill(need, room, left, each, not parts, most)):
                parts.append((room, copies))
                left = list(map(sub, left, copies))
                break
        if not parts:
            break
        rooms.remove(room)
    has_named = all(any(room.host.is_called(name) for room, _ in parts) for name in named)
    return parts if has_named and not any(left) else []


def _evened(need: Need, parts: list[tuple[Room, list[int]]]) -> list[tuple[Room, list[int]]]:
    """The same pieces on the same nodes, dealt out as equally as they fit."""
    left = sum(copies[0] for _, copies in parts)
    fits = [_fill(need, room, [left], 0, not n)[0] for n, (room, _) in enumerate(parts)]
    dealt = [0] * len(parts)
    tightest_first = sorted(range(len(parts)), key=lambda n: (fits[n], -n))
    for done, position in enumerate(tightest_first):
        dealt[position] = min(fits[position], left // (len(parts) - done))
        left -= dealt[position]
    return [(room, [count]) for (room, _), count in zip(parts, dealt, strict=True)]


def _fill(
    need: Need, room: Room, wanted: list[int], exactly: int, first: bool, most: int = BOUNDLESS
) -> list[int]:
    """How many of each piece this node can take, the largest pieces first."""
    demand, (host, size, free) = need.demand, room
    copies = [0] * len(wanted)
    if (demand.exclusive and free[0] < size[0]) or (demand.all_memory and free[1] < size[1]):
        return copies
    # What the job does not ask for may be overbooked, after an admin has made the node smaller.
    left = [
        has - want if want else max(has, 0)
        for has, want in zip(free, need.first if first else need.each, strict=True)
    ]
    if min(left) < 0:
        return copies
    left[0] = min(left[0], host.cores)  # One job never shares a core with itself.
    most = min(most, demand.pieces_per_node, exactly or BOUNDLESS)
    order: Iterable[int] = (0,)
    if len(wanted) > 1:
        order = sorted(range(len(wanted)), key=lambda n: (demand.pieces[n].host, need.pieces[n]))[
            ::-1
        ]
    for position in order:
        piece, name = need.pieces[position], demand.pieces[position].host
        if not name or host.is_called(name):
            fit = min([has // want for has, want in zip(left, piece, strict=True) if want])
            count = copies[position] = max(0, min(fit, wanted[position], most))
            if len(wanted) > 1:
                most -= count
                left = [has - want * count for has, want in zip(left, piece, strict=True)]
    return copies if sum(copies) >= exactly else [0] * len(wanted)


def _grant(need: Need, room: Room, copies: list[int], first: bool) -> Grant:
    amounts = list(need.first if first else need.each)
    for count, piece in zip(copies, need.pieces, strict=True):
        amounts = [total + count * want for total, want in zip(amounts, piece, strict=True)]
    demand = need.demand
    for dimension in (0, 1, 2) if demand.exclusive else (1,) if demand.all_memory else ():
        amounts[dimension] = max(room.free[dimension], amounts[dimension])
    return Grant(room.host, copies, tuple(amounts))
