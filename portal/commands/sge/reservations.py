"""qrsub, qrstat and qrdel, which create, list and delete Grid Engine's advance reservations."""

from portal.commands.common import reservation_commands
from portal.commands.common.call import Call
from scheduling import reservations
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import SGE, values
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.dialects.sge.resources import duration
from scheduling.models import Reservation

_HELP = Option("--help -help", help="Print this text.")
_RESOURCE_OPTIONS = ("l", "pe", "q")
QRSUB = OptionTable(
    "qrsub [-a start] (-e end | -d duration) [options]",
    Option("-a", "TIME", "The start, by default now: [[CC]YY]MMDDhhmm[.SS].", values.touch_time),
    Option("-e", "TIME", "The end.", values.touch_time),
    Option("-d", "DURATION", "The length: seconds, or H:M:S.", duration),
    *(option for option in SGE.options.options if option.key in _RESOURCE_OPTIONS),
    Option("-N", "NAME", "A name, which jobs may use in place of its id."),
    Option("-u", "USER,...", "Who else may use it.", values.words),
    Option("-P", "PROJECT,...", "Projects whose jobs may use it.", values.words),
    _HELP,
    whole_words=True,
)
QRSTAT = OptionTable(
    "qrstat [-ar id,...]", Option("-ar", "ID,...", "All about these."), _HELP, whole_words=True
)
QRDEL = OptionTable("qrdel id ...", _HELP, whole_words=True)
_ROW = "{id:>7} {name:<10.10} {owner:<12.12} {state:<5} {start_time:<20} {end_time:<20} {duration}"


def qrsub(call: Call) -> int:
    options = call.parse_options(QRSUB)
    request = SGE.new_submission(call.origin)
    SGE.apply(ParsedOptions(options.occurrences(*_RESOURCE_OPTIONS)), request, call.config.aliases)
    start, seconds = reservation_commands.period_from_options(
        call, options, "a", "e", options.get("d")
    )
    reservation = Reservation(
        name=options.get("N", ""), owner=call.user, starts_at=start, duration_seconds=seconds
    )
    reservation_commands.create(
        call, reservation, request.spec, options.get("u", []), options.get("P", [])
    )
    outcome = "has been granted" if reservation.approved else "waits for an admin's approval"
    call.print(f"Your advance reservation {reservation.id} {outcome}")
    return 0


def qrstat(call: Call) -> int:
    options = call.parse_options(QRSTAT)
    if named := [reservation_commands.find(call, word) for word in options.get_list("ar")]:
        for reservation in named:
            facts = _facts(reservation, call)
            call.print("-" * 80, *(f"{name:<30} {value}" for name, value in facts.items()))
    elif current := list(reservations.unexpired()):
        heading = f"{'ar-id':<8}{'name':<11}{'owner':<13}state {'start at':<21}{'end at':<21}"
        call.print(heading + "duration", "-" * 90)
        call.print(*(_ROW.format_map(_facts(reservation, call)) for reservation in current))
    return 0


def _facts(reservation: Reservation, call: Call) -> dict[str, str]:
    start, end, is_active = reservation_commands.next_occurrence(reservation, call)
    state = "r" if is_active else "w"
    slots = [f"{part['name']}={part['amounts']['cpus']}" for part in reservation.placement]
    return {
        "id": str(reservation.id),
        "name": reservation.name,
        "owner": reservation.owner.username,
        "state": state if reservation.approved else "hw",
        "start_time": f"{start:%m/%d/%Y %T}",
        "end_time": f"{end:%m/%d/%Y %T}",
        "duration": units.format_duration(reservation.duration_seconds),
        "granted_slots_list": ",".join(slots),
    }


def qrdel(call: Call) -> int:
    options = call.parse_options(QRDEL)
    words = [word for operand in options.operands for word in operand.split(",")]
    if not words:
        raise RequestError(ErrorCode.OPTION, "name a reservation")
    for word in words:
        number = reservation_commands.delete(call, word)
        call.print(f"{call.account} has deleted advance_reservation {number}")
    return 0
