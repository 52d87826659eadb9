"""The ledger's days. They are in the site's time zone, whatever zone a page is shown in."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

from django.utils import timezone


class DayPeriod(NamedTuple):
    """The part of a period that lies on one day, in Unix time."""

    day: date
    start: float
    end: float


class DayPart(NamedTuple):
    """The seconds of a run that fall on one day, and the Unix time at which they end."""

    day: date
    seconds: int
    end: float


def today() -> date:
    return timezone.localdate(timezone=timezone.get_default_timezone())


def day_at(timestamp: float) -> date:
    """Return the day on which a Unix time falls."""
    return datetime.fromtimestamp(timestamp, timezone.get_default_timezone()).date()


def midnight(day: date) -> float:
    """Return the day's first moment, in Unix time."""
    return datetime.combine(day, time(), timezone.get_default_timezone()).timestamp()


def between(start: float, end: float) -> Iterator[DayPeriod]:
    """Split a period at each midnight. An empty period gives one empty part."""
    day = day_at(start)
    while (next_midnight := midnight(day + timedelta(days=1))) < end:
        yield DayPeriod(day, start, next_midnight)
        day += timedelta(days=1)
        start = next_midnight
    yield DayPeriod(day, start, max(start, end))


def divide(seconds: int, start: float, end: float) -> Iterator[DayPart]:
    """Spread whole seconds evenly over a period's days, so that the parts add up exactly."""
    assigned = 0
    for period in between(start, end):
        if period.end >= end:
            so_far = seconds
        else:
            so_far = round(seconds * (period.end - start) / (end - start))
        yield DayPart(period.day, so_far - assigned, period.end)
        assigned = so_far
