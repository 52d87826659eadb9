"""pbs_rsub, pbs_rstat and pbs_rdel, which create, list and delete advance reservations."""

from datetime import datetime

from portal.commands.common import reservation_commands, time_zones
from portal.commands.common.call import Call
from portal.commands.pbs import errors, long_format
from scheduling import reservations
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.dialects import PBS, values
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.models import Reservation

_COMMON = (
    Option("--version", help="Print the version."),
    Option("--help", help="Print this text."),
)
RSUB = OptionTable(
    "pbs_rsub -R start (-E end | -D duration) [options] [--hosts node ...]",
    Option("-R", "TIME", "The start: [[[[CC]YY]MM]DD]hhmm[.SS].", values.touch_time),
    Option("-E", "TIME", "The end.", values.touch_time),
    Option("-D", "DURATION", "The length: [[H:]M:]S.", units.parse_duration),
    Option("-l", "RESOURCE=VALUE,...", "What to reserve, as for a job; walltime is the length."),
    Option("-N", "NAME", "A name, which jobs may use in place of its id."),
    Option("-U", "USER,...", "Who else may use it.", values.words),
    Option("-G", "PROJECT,...", "Projects whose jobs may use it.", values.words),
    Option("-r", "RULE", "Repeat it, as in FREQ=WEEKLY;COUNT=10. PBS_TZID names the time zone."),
    Option("--hosts", help="A maintenance window on the whole of the nodes that follow."),
    Option("-I", "SECONDS", "Accepted; the answer always comes at once."),
    Option("-m", "EVENTS", ignored="reservations send no mail"),
    Option("-M", "ADDRESS,...", ignored="reservations send no mail"),
    *_COMMON,
)
RSTAT = OptionTable(
    "pbs_rstat [-B | -f | -S] [reservation ...]",
    Option("-B", help="Only the ids."),
    Option("-F -f", help="Every attribute."),
    Option("-S", help="A table (the default)."),
    *_COMMON,
)
RDEL = OptionTable("pbs_rdel reservation ...", *_COMMON)


def rsub(call: Call) -> int:
    options = call.parse_options(RSUB)
    if name := call.environment.get("PBS_TZID"):
        if not (zone := time_zones.parse(name)):
            raise RequestError(ErrorCode.VALUE, f"PBS_TZID={excerpt(name)} is no known time zone")
        call.zone = zone
    request = PBS.new_submission(call.origin)
    PBS.apply(ParsedOptions(options.occurrences("l")), request, call.config.aliases)
    if bool(options.operands) != ("hosts" in options):
        raise RequestError(
            ErrorCode.OPTION, "name nodes after --hosts, and nothing else without an option"
        )
    start, seconds = reservation_commands.period_from_options(
        call, options, "R", "E", options.get("D", request.spec.walltime_seconds)
    )
    reservation = Reservation(
        name=options.get("N", ""),
        owner=call.user,
        maintenance="hosts" in options,
        starts_at=start,
        duration_seconds=seconds,
        recurrence=printable(options.get("r", "")).strip("'\"")[:200],
    )
    resources = reservations.whole_nodes(options.operands) if options.operands else request.spec
    users = _acl_names(options.get("U", []))
    projects = _acl_names(options.get("G", []))
    reservation_commands.create(call, reservation, resources, users, projects)
    call.print(f"{reservation}.{call.config.site.name} {_state(reservation, is_active=False)}")
    return 0


def _acl_names(entries: list[str]) -> list[str]:
    """Return the names in a PBS access list, whose entries have the form `[+]name[@host]`."""
    return [entry.lstrip("+").partition("@")[0] for entry in entries]


def _state(reservation: Reservation, is_active: bool) -> str:
    if is_active:
        return "RUNNING"
    return "CONFIRMED" if reservation.approved else "UNCONFIRMED"


def _attributes(reservation: Reservation, call: Call) -> dict[str, object]:
    start, end, active = reservation_commands.next_occurrence(reservation, call)
    parts = reservation.placement
    attributes = {
        "Reserve_Name": reservation.name or "NULL",
        "Reserve_Owner": reservation.owner.username,
        "reserve_state": f"RESV_{_state(reservation, active)}",
        "reserve_start": start.ctime(),
        "reserve_end": end.ctime(),
        "reserve_duration": reservation.duration_seconds,
        "queue": str(reservation),
        "Resource_List": {"ncpus": reservation.cores, "nodect": len(parts)},
        "resv_nodes": "+".join(f"({p['name']}:ncpus={p['amounts']['cpus']})" for p in parts),
        "Authorized_Users": ",".join(reservation_commands.user_names(reservation)),
        "reserve_rrule": reservation.recurrence,
        "reserve_count": len(reservation.times),
    }
    return {name: value for name, value in attributes.items() if value != ""}


def rstat(call: Call) -> int:
    options = call.parse_options(RSTAT)
    server = call.config.site.name
    shown = [reservation_commands.find(call, word) for word in options.operands]
    shown = shown or list(reservations.unexpired())
    if "f" in options:
        described = {
            f"{reservation}.{server}": _attributes(reservation, call) for reservation in shown
        }
        long_format.print_text(call, "Resv ID", described.items(), wrap=False)
    elif "B" in options:
        call.print(*(f"Name: {reservation}.{server}" for reservation in shown))
    elif shown:
        call.print(
            "Resv ID         Queue         User     State             Start / Duration / End",
            "-" * 79,
        )
        for reservation in shown:
            start, end, active = reservation_commands.next_occurrence(reservation, call)
            full_id = f"{reservation}.{server}"
            state = "RN" if active else _state(reservation, active)[:2]
            call.print(
                f"{full_id:<15} {reservation!s:<13} {reservation.owner.username:<8.8} {state:<5} "
                f"{_short_time(start):>16} / {reservation.duration_seconds} / {_short_time(end)}"
            )
    return 0


def _short_time(moment: datetime) -> str:
    return f"{moment:%a %b %d %H:%M}"


def rdel(call: Call) -> int:
    options = call.parse_options(RDEL)
    status = 0
    if not options.operands:
        raise RequestError(ErrorCode.OPTION, "name a reservation, such as R12")
    for word in options.operands:
        try:
            reservation_commands.delete(call, word)
        except RequestError as error:
            status = errors.report(call, error)
    return status
