"""What the three systems' commands for reservations share."""

from datetime import datetime, timedelta

from portal.commands.common.call import Call
from scheduling import reservations
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.dialects import values
from scheduling.dialects.options import ParsedOptions
from scheduling.models import Reservation


def period_from_options(
    call: Call, options: ParsedOptions, start_key: str, end_key: str, seconds: int | None
) -> tuple[datetime, int]:
    """The start and the length, from any two of start, end and length. The start may be now."""

    def moment(key: str, after: datetime) -> datetime | None:
        if key not in options:
            return None
        with options.last(key).quoted_in_errors(ErrorCode.TIME):
            return values.next_moment(options[key], after)

    now = call.origin.now.astimezone(call.zone)
    start = moment(start_key, now)
    return resolve_period(now, start, moment(end_key, start or now), seconds)


def resolve_period(
    now: datetime, start: datetime | None, end: datetime | None, seconds: int | None
) -> tuple[datetime, int]:
    if not start:
        start = end - timedelta(seconds=seconds) if end and seconds else now.replace(microsecond=0)
    length = int(end.timestamp() - start.timestamp()) if end else seconds
    if length is None or seconds not in (None, length):
        raise RequestError(
            ErrorCode.TIME, "give an end or a duration, and if both, ones that agree"
        )
    return start, length


def next_occurrence(reservation: Reservation, call: Call) -> tuple[datetime, datetime, bool]:
    """The start and end of the occurrence that is on or next, and whether it is on."""
    now = call.origin.now.timestamp()
    start, end = next((time for time in reservation.times if time[1] > now), reservation.times[-1])
    return (
        datetime.fromtimestamp(start, call.zone),
        datetime.fromtimestamp(end, call.zone),
        start <= now and reservation.approved,
    )


def user_names(reservation: Reservation) -> list[str]:
    return list(
        dict.fromkeys(user.username for user in (reservation.owner, *reservation.users.all()))
    )


def find(call: Call, text: str) -> Reservation:
    return call.config.reservation(text, approved_or_not=True)


def create(
    call: Call, made: Reservation, wanted: JobSpec, users: list[str], projects: list[str]
) -> None:
    reservations.create(made, wanted, call.zone, users, projects)
    call.warn(*reservations.terms(made, call.config))


def delete(call: Call, text: str) -> int:
    """Returns its number."""
    number = find(call, text).id
    for reservation in Reservation.objects.filter(id=number):
        reservations.delete(reservation, call.user)
    return number
