"""Fitting one need into what is free, on as few nodes as its rules allow."""

from collections.abc import Iterable, Iterator
from operator import sub
from typing import NamedTuple

from scheduling.planner.cluster import UNLIMITED, Cluster, Host, Vector
from scheduling.planner.matching import CandidateQueue, ResolvedRequest


class NodeAvailability(NamedTuple):
    host: Host
    size: Vector
    free: Vector


class NodeAssignment(NamedTuple):
    host: Host
    copies: list[int]  # Of each of the need's pieces.
    amounts: Vector

    @property
    def cores(self) -> int:
        return min(self.amounts[0], self.host.cores)


def place(
    resolved: ResolvedRequest,
    rule: str,
    availabilities: Iterable[NodeAvailability],
    most_slots: int = UNLIMITED,
) -> list[NodeAssignment] | None:
    """Rooms come in order of preference. A range of slots gets the most that fits."""
    request, wanted = resolved.request, resolved.copies
    most_nodes = 1 if rule == "single" else request.max_nodes
    each = int(rule) if rule.isdigit() else 0
    least_nodes = request.min_nodes
    if request.slots:
        availabilities = list(availabilities)
        fits = sorted(
            (
                _fill(resolved, availability, [UNLIMITED], each, False)[0]
                for availability in availabilities
            ),
            reverse=True,
        )
        most, step = min(sum(fits[:most_nodes]), most_slots), each or 1
        counts = ((low, min(high, most) // step * step) for low, high in request.slots)
        wanted = [max((count for low, count in counts if count >= low), default=0)]
        if rule == "round_robin":
            least_nodes = min(wanted[0], sum(map(bool, fits)), most_nodes)
    if not any(wanted) or least_nodes > most_nodes:
        return None
    seen = []
    for availability in availabilities:
        if least_nodes == 1 and _fill(resolved, availability, wanted, each, True) == wanted:
            if all(map(availability.host.is_called, request.required_hosts)):
                return [_assign(resolved, availability, wanted, True)]
        seen.append(availability)
    if most_nodes == 1 or sum(wanted) == 1:
        return None
    parts = _spread(resolved, seen, wanted, each, range(least_nodes, most_nodes + 1))
    if resolved.scarcity and parts:  # Do without the scarcest nodes, if that takes no more of them.
        highest = max(resolved.scarcity[availability.host.id] for availability, _ in parts)
        for rank in sorted({rank for rank in resolved.scarcity.values() if rank < highest}):
            plainer = [
                availability
                for availability in seen
                if resolved.scarcity[availability.host.id] <= rank
            ]
            if other := _spread(
                resolved, plainer, wanted, each, range(least_nodes, len(parts) + 1)
            ):
                parts = other
                break
    if parts and least_nodes > 1 and len(wanted) == 1 and not each:
        parts = _evened(resolved, parts)
    return [_assign(resolved, *part, not position) for position, part in enumerate(parts)] or None


def place_on_idle_cluster(
    cluster: Cluster, resolved: ResolvedRequest, candidates: Iterable[CandidateQueue] | None = None
) -> tuple[CandidateQueue, list[NodeAssignment]] | None:
    """Where the need would go if nothing ran, or None if it can never run."""
    if any(resolved.request.total()[name] > total for name, total in cluster.pools.items()):
        return None
    for candidate in resolved.candidates if candidates is None else candidates:
        if assignments := place(
            resolved, candidate.rule, idle_availability(cluster, resolved, candidate)
        ):
            return candidate, assignments
    return None


def idle_availability(
    cluster: Cluster, resolved: ResolvedRequest, candidate: CandidateQueue
) -> Iterator[NodeAvailability]:
    advance_reservation = cluster.reservations.get(resolved.request.reservation)
    for host in candidate.hosts:
        size = (
            cluster.size(advance_reservation.parts[host.id])
            if advance_reservation
            else cluster.sizes[host.id]
        )
        yield NodeAvailability(host, size, size)


def chunks_that_fit(resolved: ResolvedRequest, rule: str, availability: NodeAvailability) -> int:
    """How many copies of a need's pieces one node could take."""
    each = int(rule) if rule.isdigit() else 0
    return sum(_fill(resolved, availability, [UNLIMITED] * len(resolved.chunks), each, False))


def _spread(
    resolved: ResolvedRequest,
    availabilities: list[NodeAvailability],
    left: list[int],
    each: int,
    node_counts: range,
) -> list[tuple[NodeAvailability, list[int]]]:
    request = resolved.request
    if sum(availability.free[0] for availability in availabilities) < resolved.cpus:
        return []
    named = [*request.required_hosts, *(chunk.host for chunk in request.chunks if chunk.host)]
    availabilities = sorted(
        availabilities,
        key=lambda availability: -sum(_fill(resolved, availability, left, each, False)),
    )
    if named:
        availabilities.sort(
            key=lambda availability: not any(map(availability.host.is_called, named))
        )
    parts: list[tuple[NodeAvailability, list[int]]] = []
    while availabilities and any(left) and len(parts) + 1 < node_counts.stop:
        most = sum(left) - max(0, node_counts.start - len(parts) - 1)  # Keep some for the others.
        # The first node must also have room for what is not shared out, so it may be any of them.
        for availability in availabilities if not parts else availabilities[:1]:
            if any(copies := _fill(resolved, availability, left, each, not parts, most)):
                parts.append((availability, copies))
                left = list(map(sub, left, copies))
                break
        if not parts:
            break
        availabilities.remove(availability)
    has_named = all(
        any(availability.host.is_called(name) for availability, _ in parts) for name in named
    )
    return parts if has_named and not any(left) else []


def _evened(
    resolved: ResolvedRequest, parts: list[tuple[NodeAvailability, list[int]]]
) -> list[tuple[NodeAvailability, list[int]]]:
    """The same pieces on the same nodes, dealt out as equally as they fit."""
    left = sum(copies[0] for _, copies in parts)
    fits = [
        _fill(resolved, availability, [left], 0, not n)[0]
        for n, (availability, _) in enumerate(parts)
    ]
    dealt = [0] * len(parts)
    tightest_first = sorted(range(len(parts)), key=lambda n: (fits[n], -n))
    for done, position in enumerate(tightest_first):
        dealt[position] = min(fits[position], left // (len(parts) - done))
        left -= dealt[position]
    return [(availability, [count]) for (availability, _), count in zip(parts, dealt, strict=True)]


def _fill(
    resolved: ResolvedRequest,
    availability: NodeAvailability,
    wanted: list[int],
    exactly: int,
    first: bool,
    most: int = UNLIMITED,
) -> list[int]:
    """How many of each piece this node can take, the largest pieces first."""
    request, (host, size, free) = resolved.request, availability
    copies = [0] * len(wanted)
    if (request.exclusive and free[0] < size[0]) or (request.all_memory and free[1] < size[1]):
        return copies
    # What the job does not ask for may be overbooked, after an admin has made the node smaller.
    left = [
        has - want if want else max(has, 0)
        for has, want in zip(free, resolved.first if first else resolved.each, strict=True)
    ]
    if min(left) < 0:
        return copies
    left[0] = min(left[0], host.cores)  # One job never shares a core with itself.
    most = min(most, request.chunks_per_node, exactly or UNLIMITED)
    order: Iterable[int] = (0,)
    if len(wanted) > 1:
        order = sorted(
            range(len(wanted)), key=lambda n: (request.chunks[n].host, resolved.chunks[n])
        )[::-1]
    for position in order:
        chunk, name = resolved.chunks[position], request.chunks[position].host
        if not name or host.is_called(name):
            fit = min([has // want for has, want in zip(left, chunk, strict=True) if want])
            count = copies[position] = max(0, min(fit, wanted[position], most))
            if len(wanted) > 1:
                most -= count
                left = [has - want * count for has, want in zip(left, chunk, strict=True)]
    return copies if sum(copies) >= exactly else [0] * len(wanted)


def _assign(
    resolved: ResolvedRequest, availability: NodeAvailability, copies: list[int], first: bool
) -> NodeAssignment:
    amounts = list(resolved.first if first else resolved.each)
    for count, chunk in zip(copies, resolved.chunks, strict=True):
        amounts = [total + count * want for total, want in zip(amounts, chunk, strict=True)]
    request = resolved.request
    for dimension in (0, 1, 2) if request.exclusive else (1,) if request.all_memory else ():
        amounts[dimension] = max(availability.free[dimension], amounts[dimension])
    return NodeAssignment(availability.host, copies, tuple(amounts))
