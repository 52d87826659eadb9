"""Parsers for the values of Slurm's options. They raise errors as those of ../values.py do."""

import re
from datetime import datetime, timedelta

from scheduling.core import gpu_types, units
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, excerpt
from scheduling.core.jobspec import UNLIMITED_WALLTIME, Condition, WarningSignal
from scheduling.dialects import values
from scheduling.dialects.options import PLAIN_DASHES
from scheduling.dialects.paths import literal

MAX_ALTERNATIVES = 1000
MAIL_EACH_TASK = "j"
MAIL_UNSUPPORTED = "?"  # A type of mail that Fairway does not send.
# The other letters are those of `JobSpec.mail_events`.
_MAIL = {
    "NONE": "", "BEGIN": "b", "END": "e", "FAIL": "f", "REQUEUE": "r", "ALL": "befr",
    "INVALID_DEPEND": "a", "TIME_LIMIT": "t", "ARRAY_TASKS": MAIL_EACH_TASK, "STAGE_OUT": "",
    **dict.fromkeys(("TIME_LIMIT_90", "TIME_LIMIT_80", "TIME_LIMIT_50"), MAIL_UNSUPPORTED),
}  # fmt: skip
_DEPENDENCIES = ("after", "afterany", "afterok", "afternotok", "aftercorr", "singleton", "same")
_NUMBERS_IN_PATHS = {"A": "job", "a": "index", "j": "number", "J": "number"}
_TEXT_IN_PATHS = {"x": "{name}", "u": "{user}", "N": "{node}", "s": "batch", "%": "%"}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_SECONDS = {"": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}


