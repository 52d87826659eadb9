"""Changing an admin's reservation, as `scontrol update ReservationName=` does.

A lead's reservation has been priced and perhaps approved as it is, so it cannot be changed.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from itertools import pairwise

from django.contrib.auth.models import User
from django.utils import timezone

from scheduling import reservations
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.models import Project, Reservation
from scheduling.models.jobs import spec_adapter
from scheduling.planner import reservation_placement
from scheduling.planner.resource_map import RunningJob
from scheduling.reservations.occupied import Occupied, locked_after
from scheduling.reservations.times import occurrences


@dataclass
class Change:
    """What is to change. None leaves a value as it is."""

    starts_at: datetime | None = None
    duration_seconds: int | None = None
    resources: JobSpec | None = None
    maintenance: bool | None = None
    ignores_jobs: bool | None = None
    users: Sequence[User] | None = None
    projects: Sequence[Project] | None = None


def change(reservation: Reservation, new: Change, admin: User, zone: tzinfo) -> None:
    """Change a reservation, or raise `RequestError` and leave it as it was."""
    if not admin.is_superuser:
        raise RequestError(ErrorCode.PERMISSION, "only an admin may change a reservation")
    if reservation.project_id:
        message = f"a project pays for {reservation}; delete it, and make another"
        raise RequestError(ErrorCode.STATE, message)
    with locked_after(lambda occupied: _prepare(reservation, new, zone, occupied)):
        reservation.save()
        if new.users is not None:
            reservation.users.set(new.users)
        if new.projects is not None:
            reservation.projects.set(new.projects)


def _prepare(reservation: Reservation, new: Change, zone: tzinfo, occupied: Occupied) -> None:
    if not reservations.unexpired().filter(pk=reservation.pk).exists():
        raise RequestError(ErrorCode.STATE, f"{reservation} has ended, or was deleted")
    reservation.refresh_from_db()
    now = int(timezone.now().timestamp())
    old_times, old_placement = reservation.times, reservation.placement
    if new.maintenance is not None:
        reservation.maintenance = new.maintenance
    if new.ignores_jobs is not None:
        reservation.ignores_jobs = new.ignores_jobs
    times = _new_times(reservation, new, zone, now)
    to_come = [(max(start, now), end) for start, end in times if end > now]
    inside = _take_off_map(reservation, occupied)
    resource_map = reservations.what_is_in_the_way(reservation, occupied)
    parts = {part["node"]: resource_map.cluster.vector(part["amounts"]) for part in old_placement}
    only_shrinks = all(any(a <= start and end <= b for a, b in old_times) for start, end in to_come)
    if new.resources:
        reservation.request_json = reservations.request_as_json(new.resources)
        reservations.place(reservation, new.resources, to_come, zone, occupied)
    elif not (only_shrinks or reservation_placement.is_free(resource_map, parts, to_come)):
        if inside or not reservation.request_json:
            raise reservations.conflict_error(resource_map, set(parts), to_come, zone)
        spec = spec_adapter().validate_python(json.loads(reservation.request_json))
        reservations.place(reservation, spec, to_come, zone, occupied)
    _check_running_jobs_keep_their_nodes(inside, old_placement, reservation)
    reservation.times = times
    reservation.ends_at = datetime.fromtimestamp(times[-1][1], UTC)


def _new_times(
    reservation: Reservation, new: Change, zone: tzinfo, now: int
) -> list[tuple[int, int]]:
    """Set the start and the duration, and return the occurrences. Past ones stay as they were."""
    old_seconds = reservation.duration_seconds
    if new.duration_seconds is not None:
        reservation.duration_seconds = new.duration_seconds
    if new.starts_at and new.starts_at != reservation.starts_at:
        if reservation.times[0][0] <= now:
            raise RequestError(ErrorCode.TIME, f"{reservation} has begun, so its start is fixed")
        reservation.starts_at = new.starts_at
        return occurrences(reservation, zone)
    more = reservation.duration_seconds - old_seconds
    times = [(start, end + more if end > now else end) for start, end in reservation.times]
    ends = (end for (_, end), (_, old) in zip(times, reservation.times, strict=True) if old > now)
    if any(end <= now for end in ends) or any(end <= start for start, end in times):
        problem = "it must end after now, and after it starts; to end it at once, delete it"
    elif times[-1][1] > now + units.MAX_SECONDS:
        problem = "it must end within 100 years"
    elif any(end > next_start for (_, end), (next_start, _) in pairwise(times)):
        problem = "its occurrences overlap"
    else:
        return times
    raise RequestError(ErrorCode.TIME, f"the reservation's times are wrong: {problem}")


def _take_off_map(reservation: Reservation, occupied: Occupied) -> list[RunningJob]:
    """Keep a reservation from being in its own way, and return the jobs that run in it."""
    resource_map, number = occupied.resource_map, str(reservation.pk)
    inside = [run for run in resource_map.runs.values() if run.reservation == number]
    for run in inside:
        resource_map.remove(run.key)
    occupied.taken_off += inside
    others = {name: r for name, r in resource_map.cluster.reservations.items() if name != number}
    resource_map.set_cluster(resource_map.cluster.revised(reservations=others))
    return occupied.taken_off


def _check_running_jobs_keep_their_nodes(
    inside: list[RunningJob], old_placement: list[reservations.Part], reservation: Reservation
) -> None:
    held = {part["node"]: part["amounts"] for part in reservation.placement}
    for part in old_placement:
        amounts = held.get(part["node"], {})
        if any(amounts.get(name, 0) < amount for name, amount in part["amounts"].items()):
            for run in inside:
                if part["node"] in dict(run.parts):
                    message = f"job {run.job} runs in it on {part['name']}, which it must keep"
                    raise RequestError(ErrorCode.CONFLICT, message)
