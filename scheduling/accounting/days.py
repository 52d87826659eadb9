"""The days of the books, which are those of the site's time zone, whatever zone a page is in."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta

from django.utils import timezone


def today() -> date:
    return timezone.localdate(timezone=timezone.get_default_timezone())


def day_at(stamp: float) -> date:
    return datetime.fromtimestamp(stamp, timezone.get_default_timezone()).date()


def midnight(day: date) -> float:
    """The day's first moment, in Unix time."""
    return datetime.combine(day, time(), timezone.get_default_timezone()).timestamp()


def between(start: float, end: float) -> Iterator[tuple[date, float, float]]:
    """Each day of a period, with the start and end of its part. An empty period has one."""
    day = day_at(start)
    while (boundary := midnight(day + timedelta(days=1))) < end:
        yield day, start, boundary
        day, start = day + timedelta(days=1), boundary
    yield day, start, max(start, end)


def divide(seconds: int, start: float, end: float) -> Iterator[tuple[date, int, float]]:
    """Spread whole seconds evenly over a period: each day, its seconds, and where they end."""
    given = 0
    for day, _, until in between(start, end):
        so_far = seconds if until >= end else round(seconds * (until - start) / (end - start))
        yield day, so_far - given, until
        given = so_far
