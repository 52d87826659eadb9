"""What the reservation commands of the three systems share."""

from datetime import datetime, timedelta
from typing import NamedTuple

from portal.commands.common.call import Call
from scheduling import reservations
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.dialects import values
from scheduling.dialects.options import ParsedOptions
from scheduling.models import Reservation


class Occurrence(NamedTuple):
    """One period of a reservation, in the caller's time zone."""

    start: datetime
    end: datetime
    is_active: bool


def period_from_options(
    call: Call, options: ParsedOptions, start_key: str, end_key: str, seconds: int | None
) -> tuple[datetime, int]:
    """As `resolve_period`, with the start and the end taken from the options with these keys."""

    def time_of(key: str, after: datetime) -> datetime | None:
        if key not in options:
            return None
        with options.last(key).quoted_in_errors(ErrorCode.TIME):
            return values.resolve_touch_time(options[key], after)

    now = call.origin.now.astimezone(call.zone)
    start = time_of(start_key, now)
    return resolve_period(now, start, time_of(end_key, start or now), seconds)


def resolve_period(
    now: datetime, start: datetime | None, end: datetime | None, seconds: int | None
) -> tuple[datetime, int]:
    """Return the start and the length, from any two of start, end and length.

    If only the end or the length is given, the start is now.
    """
    if not start:
        start = end - timedelta(seconds=seconds) if end and seconds else now.replace(microsecond=0)
    length = int(end.timestamp() - start.timestamp()) if end else seconds
    if length is None or seconds not in (None, length):
        raise RequestError(
            ErrorCode.TIME, "give an end or a duration, and if both, ones that agree"
        )
    return start, length


def next_occurrence(reservation: Reservation, call: Call) -> Occurrence:
    """Return the current or next occurrence, or the last if all are over."""
    now = call.origin.now.timestamp()
    remaining = ((start, end) for start, end in reservation.times if end > now)
    start, end = next(remaining, reservation.times[-1])
    return Occurrence(
        datetime.fromtimestamp(start, call.zone),
        datetime.fromtimestamp(end, call.zone),
        is_active=start <= now and reservation.approved,
    )


def user_names(reservation: Reservation) -> list[str]:
    """Return the names of the users who may use the reservation, with its owner first."""
    users = (reservation.owner, *reservation.users.all())
    return list(dict.fromkeys(user.username for user in users))


def find(call: Call, text: str) -> Reservation:
    """Return the reservation with this id or name, even if it still waits for approval."""
    return call.config.reservation(text, approved_or_not=True)


def create(
    call: Call, reservation: Reservation, resources: JobSpec, users: list[str], projects: list[str]
) -> None:
    """Create the reservation, and show its terms as warnings."""
    reservations.create(reservation, resources, call.zone, users, projects)
    call.warn(*reservations.notices_for_owner(reservation, call.config))


def delete(call: Call, text: str) -> int:
    """Delete the reservation with this id or name, and return its number."""
    number = find(call, text).id
    for reservation in Reservation.objects.filter(id=number):
        reservations.delete(reservation, call.user)
    return number
