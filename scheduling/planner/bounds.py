"""The least and the most that a job can be granted, which may be more than it asks for.

An exclusive job gets all of each node, a range of slots gets what is free, and what is asked for
each node grows with their number. Limits are tried against the least, and a cost is quoted for
the most.
"""

from itertools import accumulate
from typing import NamedTuple

from scheduling.planner.cluster import UNLIMITED, Cluster, Vector
from scheduling.planner.matching import CandidateQueue, ResolvedRequest
from scheduling.planner.placement import (
    NodeAssignment,
    NodeAvailability,
    chunks_that_fit,
    idle_availability,
    place,
)


class Size(NamedTuple):
    cores: int
    mem_bytes: int
    gpus: int

    @classmethod
    def of(cls, assignments: list[NodeAssignment]) -> "Size":
        mem_bytes, gpus = (sum(assignment.amounts[n] for assignment in assignments) for n in (1, 2))
        return cls(sum(assignment.cores for assignment in assignments), mem_bytes, gpus)


def least_granted(
    cluster: Cluster, resolved: ResolvedRequest, candidate: CandidateQueue
) -> tuple[int, int]:
    """Cores and GPUs. Each may come from another choice of nodes."""
    if not resolved.request.exclusive:
        return resolved.cpus, resolved.gpus
    if not (least := cluster.memo.get(key := ("least", resolved, candidate.rule, candidate.ids))):
        availabilities, fewest = (
            list(idle_availability(cluster, resolved, candidate)),
            fewest_slots(resolved, candidate),
        )
        orders = (
            sorted(availabilities, key=lambda availability: availability.size[n]) for n in (0, 2)
        )
        sizes = [Size.of(place(resolved, candidate.rule, order, fewest) or []) for order in orders]
        least = cluster.memo[key] = (
            max(resolved.cpus, min(size.cores for size in sizes)),
            max(resolved.gpus, min(size.gpus for size in sizes)),
        )
    return least


def fewest_slots(resolved: ResolvedRequest, candidate: CandidateQueue) -> int:
    step = int(candidate.rule) if candidate.rule.isdigit() else 1
    return min((-(-low // step) * step for low, _ in resolved.request.slots), default=UNLIMITED)


def most_granted(cluster: Cluster, resolved: ResolvedRequest) -> Size:
    """In any of its queues, whichever of their nodes are free. Each amount has its own worst case.

    A node whose size is not known yet is taken to be like the others, if there are any.
    """
    if not (most := cluster.memo.get(key := ("most", resolved))):
        sizes = [Size(*resolved.total[:3])]
        for candidate in resolved.candidates:
            availabilities = list(idle_availability(cluster, resolved, candidate))
            known = [
                availability
                for availability in availabilities
                if UNLIMITED not in availability.size[:2]
            ]
            if not place(resolved, candidate.rule, known):
                known = availabilities
            sizes += _worst_cases(resolved, candidate.rule, known)
        most = cluster.memo[key] = Size(*map(max, zip(*sizes, strict=True)))
    return most


def _worst_cases(
    resolved: ResolvedRequest, rule: str, availabilities: list[NodeAvailability]
) -> list[Size]:
    request = resolved.request
    if not (on_all := place(resolved, rule, availabilities)):
        return []
    chunks, cases = sum(sum(assignment.copies) for assignment in on_all), [Size.of(on_all)]
    if not (request.exclusive or request.all_memory):
        nodes = min(chunks, len(availabilities), 1 if rule == "single" else request.max_nodes)
        more = 0 if rule.isdigit() else max(nodes - len(on_all), 0)
        return [
            Size(*(had + more * each for had, each in zip(cases[0], resolved.each, strict=False)))
        ]
    # A node that can take the whole job is never joined by another.
    partial = availabilities
    if not (request.required_hosts or any(chunk.host for chunk in request.chunks)):
        samples = {_kind(availability): availability for availability in availabilities}
        alone = {
            kind: place(resolved, rule, [availability]) or []
            for kind, availability in samples.items()
        }
        cases += map(Size.of, alone.values())
        if rule != "round_robin":
            whole = {
                k
                for k, assignments in alone.items()
                if assignments and sum(assignments[0].copies) >= chunks
            }
            partial = [
                availability for availability in availabilities if _kind(availability) not in whole
            ]
    if partial and (partial is availabilities or not (resolved.on_one_node or rule == "single")):
        nodes = 1 if rule == "single" else _most_nodes(resolved, rule, partial, chunks)
        wholes = [
            (min(availability.size[0], availability.host.cores), *availability.size[1:3])
            for availability in partial
        ]
        largest = [sum(sorted(column)[-nodes:]) for column in zip(*wholes, strict=True)]
        if request.exclusive:
            cases.append(Size(*largest))
        else:
            gpus = cases[0].gpus + max(nodes - len(on_all), 0) * resolved.each[2]
            cases.append(Size(cases[0].cores, largest[1], gpus))
    return cases


def _kind(availability: NodeAvailability) -> tuple[Vector, int]:
    return availability.size, availability.host.cores


def _most_nodes(
    resolved: ResolvedRequest, rule: str, availabilities: list[NodeAvailability], chunks: int
) -> int:
    """For a job that takes whole nodes, as when only the smallest are free."""
    request, most = resolved.request, min(chunks, resolved.request.max_nodes)
    if len(set(map(_kind, availabilities))) == 1:
        if assignments := place(resolved, rule, availabilities):
            return len(assignments)
    if len(resolved.chunks) > 1 or rule == "round_robin":
        return most
    fits = sorted(
        filter(
            None, (chunks_that_fit(resolved, rule, availability) for availability in availabilities)
        )
    )
    filled = 1 + sum(total < chunks for total in accumulate(fits))
    # The first node also has what is not shared out, which may push a piece to one more.
    return min(max(filled + bool(request.first_node), request.min_nodes), most)


def longest_run(
    cluster: Cluster, resolved: ResolvedRequest, walltime_seconds: int | None
) -> int | None:
    """Its walltime, or its reservation's length if that is less. None has no end."""
    advance_reservation = cluster.reservations.get(resolved.request.reservation)
    length = advance_reservation.longest_seconds if advance_reservation else None
    return min(filter(None, (walltime_seconds, length)), default=None)
