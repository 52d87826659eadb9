"""Making and deleting reservations. One that cannot be honoured is refused, with the conflict."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import islice, pairwise

from dateutil.rrule import rrulestr
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.utils import timezone

from nodes.models import plain_name
from scheduling import picture, site_view, units
from scheduling.dialects.spec import Chunk, JobSpec
from scheduling.lifecycle import admission, never
from scheduling.lifecycle.turn import take_turn
from scheduling.models import Project, Reservation, Turn
from scheduling.planner import reserving
from scheduling.planner.board import Board
from scheduling.planner.cluster import FOR_EVER
from scheduling.planner.demand import demand_of
from scheduling.planner.matching import Need, need_of
from scheduling.planner.placement import when_idle
from scheduling.refusals import Fault, Refusal, excerpt

MAX_OCCURRENCES = 500
_DAYS = "(MO|TU|WE|TH|FR|SA|SU)"
_RULE_PARTS = {
    "FREQ": "HOURLY|DAILY|WEEKLY|MONTHLY",
    "COUNT": "[1-9][0-9]{0,8}",
    "UNTIL": "[0-9]{8}(T[0-9]{6}Z?)?",
    "INTERVAL": "[1-9][0-9]{0,2}",
    "BYDAY": f"{_DAYS}(,{_DAYS})*",
    "BYHOUR": "(1?[0-9]|2[0-3])(,(1?[0-9]|2[0-3]))*",
}


def current() -> QuerySet[Reservation]:
    return Reservation.objects.filter(ends_at__gt=timezone.now()).select_related("owner")


def whole_nodes(names: Sequence[str]) -> JobSpec:
    hosts = list(dict.fromkeys(names))
    chunks = [Chunk(len(hosts), ncpus=1)]
    return JobSpec("pbs", chunks=chunks, required_hosts=hosts, place="scatter", exclusive=True)


def check_nodes(names: Sequence[str]) -> None:
    """A request may choose among nodes that do not all exist, so `settle` lets a slip pass."""
    admission.check_names(whole_nodes(names), [], site_view.current())


def cores_or_nodes(cores: int | None, names: Sequence[str]) -> JobSpec:
    """So many cores, among these nodes if any are named; or else the whole of them."""
    if not cores:
        return whole_nodes(names)
    check_nodes(names)
    return JobSpec("pbs", chunks=[Chunk(cores, 1)], hosts=list(names))


def _starts(reservation: Reservation, zone: tzinfo) -> list[datetime]:
    first, text = reservation.starts_at.astimezone(zone), reservation.recurrence.upper()
    if not text:
        return [first]
    parts = dict(
        part.partition("=")[::2] for part in text.removeprefix("RRULE:").strip(";").split(";")
    )
    for key, value in parts.items():
        if not re.fullmatch(_RULE_PARTS.get(key, "(?!)"), value):
            known = ", ".join(_RULE_PARTS)
            raise ValueError(f"cannot read {excerpt(key)}={excerpt(value)}; a rule takes {known}")
    if "FREQ" not in parts or ("COUNT" in parts) == ("UNTIL" in parts):
        raise ValueError("a rule needs FREQ, and either COUNT or UNTIL")
    if {"INTERVAL", "BYDAY"} <= parts.keys() and parts["FREQ"] != "WEEKLY":
        raise ValueError("INTERVAL and BYDAY go together only with FREQ=WEEKLY")
    if "UNTIL" in parts and "T" not in parts["UNTIL"]:
        parts["UNTIL"] += "T235959"
    # By the clock on the wall, so that it keeps its hour when summer time begins.
    written = ";".join(f"{key}={value}" for key, value in parts.items())
    rule = rrulestr(written, dtstart=first.replace(tzinfo=None), ignoretz=True)
    starts = [moment.replace(tzinfo=zone) for moment in islice(rule, MAX_OCCURRENCES + 1)]
    if not 0 < len(starts) <= MAX_OCCURRENCES:
        raise ValueError(f"a rule must give 1 to {MAX_OCCURRENCES} occurrences")
    return starts


def _times(reservation: Reservation, zone: tzinfo) -> list[tuple[int, int]]:
    now, seconds = timezone.now(), reservation.duration_seconds
    try:
        if reservation.starts_at < now - timedelta(minutes=1):
            raise ValueError("its start has passed")
        if not 0 < seconds <= units.MAX_SECONDS:
            raise ValueError("it must end after it starts")
        stamps = [int(start.timestamp()) for start in _starts(reservation, zone)]
        times = [(max(stamp, int(now.timestamp())), stamp + seconds) for stamp in stamps]
        if times[0][1] <= times[0][0] or times[-1][1] > now.timestamp() + units.MAX_SECONDS:
            raise ValueError("it must end after now, and within 100 years")
        if any(a[1] > b[0] for a, b in pairwise(times)):
            raise ValueError("its occurrences overlap")
    except (ValueError, OverflowError) as error:
        raise Refusal(Fault.TIME, f"the reservation's times are wrong: {error}") from None
    return times


def settle(reservation: Reservation, wanted: JobSpec, zone: tzinfo) -> None:
    """Fill in its times and its nodes. Call with the turn, and save it before giving that up."""
    view, owner = site_view.current(), reservation.owner
    is_lead = owner.memberships.filter(lead=True).exists() and not reservation.maintenance
    if not (owner.is_superuser or is_lead):
        raise Refusal(
            Fault.PERMISSION, "admins and project leads make reservations; ask one of them"
        )
    if name := reservation.name:
        try:
            plain_name(name)
        except ValidationError as error:
            raise Refusal(Fault.VALUE, f"{excerpt(name)}: {error.messages[0]}", "-N") from None
        if (
            len(name) > 64
            or re.fullmatch(r"[RSM]?\d+", name)
            or current().filter(name=name).exists()
        ):
            raise Refusal(
                Fault.VALUE, f"the name {excerpt(name)} is taken, too long, or like an id", "-N"
            )
    times, cluster = _times(reservation, zone), view.cluster
    admission.check_names(wanted, [], view)
    named = admission.named_queues(wanted, view) if wanted.queues else []
    wanted.queues = [q for name, _ in named for q in view.destinations(name)] or [*cluster.queues]
    admission.fill_defaults(wanted, list(cluster.hosts), view, for_many_jobs=True)
    need = need_of(cluster, demand_of(wanted, cluster.resources))
    if not when_idle(cluster, need):
        raise never.why(wanted, need, view)
    board = picture.board_of(picture.open_attempts(), view, timezone.now())
    if not (grants := reserving.find_room(board, need, times)):
        raise Refusal(Fault.CONFLICT, _conflict(board, need, times, zone))
    for node in (view.nodes[grant.host.id] for grant in grants):
        if not (node.total_cpus and node.total_mem_bytes):
            raise Refusal(Fault.HOST, f"the size of {node} is not known until it has been reached")
    reservation.times, reservation.ends_at = times, datetime.fromtimestamp(times[-1][1], UTC)
    reservation.placement = [
        {"node": g.host.id, "name": g.host.name, "amounts": cluster.amounts(g.amounts)}
        for g in grants
    ]


def _conflict(board: Board, need: Need, times: reserving.Times, zone: tzinfo) -> str:
    jobs, windows = reserving.conflicts(board, need, times)
    parts = [f"the reservation {name}" for name in windows]
    for job, end in jobs:
        is_open_ended = end > times[0][0] + FOR_EVER // 2
        until = (
            "has no walltime"
            if is_open_ended
            else f"may run until {datetime.fromtimestamp(end, zone):%F %T}"
        )
        parts.append(f"job {job}, which {until}")
    more = f"; and {len(parts) - 5} more" * (len(parts) > 5)
    return f"it conflicts with {'; '.join(parts[:5]) or 'other use of a shared resource'}{more}"


def number(reservation: Reservation) -> None:
    """Give it the next job number. Call with the turn."""
    reservation.id = Turn.objects.get().next_number
    Turn.objects.update(next_number=reservation.id + 1)


def create(
    reservation: Reservation,
    wanted: JobSpec,
    zone: tzinfo,
    users: Sequence[str] = (),
    projects: Sequence[str] = (),
    users_by: str = "profile__account",
) -> None:
    with take_turn():
        people = User.objects.filter(**{f"{users_by}__in": users})
        groups = list(Project.objects.filter(name__in=projects))
        known = set(people.values_list(users_by, flat=True)), {group.name for group in groups}
        for name in [*(set(users) - known[0]), *(set(projects) - known[1])]:
            raise Refusal(Fault.PROJECT, f"there is no user or project {excerpt(name)}")
        settle(reservation, wanted, zone)
        number(reservation)
        reservation.save()
        reservation.users.set(people)
        reservation.projects.set(groups)


def delete(reservation: Reservation, user: User) -> None:
    """The loop then cancels its jobs."""
    if not (user.is_superuser or user == reservation.owner):
        raise Refusal(Fault.PERMISSION, f"{reservation} belongs to {reservation.owner}")
    with take_turn():
        reservation.delete()
