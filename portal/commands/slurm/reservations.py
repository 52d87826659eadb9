"""Reservations in scontrol: `create reservation`, `update reservation` and `show reservation`."""

from collections.abc import Iterator
from datetime import timedelta
from typing import TypeVar

from portal.commands.common import reservation_commands
from portal.commands.common.call import Call
from portal.commands.slurm.formatting import duration, timestamp
from scheduling import reservations
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, printable
from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.dialects import hostlist
from scheduling.dialects.slurm import parsers
from scheduling.models import Profile, Reservation
from scheduling.reservations import changing

_KEYS = (
    *("ReservationName", "StartTime", "EndTime", "Duration"),
    *("Nodes", "NodeCnt", "CoreCnt", "Users", "Accounts", "Flags"),
)
_REPEATS = {"daily": "FREQ=DAILY;COUNT=366", "weekly": "FREQ=WEEKLY;COUNT=53"}
_Item = TypeVar("_Item")
_UNLIMITED_SECONDS = 365 * 86400  # The length of a reservation with Duration=UNLIMITED.


def create(call: Call, pairs: dict[str, str]) -> int:
    """Create a reservation from scontrol's KEY=VALUE pairs, whose keys are in lower case."""
    now = call.origin.now
    try:
        given = _known_keys(pairs)
        flags = _flags(given.get("Flags", ""), *_REPEATS)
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
        ignores_jobs="ignore_jobs" in flags,
        starts_at=start,
        duration_seconds=seconds,
        recurrence=next((rule for flag, rule in _REPEATS.items() if flag in flags), ""),
    )
    users = _without_root(_split(given.get("Users", "")))
    projects = _split(given.get("Accounts", ""))
    reservation_commands.create(call, reservation, resources, users, projects)
    outcome = "created" if reservation.approved else "requested"
    call.print(f"Reservation {outcome}: {reservation.name or reservation}")
    return 0


def update(call: Call, pairs: dict[str, str]) -> int:
    """Change a reservation. `+=` and `-=` add to and take from its duration and its lists."""
    try:
        given = _known_keys(pairs)
        if not given.get("ReservationName"):
            raise ValueError("give its ReservationName")
        number = reservation_commands.find(call, given.pop("ReservationName")).id
        reservation = Reservation.objects.filter(id=number).first()
        if not (reservation and given):
            raise ValueError("give what is to change")
        change = _read_change(call, reservation, given)
    except (ValueError, OverflowError) as error:
        raise RequestError(ErrorCode.VALUE, f"Error updating the reservation: {error}") from None
    changing.change(reservation, change, call.user, call.zone)
    call.print("Reservation updated.")
    return 0


def _read_change(call: Call, reservation: Reservation, given: dict[str, str]) -> changing.Change:
    change, now = changing.Change(), call.origin.now
    if "StartTime" in given:
        change.starts_at = parsers.point_in_time(given["StartTime"], now)
    if text := given.get("Duration"):
        if sign := {"+": 1, "-": -1}.get(text[0]):
            step = sign * parsers.time_limit(text[1:])
            change.duration_seconds = reservation.duration_seconds + step
        else:
            change.duration_seconds = parsers.time_limit(text) or _UNLIMITED_SECONDS
    if "EndTime" in given:
        _, old_end, _ = reservation_commands.next_occurrence(reservation, call)
        old_start = old_end - timedelta(seconds=reservation.duration_seconds)
        end = parsers.point_in_time(given["EndTime"], now)
        _, change.duration_seconds = reservation_commands.resolve_period(
            now, change.starts_at or old_start, end, change.duration_seconds
        )
    text = given.get("Flags", "")
    flags = dict.fromkeys(_flags(text.lstrip("+-")), not text.startswith("-"))
    change.maintenance, change.ignores_jobs = flags.get("maint"), flags.get("ignore_jobs")
    if (text := given.get("Nodes", "")).startswith(("+", "-")):
        named = hostlist.expand(text[1:])
        reservations.check_node_names(named)
        if not all(part.get("is_whole") for part in reservation.placement):
            raise ValueError("it was not made of whole nodes by name, so give all of its Nodes")
        given["Nodes"] = ",".join(_edited(reservation.node_names, text[0], named))
    if given.keys() & {"Nodes", "NodeCnt", "CoreCnt"}:
        change.resources = _resources(call, given)
    if (text := given.get("Users")) is not None:
        users, _ = reservations.find_invited(_without_root(_split(text.lstrip("+-"))), [])
        change.users = _edited(list(reservation.users.all()), text[:1], users)
    if (text := given.get("Accounts")) is not None:
        _, projects = reservations.find_invited([], _split(text.lstrip("+-")))
        change.projects = _edited(list(reservation.projects.all()), text[:1], projects)
    return change


def _edited(old: list[_Item], sign: str, named: list[_Item]) -> list[_Item]:
    """Add to a list or take from it or, if `sign` is no sign, replace it."""
    if sign == "-":
        removed = set(named)
        return [each for each in old if each not in removed]
    return [*old, *named] if sign == "+" else named


def _known_keys(pairs: dict[str, str]) -> dict[str, str]:
    """Spell the keys as Slurm does, or raise ValueError for one that is not supported."""
    known = {key.lower(): key for key in _KEYS} | {"user": "Users", "account": "Accounts"}
    known |= dict.fromkeys(("reservation", "res"), "ReservationName")
    given = {known.get(key, key): printable(value) for key, value in pairs.items()}
    if unknown := given.keys() - set(_KEYS):
        raise ValueError(f"{min(unknown)} is not supported{did_you_mean(min(unknown), _KEYS)}")
    return given


def _flags(text: str, *also_allowed: str) -> set[str]:
    flags = {"maint" if flag == "maintenance" else flag for flag in _split(text.lower())}
    allowed = ("maint", "ignore_jobs", *also_allowed)
    if unknown := flags.difference(allowed):
        raise ValueError(
            f"{min(unknown)} is not supported; Flags may be {', '.join(allowed).upper()}"
        )
    return flags


def _without_root(accounts: list[str]) -> list[str]:
    """Slurm's admins write `Users=root` to keep everyone out, and root is seldom a user here."""
    is_user = Profile.objects.filter(account="root").exists()
    return [account for account in accounts if is_user or account != "root"]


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
        flags = {"MAINT": reservation.maintenance, "IGNORE_JOBS": reservation.ignores_jobs}
        state = "ACTIVE" if is_active else "INACTIVE"
        yield [
            f"ReservationName={reservation.name or reservation} StartTime={timestamp(call, start)} "
            f"EndTime={timestamp(call, end)} Duration={length}",
            f"Nodes={hostlist.fold(reservation.node_names)} NodeCnt={len(reservation.placement)} "
            f"CoreCnt={reservation.cores} Flags={','.join(f for f in flags if flags[f])}",
            f"Users={users} Accounts={projects} "
            f"State={state if reservation.approved else 'PENDING'}",
        ]
