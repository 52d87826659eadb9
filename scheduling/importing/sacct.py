"""Reading the output of Slurm's `sacct --parsable2`, with its columns in any order."""

import math
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import combinations_with_replacement, product
from typing import NamedTuple
from zoneinfo import ZoneInfo

from scheduling.core import units
from scheduling.core.errors import excerpt
from scheduling.dialects import hostlist
from scheduling.importing import gpus, runs
from scheduling.importing.runs import ImportedRun, ParsedLine, parse_whole_number
from scheduling.importing.sources import FileError
from scheduling.indices import IndexSet

FORMAT = (
    "JobID,User,Account,Partition,Submit,Eligible,Start,End,ElapsedRaw,State,ExitCode,AllocCPUS,"
    "AllocTRES,NodeList,Timelimit,TotalCPU,MaxRSS,JobName"
)
_REQUIRED_COLUMNS = ("JobID", "User", "Start", "End", "State", "AllocCPUS or NCPUS or AllocTRES")
_ID = re.compile(
    r"(?P<job>\d{1,18}(?:\+\d{1,4})?)"
    r"(?:_(?P<task>\d{1,18})|_\[(?P<pending_tasks>[^\]]*)\]?)?"
    r"(?P<step>\..+)?",
    re.A,
)
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", re.A)
_NO_TIME = ("", "Unknown", "None")
_CAUSES = {
    **dict.fromkeys(("COMPLETED", "FAILED"), "exit"),
    **dict.fromkeys(("CANCELLED", "DEADLINE", "REVOKED"), "cancelled"),
    **dict.fromkeys(("REQUEUED", "RESIZING", "PREEMPTED", "REQUEUE_HOLD"), "requeue"),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), "lost"),
    "TIMEOUT": "walltime",
    "OUT_OF_MEMORY": "memory",
}
# Slurm does not escape a | in these columns.
_FREE_TEXT_COLUMNS = {
    "jobname",
    "comment",
    "admincomment",
    "systemcomment",
    "constraints",
    "submitline",
}
_FREE_TEXT_COLUMNS |= {"workdir", "wckey", "extra", "stdin", "stdout", "stderr", "licenses"}
_COLUMN_PATTERNS = {
    "jobid": _ID,
    "state": re.compile(r"[A-Z_]+( by \d+)?"),
    **dict.fromkeys(("user", "account", "partition"), re.compile(r"[\w.,@$+-]*")),
    **dict.fromkeys(("submit", "start", "end"), re.compile(rf"{_TIME.pattern}|\d+|Unknown|None")),
    **dict.fromkeys(("alloccpus", "ncpus", "elapsedraw", "uid", "gid"), re.compile(r"\d*")),
    **dict.fromkeys(("elapsed", "totalcpu", "usercpu"), re.compile(r"(.*\d:\d.*)?")),
    "exitcode": re.compile(r"(\d+:\d+)?"),
    "alloctres": re.compile(r"(.+=.+)?"),
}
_GPU_HASH = "7696487"
_MAX_READINGS = 20_000  # Ways of splitting one ambiguous line that are tried.
Row = dict[str, str]


class _BufferedJob(NamedTuple):
    """A job whose steps may still follow."""

    line: int
    run: ImportedRun
    job_id: str


