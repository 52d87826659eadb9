"""scontrol's `create`, `show` and `delete` of reservations."""

from collections.abc import Iterator

from portal.commands.common import reservation_commands
from portal.commands.common.call import Call
from portal.commands.slurm.formatting import duration, timestamp
from scheduling import reservations
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, printable, suggestion
from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.dialects import hostlist
from scheduling.dialects.slurm import forms
from scheduling.models import Reservation

_KEYS = (
    *("ReservationName", "StartTime", "EndTime", "Duration"),
    *("Nodes", "NodeCnt", "CoreCnt", "Users", "Accounts", "Flags"),
)
_REPEATS = {"daily": "FREQ=DAILY;COUNT=366", "weekly": "FREQ=WEEKLY;COUNT=53"}


def create(call: Call, pairs: dict[str, str]) -> int:
    known = {key.lower(): key for key in _KEYS} | {"user": "Users", "account": "Accounts"}
    given = {known.get(key, key): printable(value) for key, value in pairs.items()}
    flags, now = set(filter(None, given.get("Flags", "").lower().split(","))), call.origin.now
    try:
        for word in [*(given.keys() - set(_KEYS)), *(flags - {"maint", *_REPEATS})]:
            raise ValueError(f"{word} is not supported{suggestion(word, _KEYS)}")
        start, end = (
            forms.moment(given[k], now) if k in given else None for k in ("StartTime", "EndTime")
        )
        seconds = (
            forms.time_limit(given["Duration"]) or 365 * 86400 if "Duration" in given else None
        )
        wanted = _size(call, given)
    except ValueError as error:
        raise RequestError(ErrorCode.VALUE, f"Error creating the reservation: {error}") from None
    start, seconds = reservation_commands.resolve_period(now, start, end, seconds)
    made = Reservation(
        name=given.get("ReservationName", ""), owner=call.user, maintenance="maint" in flags
    )
    made.starts_at, made.duration_seconds = start, seconds
    made.recurrence = next((rule for flag, rule in _REPEATS.items() if flag in flags), "")
    users, projects = (
        [*filter(None, given.get(key, "").split(","))] for key in ("Users", "Accounts")
    )
    reservation_commands.create(call, made, wanted, users, projects)
    call.print(f"Reservation {'created' if made.approved else 'requested'}: {made.name or made}")
    return 0


def _size(call: Call, given: dict[str, str]) -> JobSpec:
    text = given.get("Nodes", "")
    everything = [host.name for host in call.config.cluster.hosts]
    names = everything if text.upper() == "ALL" else hostlist.expand(text) if text else []
    reservations.check_nodes(names)
    if "CoreCnt" in given:
        return JobSpec("slurm", chunks=[Chunk(units.parse_count(given["CoreCnt"]), 1)], hosts=names)
    if "NodeCnt" in given:
        chunks = [Chunk(units.parse_count(given["NodeCnt"]), 1)]
        return JobSpec("slurm", chunks=chunks, hosts=names, place="scatter", exclusive=True)
    if not names:
        raise ValueError("give Nodes, NodeCnt or CoreCnt")
    return reservations.whole_nodes(names)


def show(call: Call, name: str) -> Iterator[list[str]]:
    for one in [reservation_commands.find(call, name)] if name else reservations.current():
        start, end, active = reservation_commands.next_occurrence(one, call)
        projects = ",".join(project.name for project in one.projects.all()) or "(null)"
        yield [
            f"ReservationName={one.name or one} StartTime={timestamp(call, start)} "
            f"EndTime={timestamp(call, end)} Duration={duration(one.duration_seconds, full=True)}",
            f"Nodes={hostlist.fold(one.node_names)} NodeCnt={len(one.placement)} "
            f"CoreCnt={one.cores} Flags={'MAINT' * one.maintenance}",
            f"Users={','.join(reservation_commands.user_names(one))} Accounts={projects} "
            f"State={'ACTIVE' if active else 'INACTIVE' if one.approved else 'PENDING'}",
        ]
