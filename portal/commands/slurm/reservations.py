"""Reservations in scontrol: `create reservation` and `show reservation`."""

from collections.abc import Iterator

from portal.commands.common import reservation_commands
from portal.commands.common.call import Call
from portal.commands.slurm.formatting import duration, timestamp
from scheduling import reservations
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, printable
from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.dialects import hostlist
from scheduling.dialects.slurm import parsers
from scheduling.models import Reservation

_KEYS = (
    *("ReservationName", "StartTime", "EndTime", "Duration"),
    *("Nodes", "NodeCnt", "CoreCnt", "Users", "Accounts", "Flags"),
)
_REPEATS = {"daily": "FREQ=DAILY;COUNT=366", "weekly": "FREQ=WEEKLY;COUNT=53"}
_UNLIMITED_SECONDS = 365 * 86400  # The length of a reservation with Duration=UNLIMITED.


def create(call: Call, pairs: dict[str, str]) -> int:
    """Create a reservation from scontrol's KEY=VALUE pairs, whose keys are in lower case."""
    known = {key.lower(): key for key in _KEYS} | {"user": "Users", "account": "Accounts"}
    given = {known.get(key, key): printable(value) for key, value in pairs.items()}
    flags = set(_split(given.get("Flags", "").lower()))
    now = call.origin.now
    try:
        if unknown := [*(given.keys() - set(_KEYS)), *(flags - {"maint", *_REPEATS})]:
            raise ValueError(f"{unknown[0]} is not supported{did_you_mean(unknown[0], _KEYS)}")
        start = parsers.point_in_time(given["StartTime"], now) if "StartTime" in given else None
        end = parsers.point_in_time(given["EndTime"], now) if "EndTime" in given else None
        seconds = None
        if "Duration" in given:
            seconds = parsers.time_limit(given["Duration"]) or _UNLIMITED_SECONDS
        resources = _resources(call, given)
    except ValueError as error:
        raise RequestError(ErrorCode.VALUE, f"Error creating the reservation: {error}") from None
    start, seconds = reservation_commands.resolve_period(now, start, end, seconds)
    reservation = Reservation(
        name=given.get("ReservationName", ""),
        owner=call.user,
        maintenance="maint" in flags,
        starts_at=start,
        duration_seconds=seconds,
        recurrence=next((rule for flag, rule in _REPEATS.items() if flag in flags), ""),
    )
    users = _split(given.get("Users", ""))
    projects = _split(given.get("Accounts", ""))
    reservation_commands.create(call, reservation, resources, users, projects)
    outcome = "created" if reservation.approved else "requested"
    call.print(f"Reservation {outcome}: {reservation.name or reservation}")
    return 0


def _split(text: str) -> list[str]:
    return [word for word in text.split(",") if word]


def _resources(call: Call, given: dict[str, str]) -> JobSpec:
    """Return what to reserve, in the form of a job's request."""
    text = given.get("Nodes", "")
    if text.upper() == "ALL":
        names = [host.name for host in call.config.cluster.hosts]
    else:
        names = hostlist.expand(text) if text else []
    reservations.check_node_names(names)
    if "CoreCnt" in given:
        return JobSpec("slurm", chunks=[Chunk(units.parse_count(given["CoreCnt"]), 1)], hosts=names)
    if "NodeCnt" in given:
        chunks = [Chunk(units.parse_count(given["NodeCnt"]), 1)]
        return JobSpec("slurm", chunks=chunks, hosts=names, place="scatter", exclusive=True)
    if not names:
        raise ValueError("give Nodes, NodeCnt or CoreCnt")
    return reservations.whole_nodes(names)


def show(call: Call, name: str) -> Iterator[list[str]]:
    """Yield the lines of the named reservation, or of each that is not over."""
    shown = [reservation_commands.find(call, name)] if name else reservations.unexpired()
    for reservation in shown:
        start, end, is_active = reservation_commands.next_occurrence(reservation, call)
        users = ",".join(reservation_commands.user_names(reservation))
        projects = ",".join(project.name for project in reservation.projects.all()) or "(null)"
        length = duration(reservation.duration_seconds, full=True)
        state = "ACTIVE" if is_active else "INACTIVE"
        yield [
            f"ReservationName={reservation.name or reservation} StartTime={timestamp(call, start)} "
            f"EndTime={timestamp(call, end)} Duration={length}",
            f"Nodes={hostlist.fold(reservation.node_names)} NodeCnt={len(reservation.placement)} "
            f"CoreCnt={reservation.cores} Flags={'MAINT' if reservation.maintenance else ''}",
            f"Users={users} Accounts={projects} "
            f"State={state if reservation.approved else 'PENDING'}",
        ]
