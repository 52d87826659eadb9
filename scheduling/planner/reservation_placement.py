"""Finding the resources for a new reservation, or what stands in its way."""

from collections.abc import Sequence
from operator import ge

from scheduling.planner.cluster import Vector
from scheduling.planner.matching import Choice, Need
from scheduling.planner.placement import Grant, Room, place
from scheduling.planner.resource_map import POOL, Board
from scheduling.planner.timeline import Timeline

Times = Sequence[tuple[int, int]]


def _free(line: Timeline, times: Times) -> Vector:
    return tuple(map(min, zip(*(line.window(*time) for time in times), strict=True)))


def find_room(board: Board, need: Need, times: Times) -> tuple[Choice, list[Grant]] | None:
    """The same nodes for every time. Jobs that can be preempted are, only if nothing else does."""
    for preempting in (False, True):
        draft = board.draft()
        for run in board.runs.values() if preempting else ():
            if run.yields and run.stop_at is None:
                draft.book(run, undo=True)
                draft.book(run._replace(stop_at=times[0][0]))
        lines = draft.spaces[""]
        if need.is_pooled and not all(map(ge, _free(lines[POOL], times), need.total)):
            continue
        for choice in need.choices:
            rooms = [
                Room(host, lines[host.id].size, _free(lines[host.id], times))
                for host in choice.hosts
            ]
            if grants := place(need, choice.rule, rooms):
                return choice, grants
    return None


def conflicts(board: Board, need: Need, times: Times) -> tuple[list[tuple[int, int]], list[str]]:
    """The running jobs, each with its end, and the reservations that overlap on those nodes."""
    hosts = {host for choice in need.choices for host in choice.ids}
    named = need.demand.required_hosts
    if named:
        hosts = {h.id for c in need.choices for h in c.hosts if any(map(h.is_called, named))}
    runs = (board.runs[key] for host in hosts for key in board.on_host.get(host, ()))
    jobs = {(run.job, run.end) for run in runs if run.end > times[0][0] and not run.reservation}
    windows = [
        window.name
        for window in board.cluster.reservations.values()
        if hosts & window.parts.keys()
        and any(a < d and c < b for a, b in window.times for c, d in times)
    ]
    return sorted(jobs), windows