def read(lines: Iterable[str], zone: ZoneInfo) -> Iterator[ParsedLine]:
    """Parse the output. A job is yielded only after its steps, which give its peak memory."""
    headings: list[str] = []
    buffered: _BufferedJob | None = None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        cells = line.strip().split("|")
        words = [cell.strip().lower() for cell in cells]
        if not headings or {"jobid", "user", "state"} <= set(words):  # Files may have been joined.
            headings = _check_headings(words, number)
            continue
        try:
            row = _split_row(headings, cells)
            if not (job_id := _ID.fullmatch(row["jobid"])):
                raise ValueError(f"JobID is {excerpt(row['jobid']) or 'empty'}, not a job's id")
            if job_id["step"]:
                if buffered and row["jobid"].startswith(f"{buffered.job_id}."):
                    peak = runs.parse_size_or_zero(row.get("maxrss", ""))
                    buffered.run.peak_mem_bytes = max(buffered.run.peak_mem_bytes, peak)
                yield number, "steps, which are part of their jobs"
                continue
            if buffered:
                yield buffered.line, buffered.run
                buffered = None
            record = _parse_job(row, job_id, zone)
            if isinstance(record, ImportedRun):
                buffered = _BufferedJob(number, record, row["jobid"])
            else:
                yield number, record
        except ValueError as error:
            yield number, error
    if buffered:
        yield buffered.line, buffered.run


def _check_headings(words: list[str], number: int) -> list[str]:
    lacking = [
        name for name in _REQUIRED_COLUMNS if not set(name.lower().split(" or ")) & set(words)
    ]
    if lacking:
        problem = f"the headings lack {', '.join(lacking)}"
        problem = (
            "it has no headings between | marks"
            if len(lacking) == len(_REQUIRED_COLUMNS)
            else problem
        )
        raise FileError(f"{problem}; use sacct --parsable2 --format={FORMAT}", number)
    return words


def _split_row(headings: list[str], cells: list[str]) -> Row:
    """Return the cells by heading, even if a free-text column contains the separator.

    Surplus cells are shared among the free-text columns in the one way that leaves every other
    column valid. If there is no such way, or more than one, the line is refused.
    """
    if not (surplus := len(cells) - len(headings)):
        return {heading: cell.strip() for heading, cell in zip(headings, cells, strict=True)}
    free = sorted(
        (h for h in headings if h in _FREE_TEXT_COLUMNS), key=lambda heading: heading != "jobname"
    )
    if surplus < 0 or not free:
        raise ValueError(f"it has {len(cells)} fields, and the headings have {len(headings)}")
    readings: dict[tuple[str, ...], Row] = {}
    is_small = math.comb(surplus + len(free) - 1, surplus) <= _MAX_READINGS
    for widened in combinations_with_replacement(free, surplus) if is_small else ():
        row = {}
        position = 0
        for heading in headings:
            width = 1 + widened.count(heading)
            row[heading] = "|".join(cells[position : position + width]).strip()
            position += width
            if heading in _COLUMN_PATTERNS and not _COLUMN_PATTERNS[heading].fullmatch(
                row[heading]
            ):
                break
        else:
            readings.setdefault(tuple(row.get(heading, "") for heading in _COLUMN_PATTERNS), row)
    if len(readings) != 1:
        raise ValueError(
            "a | in its text leaves its fields unclear; export JobName as the last column, and "
            "no other free text"
        )
    [row] = readings.values()
    return row


def _parse_time(text: str, what: str, zone: ZoneInfo) -> list[float]:
    """Return the timestamps that a time may mean: none, one, or two in an hour that repeats."""
    if text in _NO_TIME:
        return []
    if text.isdecimal():
        return [parse_whole_number(text, what)]
    try:
        if not _TIME.fullmatch(text):
            raise ValueError
        local = datetime.fromisoformat(text).replace(tzinfo=zone)
    except ValueError:
        advice = "not a time such as 2024-03-01T14:30:00; export with SLURM_TIME_FORMAT=%s"
        raise ValueError(f"{what} is {excerpt(text)}, {advice}") from None
    first, second = local.timestamp(), local.replace(fold=1).timestamp()
    if second < first:
        raise ValueError(f"{what} is {text}, which clocks in {zone} skip; is that the time zone?")
    return sorted({first, second})


def _parse_tres(text: str) -> dict[str, str]:
    return dict(part.strip().lower().partition("=")[::2] for part in text.split(",") if part)


