"""Parsers for option values that the three systems write alike.

A parser raises ValueError for bad text, and the scanner adds the option and its line to the
message. It raises RequestError where the error needs a code of its own.
"""

import re
import signal
from collections.abc import Iterable
from datetime import datetime, timedelta

from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.core.jobspec import JobRef
from scheduling.dialects.options import MAX_LIST_ITEMS, PLAIN_DASHES
from scheduling.indices import MAX_INDEX, MAX_TASKS, IndexSet

MAX_NAME_LENGTH = 230
MAX_RECIPIENTS = 50
MAX_FEATURES = 1000  # In one alternative.
MAX_FEATURES_IN_ALL = 20_000
MAX_LIST_CHARACTERS = 1 * units.MB  # For an array's indices, and for dependencies.
_JOB_REF = re.compile(
    r"""(?P<number>\d{1,18})
        (?: (?!_\[\])_?\[(?P<bracketed>[\d,:-]*)(?:%\d+)?\] | [_.](?P<bare>\d[\d,:-]*) | _\*
          | \+(?P<het_offset>\d{1,9}) )?
        (?P<suffix> \.[A-Za-z_][\w.-]* | (?<=\])\.[\w.-]+ )? (?P<at>@[\w.-]+)?""",
    re.X | re.A,
)
_ADDRESS = re.compile(r"[\w.!#$%&'*+/=?^`{|}~-]{1,64}(@[^\W_][\w.-]{0,252}(?<!\.))?")


def job_name(text: str) -> str:
    if not text.strip() or len(text) > MAX_NAME_LENGTH:
        raise ValueError(f"a name has 1 to {MAX_NAME_LENGTH} characters")
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("a name cannot hold line breaks or other control characters")
    return printable(text)


def file_safe_name(text: str) -> str:
    """Check a job name that also becomes part of file names."""
    if "/" in text:
        raise ValueError("a name cannot hold a /, since output files are named after it")
    return job_name(text)


def word(text: str) -> str:
    """Check the name of a queue, a project or the like."""
    if not text or len(text) > 1000 or not text.isprintable():
        raise ValueError("expected a name")
    return text


def words(text: str) -> list[str]:
    """Parse a comma-separated list of names."""
    return [word(part.strip()) for part in text.split(",")]


def check_features(alternatives: list[list[str]]) -> None:
    """Refuse a request for so many features that matching it to nodes would be slow."""
    counts = list(map(len, alternatives))
    if max(counts) > MAX_FEATURES or sum(counts) > MAX_FEATURES_IN_ALL:
        raise ValueError(
            f"a job may need {MAX_FEATURES:,} features at most, "
            f"and {MAX_FEATURES_IN_ALL:,} over all of its alternatives"
        )


def check_list_size(text: str) -> None:
    """Refuse a very long list before it is parsed."""
    if len(text) > MAX_LIST_CHARACTERS or sum(map(text.count, ",:?")) > MAX_LIST_ITEMS:
        limit = units.format_size(MAX_LIST_CHARACTERS)
        message = f"a list may fill {limit} at most, with {MAX_LIST_ITEMS:,} items"
        raise RequestError(ErrorCode.TOO_BIG, message)


def path(text: str) -> str:
    if not text or len(text) > 4000:
        raise ValueError("expected a path of 1 to 4000 characters")
    return text


def addresses(text: str) -> list[str]:
    """Parse a comma-separated list of mail addresses or user names."""
    recipients = [address.strip() for address in text.split(",") if address.strip()]
    if not 0 < len(recipients) <= MAX_RECIPIENTS:
        raise ValueError(f"expected 1 to {MAX_RECIPIENTS} addresses, separated by commas")
    for address in recipients:
        if not _ADDRESS.fullmatch(address):
            raise ValueError(f"{excerpt(address)} is not a mail address or a user's name")
    return recipients


def job_ref(text: str) -> JobRef:
    """Parse an id: `12`, `12.server`, `12[].server`, `12[3]`, `12_[1-3]`, `12.1-9:2`, `12+1`."""
    if match := _JOB_REF.fullmatch(text):
        try:
            indices = IndexSet.parse(match["bracketed"] or match["bare"] or "")
            server = (match["at"] or match["suffix"] or "")[1:]
            server = "" if server in ("batch", "extern") else server  # Slurm's steps.
            offset = int(match["het_offset"]) if match["het_offset"] else None
            return JobRef(int(match["number"]), indices or None, text, server, offset)
        except ValueError:
            pass
    raise RequestError(ErrorCode.BAD_ID, f"{excerpt(text)} is not a job id", excerpt(text))


