"""When a reservation is on: its occurrences, from its start, length and recurrence rule."""

import re
from datetime import datetime, timedelta, tzinfo
from itertools import islice, pairwise

from dateutil.rrule import rrulestr
from django.utils import timezone

from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.models import Reservation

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


def _start_times(reservation: Reservation, zone: tzinfo) -> list[datetime]:
    """Return the start of each occurrence, by a subset of iCalendar's recurrence rules."""
    first = reservation.starts_at.astimezone(zone)
    text = reservation.recurrence.upper()
    if not text:
        return [first]
    parts = {}
    for part in text.removeprefix("RRULE:").strip(";").split(";"):
        key, _, value = part.partition("=")
        parts[key] = value
    for key, value in parts.items():
        if key not in _RULE_PARTS or not re.fullmatch(_RULE_PARTS[key], value):
            known = ", ".join(_RULE_PARTS)
            raise ValueError(f"cannot read {excerpt(key)}={excerpt(value)}; a rule takes {known}")
    if "FREQ" not in parts or ("COUNT" in parts) == ("UNTIL" in parts):
        raise ValueError("a rule needs FREQ, and either COUNT or UNTIL")
    if {"INTERVAL", "BYDAY"} <= parts.keys() and parts["FREQ"] != "WEEKLY":
        raise ValueError("INTERVAL and BYDAY go together only with FREQ=WEEKLY")
    if "UNTIL" in parts and "T" not in parts["UNTIL"]:
        parts["UNTIL"] += "T235959"
    # The rule runs in local time, so that the hour stays the same when summer time begins.
    written = ";".join(f"{key}={value}" for key, value in parts.items())
    rule = rrulestr(written, dtstart=first.replace(tzinfo=None), ignoretz=True)
    starts = [moment.replace(tzinfo=zone) for moment in islice(rule, MAX_OCCURRENCES + 1)]
    if not 0 < len(starts) <= MAX_OCCURRENCES:
        raise ValueError(f"a rule must give 1 to {MAX_OCCURRENCES} occurrences")
    return starts


def occurrences(reservation: Reservation, zone: tzinfo) -> list[tuple[int, int]]:
    """Return the start and end of each occurrence, in seconds since 1970, or refuse them."""
    now = timezone.now()
    seconds = reservation.duration_seconds
    try:
        if reservation.starts_at < now - timedelta(minutes=1):
            raise ValueError("its start has passed")
        if not 0 < seconds <= units.MAX_SECONDS:
            raise ValueError("it must end after it starts")
        stamps = [int(start.timestamp()) for start in _start_times(reservation, zone)]
        times = [(max(stamp, int(now.timestamp())), stamp + seconds) for stamp in stamps]
        first_start, first_end = times[0]
        _, last_end = times[-1]
        if first_end <= first_start or last_end > now.timestamp() + units.MAX_SECONDS:
            raise ValueError("it must end after now, and within 100 years")
        if any(end > next_start for (_, end), (next_start, _) in pairwise(times)):
            raise ValueError("its occurrences overlap")
    except (ValueError, OverflowError) as error:
        raise RequestError(ErrorCode.TIME, f"the reservation's times are wrong: {error}") from None
    return times