def _parse_gres(text: str) -> dict[str, str]:
    """Convert AllocGRES or ReqGRES, which Slurm had before 20.11, to the form of TRES."""
    resources: dict[str, str] = {}
    for part in re.sub(r"\(.*?\)", "", text.lower()).split(","):
        part = re.sub(r"\A(per_\w+:)?(gres[:/])?", "", part.strip())
        name, _, number = part.replace("=", ":").rpartition(":")
        if not (name and number.isdecimal()):
            name, number = part, "1"
        if name:  # Some releases write a hash in the place of "gpu".
            resources[f"gres/{'gpu' if name == _GPU_HASH else name}"] = number
    return resources


def _count_gpus(granted: dict[str, str]) -> int:
    """Count the GPUs in a TRES list. Counts by type only repeat the total, if it is there."""
    if "gres/gpu" in granted:
        return parse_whole_number(granted["gres/gpu"], "gres/gpu")
    by_type = sum(
        parse_whole_number(count, name)
        for name, count in granted.items()
        if name.startswith("gres/gpu:")
    )
    return by_type or gpus.count((n.removeprefix("gres/"), v) for n, v in granted.items())


def _read_resources(run: ImportedRun, row: Row) -> None:
    """Set the run's cores, memory and GPUs, preferring what it held to its request."""
    held, asked = _parse_tres(row.get("alloctres", "")), _parse_tres(row.get("reqtres", ""))
    cores = held.get("cpu") or row.get("alloccpus") or row.get("ncpus")
    run.ncpus = parse_whole_number(cores or asked.get("cpu") or "0", "the number of cores")
    if not cores:
        run.warnings += [
            "Runs with no count of the cores that they held, charged for their request"
        ]
    run.mem_bytes = runs.parse_size_or_zero(
        held.get("mem") or asked.get("mem", ""), default_unit=units.MB
    )
    held_generic = _parse_gres(row.get("allocgres", ""))
    asked_generic = _parse_gres(row.get("reqgres", ""))
    # A site that does not track GPUs as TRES has them only in the older columns.
    run.ngpus = (
        _count_gpus(held) or _count_gpus(held_generic) or (0 if held else _count_gpus(asked))
    )
    if not run.ngpus and "allocgres" not in row:
        is_for_job = row.get("reqgres", "").lower().startswith("per_job")
        nodes = held.get("node") or row.get("allocnodes") or row.get("nnodes") or ""
        count = int(nodes) if nodes.isdecimal() else len(_parse_hosts(row.get("nodelist", ""))) or 1
        run.ngpus = _count_gpus(asked_generic) * (1 if is_for_job else count)
    every = (*held.items(), *asked.items(), *held_generic.items(), *asked_generic.items())
    run.warnings += gpus.uncounted_warnings(every, run.ngpus)


