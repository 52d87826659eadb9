"""Finding the resources for a new reservation, or what stands in its way."""

from collections.abc import Sequence
from operator import ge

from scheduling.planner.cluster import Vector
from scheduling.planner.matching import CandidateQueue, ResolvedRequest
from scheduling.planner.placement import NodeAssignment, NodeAvailability, place
from scheduling.planner.resource_map import POOL, ResourceMap
from scheduling.planner.timeline import Timeline

Times = Sequence[tuple[int, int]]


def _free(line: Timeline, times: Times) -> Vector:
    return tuple(map(min, zip(*(line.window(*time) for time in times), strict=True)))


def find_resources(
    resource_map: ResourceMap, resolved: ResolvedRequest, times: Times
) -> tuple[CandidateQueue, list[NodeAssignment]] | None:
    """The same nodes for every time. Jobs that can be preempted are, only if nothing else does."""
    for preempting in (False, True):
        draft = resource_map.draft()
        for run in resource_map.runs.values() if preempting else ():
            if run.preempt_mode and run.stop_at is None:
                draft.book(run, undo=True)
                draft.book(run._replace(stop_at=times[0][0]))
        lines = draft.spaces[""]
        if resolved.is_pooled and not all(map(ge, _free(lines[POOL], times), resolved.total)):
            continue
        for candidate in resolved.candidates:
            availabilities = [
                NodeAvailability(host, lines[host.id].size, _free(lines[host.id], times))
                for host in candidate.hosts
            ]
            if assignments := place(resolved, candidate.rule, availabilities):
                return candidate, assignments
    return None


def conflicts(
    resource_map: ResourceMap, resolved: ResolvedRequest, times: Times
) -> tuple[list[tuple[int, int]], list[str]]:
    """The running jobs, each with its end, and the reservations that overlap on those nodes."""
    hosts = {host for candidate in resolved.candidates for host in candidate.ids}
    named = resolved.request.required_hosts
    if named:
        hosts = {h.id for c in resolved.candidates for h in c.hosts if any(map(h.is_called, named))}
    runs = (resource_map.runs[key] for host in hosts for key in resource_map.on_host.get(host, ()))
    jobs = {(run.job, run.end) for run in runs if run.end > times[0][0] and not run.reservation}
    windows = [
        advance_reservation.name
        for advance_reservation in resource_map.cluster.reservations.values()
        if hosts & advance_reservation.parts.keys()
        and any(a < d and c < b for a, b in advance_reservation.times for c, d in times)
    ]
    return sorted(jobs), windows
