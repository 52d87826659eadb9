"""Parsing and formatting sizes, durations and counts. The parsers raise ValueError."""

import math
import re
from fractions import Fraction

KB, MB, GB, TB = (1024**power for power in range(1, 5))
MAX_BYTES = 1024**5 * 64
MAX_SECONDS = 100 * 366 * 86400
MAX_COUNT = 1_000_000

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}) ?(?:([kmgtp])i?)?([bw])?", re.I | re.A)
_CLOCK = re.compile(r"(?:(\d{1,6})-)?(\d{1,10}(?::\d{1,10}){0,2})(?:\.\d*)?", re.A)


def parse_size(text: str, *, default_unit: int = 1, decimal_lower_case: bool = False) -> int:
    """Return a size in bytes.

    `default_unit` is the unit of a number that has none, and the suffix `w` counts words of 8
    bytes. With `decimal_lower_case`, k, m and g are powers of 1000, as in Grid Engine.
    """
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError("expected a size such as 500MB or 8GB")
    number, prefix, unit = match.groups()
    scale = 1 if unit else default_unit
    if prefix:
        base = 1000 if decimal_lower_case and prefix.islower() and not unit else 1024
        scale = base ** ("kmgtp".index(prefix.lower()) + 1)
    size = math.ceil(Fraction(number) * scale * (8 if unit in ("w", "W") else 1))
    if size > MAX_BYTES:
        raise ValueError(f"a size may be {format_size(MAX_BYTES)} at most")
    return size


def parse_duration(text: str, *, default_unit: int = 1) -> int:
    """Return the seconds in `[[H:]M:]S` or `D-H[:M[:S]]`. A lone number is in `default_unit`."""
    match = _CLOCK.fullmatch(text.strip())
    if not match or ("." in text and default_unit != 1):
        raise ValueError("expected a time such as 01:30:00, or 2-00:00:00 for two days")
    days, time_of_day = match.groups()
    fields = [int(field) for field in time_of_day.split(":")]
    if days:
        fields += [0] * (3 - len(fields))
    elif len(fields) == 1:
        fields[0] *= default_unit
    seconds = sum(field * 60**power for power, field in enumerate(reversed(fields)))
    seconds += int(days or 0) * 86400
    if seconds > MAX_SECONDS:
        raise ValueError("a time may be 100 years at most")
    return seconds


def parse_size_with_unit(text: str) -> int:
    """Return a size in bytes, and refuse a number that has no unit."""
    if not text.strip()[-1:].isalpha():
        raise ValueError("give a size with its unit, such as 500MB or 8GB")
    return parse_size(text)


def parse_full_duration(text: str) -> int:
    """Return the seconds in HH:MM:SS. All three are needed, as `2:30` could be hours or minutes."""
    if text.count(":") != 2:
        raise ValueError("give a time as HH:MM:SS, such as 02:30:00")
    return parse_duration(text)


def parse_count(text: str, minimum: int = 1, maximum: int = MAX_COUNT) -> int:
    """Return a whole number that lies within the given bounds."""
    if (
        not re.fullmatch(r"[+-]?\d{1,18}", text.strip(), re.A)
        or not minimum <= int(text) <= maximum
    ):
        raise ValueError(f"expected a whole number from {minimum} to {maximum}")
    return int(text)


def id_or_none(text: str) -> int | None:
    """Return the number that the text spells, if it is small enough to be the id of a row."""
    return int(text) if text.isdecimal() and len(text) < 19 else None


def format_duration(seconds: float) -> str:
    """Format seconds as HH:MM:SS, with as many hours as it takes."""
    whole = int(seconds)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"


def format_exact_size(size: int) -> str:
    """Format a size in the largest unit that loses nothing, so that `parse_size` gives it back."""
    for unit, scale in (("TB", TB), ("GB", GB), ("MB", MB), ("KB", KB)):
        if size and size % scale == 0:
            return f"{size // scale}{unit}"
    return f"{size}B"


def format_size(size: int) -> str:
    """Format a size for people to read, rounded to one decimal."""
    for unit, scale in (("PB", TB * 1024), ("TB", TB), ("GB", GB), ("MB", MB), ("KB", KB)):
        if size >= scale:
            return f"{round(size / scale, 1):g} {unit}"
    return f"{size} B"


def format_count(number: int, noun: str) -> str:
    """Format a number with a noun in the singular or plural, such as "1,024 cores"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