def _parse_job(row: Row, job_id: re.Match[str], zone: ZoneInfo) -> ImportedRun | str:
    """Return the run that a row records, or the reason for skipping the row."""
    state = row["state"].partition(" ")[0].upper()
    ends = _parse_time(row["end"], "End", zone)
    if not ends or state in ("RUNNING", "SUSPENDED"):
        return "jobs that had not finished"
    if state not in _CAUSES:
        raise ValueError(f"State is {excerpt(state) or 'empty'}, not that of a finished job")
    tasks = (job_id["task"] or job_id["pending_tasks"] or "").partition("%")[0]
    if "..." in tasks:
        raise ValueError("its list of tasks is cut short; export with SLURM_BITSTR_LEN=0")
    run = ImportedRun(
        original_id=job_id["job"],
        indices=IndexSet.parse(tasks) or None,
        user=row["user"],
        submitted=0,  # `_read_times` sets the three times.
        started=None,
        ended=ends[0],
        name=row.get("jobname", ""),
        project=row.get("account", ""),
        queue=row.get("partition", "").partition(",")[0],
        cause=_CAUSES[state],
    )
    _read_resources(run, row)
    run.walltime_seconds = runs.parse_time_limit(
        row.get("timelimit") or row.get("timelimitraw", ""), default_unit=60
    )
    run.cpu_seconds = runs.parse_duration(row.get("totalcpu") or "0", "TotalCPU")
    if fraction := re.search(r"\.\d+\Z", row.get("totalcpu", "")):
        run.cpu_seconds += float(fraction[0])
    nodes = row.get("nodelist", "")
    # Before 22.05, a job that was cancelled as it waited has its end as its start.
    has_nodes = run.ncpus and nodes != "None assigned" and not job_id["pending_tasks"]
    is_instant = row["start"] == row["end"] and run.cause == "cancelled"
    has_run = has_nodes and not (is_instant and not nodes and not row.get("alloctres"))
    _read_times(run, row, _parse_time(row["start"], "Start", zone) if has_run else [], ends, zone)
    if run.started:
        run.hosts = _parse_hosts(nodes)
        _read_outcome(run, state, row.get("exitcode") or "0:0")
    elif run.cause in ("exit", "requeue"):
        run.cause = "cancelled" if run.cause == "requeue" else "launch"
    run.ncpus = max(run.ncpus, 1)
    # The times as written are a mark too, so a repeat under another time zone doubles nothing.
    run.identity_marks = (
        f"{int(run.started or 0)} {int(run.ended)}",
        f"{row['start']}/{row['end']}",
    )
    return run.validated()


def _parse_hosts(text: str) -> list[str]:
    try:
        return hostlist.expand(text)
    except ValueError:  # Hosts are only shown, so a form such as r[1-2]n[1-4] can stay as it is.
        return [excerpt(text)] if text else []


def _read_times(
    run: ImportedRun, row: Row, starts: list[float], ends: list[float], zone: ZoneInfo
) -> None:
    """Set the run's times and length.

    Where a time has two readings, the one that agrees with the job's length and submission is used.
    """
    submits = _parse_time(row.get("submit", ""), "Submit", zone) or [0]
    if starts:
        suspended = runs.parse_duration(row.get("suspended") or "0", "Suspended")
        given = row.get("elapsedraw") or row.get("elapsed")
        elapsed = runs.parse_duration(given, "Elapsed") if given else None

        def misfit(start: float, end: float) -> tuple[bool, bool, float]:
            error = 0 if elapsed is None else abs(end - start - suspended - elapsed)
            return end < start, start < submits[0], error

        best, *others = sorted(product(starts, ends), key=lambda pair: misfit(*pair))
        start, end = best
        run.started, run.ended = start, end
        run.seconds = max(end - start - suspended, 0) if elapsed is None else elapsed
        is_ambiguous = others and misfit(*others[0]) == misfit(*best)
        if is_ambiguous and elapsed is None:
            advice = "so its length is unclear; export ElapsedRaw too"
            raise ValueError(f"it starts or ends in an hour that clocks in {zone} repeat, {advice}")
        if is_ambiguous:
            run.warnings += ["Runs in an hour that the clocks repeat, put in the first of the two"]
        elif run.seconds - (end - start) > 60:
            run.warnings += [f"Runs that are longer than their times in {zone} allow"]
    run.submitted = submits[0]
    eligible = _parse_time(row.get("eligible", ""), "Eligible", zone)
    run.eligible = eligible[0] if eligible and eligible[0] <= (run.started or 0) else None


def _read_outcome(run: ImportedRun, state: str, text: str) -> None:
    """Set the run's exit code or signal from ExitCode, which is `code:signal`."""
    code, _, signal = text.partition(":")
    run.exit_code = runs.parse_exit_status(code, "ExitCode")
    signal_number = runs.parse_exit_status(signal or "0", "ExitCode")
    if 0 < signal_number <= 64:
        run.exit_code = None
        run.signal = signal_number
    if state == "FAILED" and not run.exit_code:
        run.exit_code = None
        run.cause = "signal" if run.signal else "exit"
    elif state == "COMPLETED":
        run.exit_code = 0
        run.signal = None
