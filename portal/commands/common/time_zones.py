"""Reads the variable TZ as the C library does: a zone's name or path, or a POSIX rule."""

import io
import re
import struct
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from django.utils import timezone

_NAME = r"(?:[A-Za-z]{3,20}|<[A-Za-z0-9+-]{3,20}>)"
_OFFSET = r"[+-]?[0-9]{1,2}(?::[0-9]{2}){0,2}"
_POSIX_RULE = re.compile(rf"{_NAME}{_OFFSET}(?:(?P<summer>{_NAME})(?:{_OFFSET})?(?P<dates>,.+)?)?")
_DEFAULT_SUMMER_DATES = ",M3.2.0,M11.1.0"  # The C library's, which are those of the USA.
# The header and data of a zone file with one type of local time and no transitions (RFC 8536).
_EMPTY_ZONE = b"TZif2" + bytes(15) + struct.pack(">6l", 0, 0, 0, 0, 1, 1) + bytes(7)


def parse(text: str) -> tzinfo | None:
    """Return the zone that a value of TZ stands for, or None if it cannot be understood."""
    name = text.removeprefix(":").rpartition("/zoneinfo/")[2]
    if not name:
        return UTC
    if name in ("/etc/localtime", "localtime"):
        return timezone.get_default_timezone()
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name)
    with suppress(ValueError):
        return _from_posix_rule(name)
    return None


def _from_posix_rule(rule: str) -> ZoneInfo:
    """Parse a rule such as `JST-9`, whose offset counts westwards. Raises ValueError.

    A zone file ends with such a rule, for the times after its last transition. So zoneinfo reads
    it from a file that has nothing else.
    """
    if not (match := _POSIX_RULE.fullmatch(rule)):
        raise ValueError(rule)
    if match["summer"] and not match["dates"]:
        rule += _DEFAULT_SUMMER_DATES
    zone = ZoneInfo.from_file(io.BytesIO(2 * _EMPTY_ZONE + f"\n{rule}\n".encode()), rule)
    for month in (1, 7):
        datetime(2000, month, 1, tzinfo=zone).utcoffset()  # It raises for a day or more.
    return zone