def time_limit(text: str) -> int:
    """Parse a time limit into seconds, rounded up to whole minutes."""
    text = text.translate(PLAIN_DASHES)
    if text.lower() in ("unlimited", "infinite", "-1"):
        return UNLIMITED_WALLTIME
    try:
        seconds = units.parse_duration(
            text + "0" if re.fullmatch(r"\d+-", text) else text, default_unit=60
        )
    except ValueError:
        raise ValueError("expected MINUTES, M:S, H:M:S, D-H, D-H:M or D-H:M:S") from None
    return -(-seconds // 60) * 60


def memory(text: str) -> int:
    """Parse a memory size into bytes. A bare number is megabytes."""
    size = units.parse_size(text, default_unit=units.MB)
    if 0 < size < units.MB:
        raise ValueError("a job needs 1M at least")
    return size


def node_range(text: str) -> tuple[int, int]:
    """Parse `2` or `2-4` into the minimum and maximum number of nodes."""
    low, dash, high = text.translate(PLAIN_DASHES).partition("-")
    min_nodes = units.parse_count(low)
    max_nodes = units.parse_count(high, min_nodes) if dash else min_nodes
    return min_nodes, max_nodes


def gpu_counts(text: str) -> dict[str, int]:
    """Parse `2`, `a100` or `a100:2,1g.10gb:1` into a count for each type, which may be empty."""
    counts = {}
    for item in text.split(","):
        name, _, count = item.rpartition(":")
        if not name and re.fullmatch(r"([A-Za-z]|\d+[cg]\.)[\w.+-]*", count, re.A):
            name, count = count, "1"
        counts[name and gpu_types.parse(name)] = units.parse_count(count, 0)
        if len(counts) > gpu_types.MAX_TYPES:
            raise ValueError(f"a job may name {gpu_types.MAX_TYPES} types of GPU at most")
    return {name: count for name, count in counts.items() if count}


def generic_resources(text: str) -> dict[str, str]:
    """Parse `gpu:a100:2,licence` into the text after each name: "a100:2" and "1".

    The texts of several `gpu` are joined by commas.
    """
    resources: dict[str, str] = {}
    gpus = []
    for item in values.words(text) if text.lower() != "none" else ():
        name, _, rest = item.removeprefix("gres:").removeprefix("gres/").partition(":")
        if not re.fullmatch(r"[A-Za-z_][\w.@-]{0,63}", name, re.A):
            raise ValueError("expected NAME[:TYPE][:COUNT], such as gpu:2")
        resources[name.lower()] = rest or "1"
        if name.lower() == "gpu":
            gpus.append(rest or "1")
    return resources | {"gpu": ",".join(gpus)} if gpus else resources


def constraint(text: str) -> list[list[str]]:
    """Parse `a&(b|c)` into alternatives: [[a, b], [a, c]]. A node needs all features of one."""
    tokens = re.findall(r"[\w.:=+-]+|\S", re.sub(r"\*\d+", "", text))[::-1]
    problem = ValueError("expected features joined by & and |, such as avx2&(ib|opa)")

    def expression(depth: int) -> list[list[str]]:
        result = term(depth)
        while tokens and tokens[-1] in "&,|":  # As in Slurm, from left to right.
            is_or = tokens.pop() == "|"
            other = term(depth)
            if len(result) * len(other) > MAX_ALTERNATIVES:
                raise ValueError(f"it has more than {MAX_ALTERNATIVES} alternatives")
            result = result + other if is_or else [a + b for a in result for b in other]
            values.check_features(result)
        return result

    def term(depth: int) -> list[list[str]]:
        token = tokens.pop() if tokens else "?"
        if token in "([" and depth < 10:
            inner = expression(depth + 1)
            if tokens and tokens.pop() in ")]":
                return inner
        elif token[0].isalnum():
            return [[token]]
        raise problem

    if not text:
        return []
    if len(tokens) > 2 * MAX_ALTERNATIVES:
        raise ValueError(f"it names more than {MAX_ALTERNATIVES} features")
    result = expression(0)
    if tokens:
        raise problem
    return result


def mail_types(text: str) -> str:
    """Parse --mail-type into letters: see `_MAIL`."""
    letters = ""
    for name in text.upper().split(","):
        if name not in _MAIL:
            raise ValueError(f"unknown type {excerpt(name)}{did_you_mean(name, _MAIL)}")
        letters += _MAIL[name]
    return letters


def warning_signal(text: str) -> list[WarningSignal]:
    """Parse --signal: `[B:]SIGNAL[@SECONDS]`."""
    if not (match := re.fullmatch(r"(?:([RB]{1,2}):)?(\w+)(?:@(\d+))?", text, re.I | re.A)):
        raise ValueError("expected [B:]SIGNAL[@SECONDS], such as USR1@90")
    flags, name, seconds_text = match.groups(default="")
    seconds = units.parse_count(seconds_text or "60", 0, 65535)
    to_script = "B" in flags.upper()
    return [WarningSignal(values.signal_name(name), seconds, "script" if to_script else "steps")]


def dependencies(text: str) -> list[Condition]:
    """Parse --dependency. Conditions are joined by `,` (all must hold) or `?` (any one)."""
    values.check_list_size(text)
    if "," in text and "?" in text:
        raise RequestError(
            ErrorCode.DEPENDENCY, "join conditions by , (all) or by ? (any), not by both"
        )
    if text in ("", "0"):
        return []
    is_any = "?" in text
    conditions: list[Condition] = []
    for item in re.split(r"[,?](?![\d,:-]{0,1000}\])", text):
        kind, *names = re.split(r":(?!\d{1,18}\])", item)
        kind = kind.lower()
        if kind[:1].isdigit():  # Bare ids continue the type before them, or mean afterany.
            last = conditions[-1] if conditions else Condition("afterany")
            names = [kind, *names]
            kind = "aftercorr" if last.task_by_task else last.kind
        if kind not in _DEPENDENCIES or kind.startswith("after") != bool(names):
            hint = "" if kind in _DEPENDENCIES else did_you_mean(kind, _DEPENDENCIES)
            raise RequestError(
                ErrorCode.DEPENDENCY, f"expected a type and ids, such as afterok:12{hint}"
            )
        if not names:
            conditions.append(Condition(kind, alternative=is_any))
        for name in names:
            # A number after a plus is a delay for `after`, and otherwise names a component.
            job, _, minutes = name.partition("+") if kind == "after" else (name, "", "")
            conditions.append(
                Condition(
                    "afterok" if kind == "aftercorr" else kind,
                    values.job_ref(job),
                    task_by_task=kind == "aftercorr",
                    count=60 * units.parse_count(minutes or "0", 0),
                    alternative=is_any,
                )
            )
    return conditions


def point_in_time(text: str, now: datetime, *, upcoming: bool = True) -> datetime:
    """Parse a time in any of Slurm's forms, such as `16:00`, `now+1hour` or `2030-01-31T08:00`.

    If the time must be `upcoming`, a time of day that has passed means tomorrow's.
    """
    lower = text.lower()
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    if match := re.fullmatch(r"now(?:([+-]\d{1,9})(|second|minute|hour|day|week)s?)?", lower, re.A):
        seconds = int(match[1] or 0) * _SECONDS[match[2] or ""]
        if abs(seconds) > units.MAX_SECONDS:
            raise ValueError("that is more than 100 years away")
        return datetime.fromtimestamp(now.timestamp() + seconds, now.tzinfo)
    if lower == "today":
        return midnight
    if lower == "tomorrow":
        return midnight + timedelta(days=1)
    if lower in _NAMED_HOURS:
        lower = f"{_NAMED_HOURS[lower]}:00"
    if match := re.fullmatch(r"(\d\d?)[/.](\d\d?)([t-].+)?|(\d\d)(\d\d)", lower, re.A):
        # A day with no year is the next such or, if it need not be `upcoming`, the last.
        month, day = int(match[1] or match[4]), int(match[2] or match[5])
        year = now.year
        if upcoming and (month, day) < (now.month, now.day):
            year += 1
        elif not upcoming and (month, day) > (now.month, now.day):
            year -= 1
        lower = f"{year}-{month}-{day}{match[3] or ''}"
    times = ("%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p", "%I%p")
    dates = ("%Y-%m-%d", "%m/%d/%y", "%m%d%y", "%m.%d.%y")
    both = [f"{date}{mark}{time}" for date in dates for mark in "T-" for time in times[:2]]
    for form in (*times, *dates, *both):
        try:
            parsed = datetime.strptime(lower[:40].replace(" ", ""), form)
        except ValueError:
            continue
        if form not in times:
            parsed = parsed.replace(tzinfo=now.tzinfo)
            return values.check_year(parsed) if upcoming else values.as_search_bound(parsed)
        parsed = datetime.combine(now.date(), parsed.time(), now.tzinfo)
        return parsed + timedelta(days=1) if upcoming and parsed < now else parsed
    raise ValueError("expected a time such as 16:00, now+1hour, tomorrow or 2030-01-31T08:00")


def path_template(text: str, *, in_step: bool = False) -> str:
    """Make a template (see ../paths.py) from a file name with `%j` and the like.

    In a step, the fields that only srun's client knows, such as the rank, are left for the client
    between two NULs: see portal/client/steps/paths.py.
    """
    if "\\" in values.path(text):
        return literal(text.replace("\\", ""))

    def field(match: re.Match[str]) -> str:
        width = min(int(match[1] or 1), 10)
        letter = match[2]
        if letter in _NUMBERS_IN_PATHS:
            step = ".\0s\0" if letter == "J" and in_step else ""
            return f"{{{_NUMBERS_IN_PATHS[letter]}:0{width or 1}}}{step}"
        if in_step and letter in "stnN":
            return f"\0{letter}{0 if letter == 'N' else width}\0"
        return "0" * (width or 1) if letter in "tn" else _TEXT_IN_PATHS[letter]

    return re.sub(r"%([0-9]{0,3})([AajJtnxuNs%])", field, literal(text))
