"""qrsub, qrstat and qrdel."""

from portal.commands.common import reservation_commands
from portal.commands.common.call import Call
from scheduling import reservations
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import SGE, values
from scheduling.dialects.options import Option, ParsedOptions, Table
from scheduling.dialects.sge.resources import duration
from scheduling.models import Reservation

_HELP = Option("--help -help", help="Print this text.")
_AS_FOR_JOBS = ("l", "pe", "q")
QRSUB = Table(
    "qrsub [-a start] (-e end | -d duration) [options]",
    Option("-a", "TIME", "The start, by default now: [[CC]YY]MMDDhhmm[.SS].", values.touch_time),
    Option("-e", "TIME", "The end.", values.touch_time),
    Option("-d", "DURATION", "The length: seconds, or H:M:S.", duration),
    *(option for option in SGE.options.options if option.key in _AS_FOR_JOBS),
    Option("-N", "NAME", "A name, which jobs may use in place of its id."),
    Option("-u", "USER,...", "Who else may use it.", values.words),
    Option("-P", "PROJECT,...", "Projects whose jobs may use it.", values.words),
    _HELP,
    whole_words=True,
)
QRSTAT = Table(
    "qrstat [-ar id,...]", Option("-ar", "ID,...", "All about these."), _HELP, whole_words=True
)
QRDEL = Table("qrdel id ...", _HELP, whole_words=True)


def qrsub(call: Call) -> int:
    options, request = call.parse_options(QRSUB), SGE.begin(call.origin)
    SGE.apply(ParsedOptions(options.occurrences(*_AS_FOR_JOBS)), request, call.config.aliases)
    start, seconds = reservation_commands.period_from_options(
        call, options, "a", "e", options.get("d")
    )
    made = Reservation(
        name=options.get("N", ""), owner=call.user, starts_at=start, duration_seconds=seconds
    )
    reservation_commands.create(
        call, made, request.spec, options.get("u", []), options.get("P", [])
    )
    outcome = "has been granted" if made.approved else "waits for an admin's approval"
    call.print(f"Your advance reservation {made.id} {outcome}")
    return 0


def qrstat(call: Call) -> int:
    named = [
        reservation_commands.find(call, word) for word in call.parse_options(QRSTAT).get_list("ar")
    ]
    rows = []
    for one in named or reservations.current():
        start, end, active = reservation_commands.next_occurrence(one, call)
        facts = {
            "id": str(one.id),
            "name": one.name,
            "owner": one.owner.username,
            "state": "wr"[active] if one.approved else "hw",
        }
        facts |= {"start_time": f"{start:%m/%d/%Y %T}", "end_time": f"{end:%m/%d/%Y %T}"}
        facts["duration"] = units.clock(one.duration_seconds)
        if named:
            facts["granted_slots_list"] = ",".join(
                f"{p['name']}={p['amounts']['cpus']}" for p in one.placement
            )
            call.print("-" * 80, *(f"{name:<30} {value}" for name, value in facts.items()))
        else:
            rows.append("{:>7} {:<10.10} {:<12.12} {:<5} {:<20} {:<20} {}".format(*facts.values()))
    if rows:
        heading = f"{'ar-id':<8}{'name':<11}{'owner':<13}state {'start at':<21}{'end at':<21}"
        call.print(heading + "duration", "-" * 90, *rows)
    return 0


def qrdel(call: Call) -> int:
    if not (
        words := [w for operand in call.parse_options(QRDEL).operands for w in operand.split(",")]
    ):
        raise RequestError(ErrorCode.OPTION, "name a reservation")
    for word in words:
        call.print(
            f"{call.account} has deleted advance_reservation "
            f"{reservation_commands.delete(call, word)}"
        )
    return 0
