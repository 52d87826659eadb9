"""Finds the resources for a new advance reservation, or what stands in its way."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from operator import ge, itemgetter

from scheduling.planner.cluster import CPUS, UNLIMITED, Host, Vector
from scheduling.planner.matching import CandidateQueue, ResolvedRequest
from scheduling.planner.placement import NodeAssignment, NodeAvailability, place
from scheduling.planner.resource_map import NO_RESERVATION, POOL, ResourceMap
from scheduling.planner.timeline import Timeline

Times = Sequence[tuple[int, int]]  # The start and end of each occurrence, in order.


def _free_throughout(timeline: Timeline, times: Times) -> Vector:
    """Return what is free in every occurrence.

    Only an event that takes resources can leave an occurrence with less than the one before.
    So it is enough to look at the first occurrence, and at the first to end after each such event.
    """
    # What is cached on a copy is not kept. For thousands of nodes, it could be hundreds of MB.
    timeline = timeline.with_events(None, ())
    takes = (time for time, is_take, _ in timeline.events if is_take)
    positions = {0, *(bisect_right(times, time, key=itemgetter(1)) for time in takes)}
    frees = (timeline.free_during(*times[n]) for n in positions if n < len(times))
    return tuple(map(min, zip(*frees, strict=True)))


def _timelines_to_try(resource_map: ResourceMap, times: Times) -> Iterator[dict[int, Timeline]]:
    """Yield the timelines as they are, and then as they would be after all possible preemption."""
    first_start, _ = times[0]
    yield resource_map.timelines[NO_RESERVATION]
    draft = resource_map.draft()
    for run in resource_map.runs.values():
        if run.preempt_mode and run.stop_at is None:
            draft.book(run, undo=True)
            draft.book(run._replace(stop_at=first_start))
    yield draft.timelines[NO_RESERVATION]


def whole_node(host: Host) -> dict[str, int]:
    """Return all that a node is known to have. One that was never reached may have nothing."""
    return {CPUS: 0} | {name: n for name, n in host.capacity.items() if 0 < n < UNLIMITED}


def is_free(resource_map: ResourceMap, parts: Mapping[int, Vector], times: Times) -> bool:
    """Return whether these amounts are free on their nodes in every occurrence."""
    needed = dict(parts)
    if resource_map.cluster.pools:
        needed[POOL] = tuple(map(sum, zip(*parts.values(), strict=True)))
    return any(
        all(
            free >= amount or not amount
            for host in needed.keys() & timelines.keys()
            for free, amount in zip(
                _free_throughout(timelines[host], times), needed[host], strict=True
            )
        )
        for timelines in _timelines_to_try(resource_map, times)
    )


def find_resources(
    resource_map: ResourceMap, resolved: ResolvedRequest, times: Times
) -> tuple[CandidateQueue, list[NodeAssignment]] | None:
    """Find the same nodes for every occurrence. Jobs are preempted only if nothing else does."""
    for timelines in _timelines_to_try(resource_map, times):
        if resolved.is_pooled:
            if not all(map(ge, _free_throughout(timelines[POOL], times), resolved.total)):
                continue
        for candidate in resolved.candidates:
            of_hosts = (timelines[host.id] for host in candidate.hosts)
            nodes = [NodeAvailability(t.host, t.size, _free_throughout(t, times)) for t in of_hosts]
            if assignments := place(resolved, candidate.rule, nodes):
                return candidate, assignments
    return None


def usable_hosts(resolved: ResolvedRequest) -> set[int]:
    """Return the ids of the nodes on which something could be in a request's way."""
    hosts = set[int]().union(*(candidate.ids for candidate in resolved.candidates))
    if resolved.required_ids:
        hosts &= set[int]().union(*resolved.required_ids)
    return hosts


def conflicts(
    resource_map: ResourceMap, hosts: set[int], times: Times
) -> tuple[list[tuple[int, int]], list[str]]:
    """Return the running jobs, each with its end, and the reservations that are in the way."""
    first_start, _ = times[0]
    runs = (resource_map.runs[key] for host in hosts for key in resource_map.on_host.get(host, ()))
    jobs = {(run.job, run.end) for run in runs if run.end > first_start and not run.reservation}
    reservations = [
        other.name
        for other in resource_map.cluster.reservations.values()
        if hosts & other.parts.keys() and _overlap(other.times, times)
    ]
    return sorted(jobs), reservations


def _overlap(some: Times, others: Times) -> bool:
    return any(start < until and since < end for start, end in some for since, until in others)