def is_other_server(name: str, site_name: str) -> bool:
    """Return whether `name` is a server other than this site, ignoring any domain."""
    return bool(name) and name.partition(".")[0].lower() != site_name.partition(".")[0].lower()


def server_warnings(named: Iterable[str], site_name: str) -> list[str]:
    """Return a warning for each named server that is not this site."""
    return [
        f"the server {excerpt(name)} is not this one; using {site_name}"
        for name in dict.fromkeys(named)
        if is_other_server(name, site_name)
    ]


def array(text: str) -> tuple[IndexSet, int | None]:
    """Parse `1-9:2,20%4` into indices and the limit on running tasks. No range is expanded."""
    check_list_size(text)
    ranges, percent, limit = text.translate(PLAIN_DASHES).partition("%")
    try:
        indices = IndexSet.parse(ranges.removeprefix("[").removesuffix("]") or "?")
        max_running = units.parse_count(limit, 0) if percent else None
    except ValueError as error:
        raise RequestError(ErrorCode.ARRAY, str(error)) from None
    if sum(map(len, indices.ranges)) > MAX_TASKS:
        raise RequestError(ErrorCode.ARRAY_SIZE, f"an array may have {MAX_TASKS:,} tasks at most")
    if indices.last > MAX_INDEX:
        raise RequestError(ErrorCode.ARRAY, f"an index may be {MAX_INDEX} at most")
    return indices, max_running or None


def signal_name(text: str) -> str:
    """Return `USR1` for any of `USR1`, `SIGUSR1`, `usr1` and `10`."""
    try:
        if re.fullmatch(r"\d{1,2}", text, re.A):
            return signal.Signals(int(text)).name.removeprefix("SIG")
        return signal.Signals["SIG" + text.upper().removeprefix("SIG")].name.removeprefix("SIG")
    except (KeyError, ValueError):
        raise ValueError(f"{excerpt(text)} is not the name or number of a signal") from None


def touch_time(text: str) -> str:
    """Check that a time has the form of `touch -t`: `[[[[CC]YY]MM]DD]hhmm[.SS]`."""
    if not re.fullmatch(r"(\d\d){2,6}(\.\d\d)?", text, re.A):
        raise ValueError("expected a time of the form [[[[CC]YY]MM]DD]hhmm[.SS]")
    return text


def resolve_touch_time(text: str, now: datetime) -> datetime:
    """Return the time that a `touch_time` names. Without a day or month, it is the next such."""
    digits, _, seconds = text.partition(".")
    pairs = [int(digits[i : i + 2]) for i in range(0, len(digits), 2)]
    century, year, month, day = [None] * (6 - len(pairs)) + pairs[:-2]
    hour, minute = pairs[-2:]
    moment = now.replace(hour=hour, minute=minute, second=int(seconds or 0), microsecond=0)
    if month is not None and day is not None:
        full_year = now.year if year is None else (20 if century is None else century) * 100 + year
        moment = moment.replace(year=full_year, month=month, day=day)
        # A date a little while back means "now", and one far back means next year.
        if year is None and moment < now - timedelta(days=31):
            moment = moment.replace(year=full_year + 1)
        return check_year(moment)
    for _ in range(64):  # Any day of the month recurs within two months.
        if moment >= now.replace(second=0, microsecond=0) and day in (None, moment.day):
            return moment
        moment += timedelta(days=1)
    raise ValueError("there is no such day")


def resolve_past_touch_time(text: str, now: datetime) -> datetime:
    """Return the time that a `touch_time` names as a bound on past jobs, in any year."""
    digits, _, seconds = text.partition(".")
    if len(digits) < len("MMDDhhmm"):
        return resolve_touch_time(text, now - timedelta(days=1))
    if len(digits) == len("MMDDhhmm"):
        digits = f"{now.year}{digits}"
    form = "%y" if len(digits) == len("YYMMDDhhmm") else "%Y"
    year = datetime.strptime(digits[:-8], form).year
    month, day, hour, minute = (int(digits[-8:][i : i + 2]) for i in range(0, 8, 2))
    moment = datetime(year, month, day, hour, minute, int(seconds or 0), tzinfo=now.tzinfo)
    return as_search_bound(moment)


def as_search_bound(moment: datetime) -> datetime:
    """Return a time that selects the same jobs, and that can be written in any other zone."""
    year = min(max(moment.year, 1900), 9000)
    return moment if year == moment.year else datetime(year, 1, 1, tzinfo=moment.tzinfo)


def check_year(moment: datetime) -> datetime:
    if not 1971 <= moment.year <= 2200:
        raise ValueError("the year must be between 1971 and 2200")
    return moment
