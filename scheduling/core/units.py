"""Sizes, durations and counts, as people write and read them. Parsers raise ValueError."""

import math
import re
from fractions import Fraction

KB, MB, GB, TB = (1024**power for power in range(1, 5))
MAX_BYTES = 1024**5 * 64
MAX_SECONDS = 100 * 366 * 86400
MAX_COUNT = 1_000_000

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}) ?(?:([kmgtp])i?)?([bw])?", re.I | re.A)
_CLOCK = re.compile(r"(?:(\d{1,6})-)?(\d{1,10}(?::\d{1,10}){0,2})(?:\.\d*)?", re.A)


def parse_size(text: str, *, bare: int = 1, decimal_lower_case: bool = False) -> int:
    """Bytes. `bare` is the unit of a number without one; a `w` counts words of 8 bytes."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError("expected a size such as 500MB or 8GB")
    number, prefix, unit = match.groups()
    scale = 1 if unit else bare
    if prefix:
        base = 1000 if decimal_lower_case and prefix.islower() and not unit else 1024
        scale = base ** ("kmgtp".index(prefix.lower()) + 1)
    size = math.ceil(Fraction(number) * scale * (8 if unit in ("w", "W") else 1))
    if size > MAX_BYTES:
        raise ValueError(f"a size may be {size_text(MAX_BYTES)} at most")
    return size


def parse_duration(text: str, *, bare: int = 1) -> int:
    """Seconds, from `[[H:]M:]S` or `D-H[:M[:S]]`. `bare` is the unit of a lone number."""
    if not (match := _CLOCK.fullmatch(text.strip())) or ("." in text and bare != 1):
        raise ValueError("expected a time such as 01:30:00, or 2-00:00:00 for two days")
    fields = [int(field) for field in match[2].split(":")]
    if match[1]:
        fields += [0] * (3 - len(fields))
    elif len(fields) == 1:
        fields[0] *= bare
    seconds = int(match[1] or 0) * 86400 + sum(n * 60**i for i, n in enumerate(fields[::-1]))
    if seconds > MAX_SECONDS:
        raise ValueError("a time may be 100 years at most")
    return seconds


def size_with_unit(text: str) -> int:
    if not text.strip()[-1:].isalpha():
        raise ValueError("give a size with its unit, such as 500MB or 8GB")
    return parse_size(text)


def full_duration(text: str) -> int:
    """Without all three fields, `2:30` could be hours or minutes."""
    if text.count(":") != 2:
        raise ValueError("give a time as HH:MM:SS, such as 02:30:00")
    return parse_duration(text)


def parse_count(text: str, least: int = 1, most: int = MAX_COUNT) -> int:
    if not re.fullmatch(r"[+-]?\d{1,18}", text.strip(), re.A) or not least <= int(text) <= most:
        raise ValueError(f"expected a whole number from {least} to {most}")
    return int(text)


def clock(seconds: float) -> str:
    """HH:MM:SS, with as many hours as it takes."""
    whole = int(seconds)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"


def exact_size(size: int) -> str:
    """In the largest unit that loses nothing, so that `parse_size` gives it back."""
    for unit, scale in (("TB", TB), ("GB", GB), ("MB", MB), ("KB", KB)):
        if size and size % scale == 0:
            return f"{size // scale}{unit}"
    return f"{size}B"


def size_text(size: int) -> str:
    """Rounded, for people."""
    for unit, scale in (("PB", TB * 1024), ("TB", TB), ("GB", GB), ("MB", MB), ("KB", KB)):
        if size >= scale:
            return f"{round(size / scale, 1):g} {unit}"
    return f"{size} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
