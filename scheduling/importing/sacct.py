"""The output of `sacct --parsable2`, with its columns in any order."""

import math
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import combinations_with_replacement, product
from zoneinfo import ZoneInfo

from scheduling.core import units
from scheduling.core.errors import excerpt
from scheduling.dialects import hostlist
from scheduling.importing import gpus, runs
from scheduling.importing.runs import Found, ImportedRun, whole
from scheduling.importing.sources import FileError
from scheduling.indices import IndexSet

FORMAT = (
    "JobID,User,Account,Partition,Submit,Eligible,Start,End,ElapsedRaw,State,ExitCode,AllocCPUS,"
    "AllocTRES,NodeList,Timelimit,TotalCPU,MaxRSS,JobName"
)
_NEEDED = ("JobID", "User", "Start", "End", "State", "AllocCPUS or NCPUS or AllocTRES")
_ID = re.compile(r"(\d{1,18}(?:\+\d{1,4})?)(?:_(\d{1,18})|_\[([^\]]*)\]?)?(\..+)?", re.A)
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
_FREE = {"jobname", "comment", "admincomment", "systemcomment", "constraints", "submitline"}
_FREE |= {"workdir", "wckey", "extra", "stdin", "stdout", "stderr", "licenses"}
_SHAPES = {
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
_MAX_READINGS = 20_000
Row = dict[str, str]


def read(lines: Iterable[str], zone: ZoneInfo) -> Iterator[Found]:
    """A job is held back until its steps, which follow it, have told of its memory."""
    headings: list[str] = []
    held: tuple[int, ImportedRun, str] | None = None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        cells = line.strip().split("|")
        words = [cell.strip().lower() for cell in cells]
        if not headings or {"jobid", "user", "state"} <= set(words):  # Files may have been joined.
            headings = _headings(words, number)
            continue
        try:
            row = _row(headings, cells)
            if not (job := _ID.fullmatch(row["jobid"])):
                raise ValueError(f"JobID is {excerpt(row['jobid']) or 'empty'}, not a job's id")
            if job[4]:
                if held and row["jobid"].startswith(f"{held[2]}."):
                    peak = runs.size(row.get("maxrss", ""))
                    held[1].peak_mem_bytes = max(held[1].peak_mem_bytes, peak)
                yield number, "steps, which are part of their jobs"
                continue
            if held:
                yield held[:2]
                held = None
            if isinstance(found := _run(row, job, zone), ImportedRun):
                held = number, found, row["jobid"]
            else:
                yield number, found
        except ValueError as error:
            yield number, error
    if held:
        yield held[:2]


def _headings(words: list[str], number: int) -> list[str]:
    lacking = [name for name in _NEEDED if not set(name.lower().split(" or ")) & set(words)]
    if lacking:
        why = f"the headings lack {', '.join(lacking)}"
        why = "it has no headings between | marks" if len(lacking) == len(_NEEDED) else why
        raise FileError(f"{why}; use sacct --parsable2 --format={FORMAT}", number)
    return words


def _row(headings: list[str], cells: list[str]) -> Row:
    """Surplus cells go to the free-text columns, in the one way that leaves the others sound."""
    if not (surplus := len(cells) - len(headings)):
        return {heading: cell.strip() for heading, cell in zip(headings, cells, strict=True)}
    free = sorted((h for h in headings if h in _FREE), key=lambda heading: heading != "jobname")
    if surplus < 0 or not free:
        raise ValueError(f"it has {len(cells)} fields, and the headings have {len(headings)}")
    readings: dict[tuple[str, ...], Row] = {}
    is_small = math.comb(surplus + len(free) - 1, surplus) <= _MAX_READINGS
    for takers in combinations_with_replacement(free, surplus) if is_small else ():
        row, at = {}, 0
        for heading in headings:
            width = 1 + takers.count(heading)
            row[heading], at = "|".join(cells[at : at + width]).strip(), at + width
            if heading in _SHAPES and not _SHAPES[heading].fullmatch(row[heading]):
                break
        else:
            readings.setdefault(tuple(row.get(heading, "") for heading in _SHAPES), row)
    if len(readings) != 1:
        raise ValueError(
            "a | in its text leaves its fields unclear; export JobName as the last column, and "
            "no other free text"
        )
    return readings.popitem()[1]


def _moments(text: str, what: str, zone: ZoneInfo) -> list[float]:
    """Two in the hour that a change of clocks repeats."""
    if text in _NO_TIME:
        return []
    if text.isdecimal():
        return [whole(text, what)]
    try:
        if not _TIME.fullmatch(text):
            raise ValueError
        local = datetime.fromisoformat(text).replace(tzinfo=zone)
    except ValueError:
        why = "not a time such as 2024-03-01T14:30:00; export with SLURM_TIME_FORMAT=%s"
        raise ValueError(f"{what} is {excerpt(text)}, {why}") from None
    first, second = local.timestamp(), local.replace(fold=1).timestamp()
    if second < first:
        raise ValueError(f"{what} is {text}, which clocks in {zone} skip; is that the time zone?")
    return sorted({first, second})


def _resources(text: str) -> dict[str, str]:
    return dict(part.strip().lower().partition("=")[::2] for part in text.split(",") if part)


def _generic_resources(text: str) -> dict[str, str]:
    """AllocGRES and ReqGRES, which Slurm had before 20.11, in the form of TRES."""
    found: dict[str, str] = {}
    for part in re.sub(r"\(.*?\)", "", text.lower()).split(","):
        part = re.sub(r"\A(per_\w+:)?(gres[:/])?", "", part.strip())
        name, _, number = part.replace("=", ":").rpartition(":")
        name, number = (name, number) if name and number.isdecimal() else (part, "1")
        if name:  # Some releases write a hash in the place of "gpu".
            found[f"gres/{'gpu' if name == _GPU_HASH else name}"] = number
    return found


def _gpus(granted: dict[str, str]) -> int:
    """A count by type repeats a part of the whole count, if that is there."""
    if "gres/gpu" in granted:
        return whole(granted["gres/gpu"], "gres/gpu")
    by_type = sum(whole(count, name) for name, count in granted.items() if name[:9] == "gres/gpu:")
    return by_type or gpus.count((n.removeprefix("gres/"), v) for n, v in granted.items())


def _size(run: ImportedRun, row: Row) -> None:
    """What was held outranks what was asked for."""
    held, asked = _resources(row.get("alloctres", "")), _resources(row.get("reqtres", ""))
    cores = held.get("cpu") or row.get("alloccpus") or row.get("ncpus")
    run.ncpus = whole(cores or asked.get("cpu") or "0", "the number of cores")
    if not cores:
        run.doubts += ["Runs with no count of the cores that they held, charged for their request"]
    run.mem_bytes = runs.size(held.get("mem") or asked.get("mem", ""), bare=units.MB)
    held_generic = _generic_resources(row.get("allocgres", ""))
    asked_generic = _generic_resources(row.get("reqgres", ""))
    # A site that does not track GPUs as TRES has them only in the older columns.
    run.ngpus = _gpus(held) or _gpus(held_generic) or (0 if held else _gpus(asked))
    if not run.ngpus and "allocgres" not in row:
        is_for_job = row.get("reqgres", "").lower().startswith("per_job")
        nodes = held.get("node") or row.get("allocnodes") or row.get("nnodes") or ""
        count = int(nodes) if nodes.isdecimal() else len(_hosts(row.get("nodelist", ""))) or 1
        run.ngpus = _gpus(asked_generic) * (1 if is_for_job else count)
    every = (*held.items(), *asked.items(), *held_generic.items(), *asked_generic.items())
    run.doubts += gpus.doubts(every, run.ngpus)


def _run(row: Row, job: re.Match[str], zone: ZoneInfo) -> ImportedRun | str:
    state = row["state"].partition(" ")[0].upper()
    if not (ends := _moments(row["end"], "End", zone)) or state in ("RUNNING", "SUSPENDED"):
        return "jobs that had not finished"
    if state not in _CAUSES:
        raise ValueError(f"State is {excerpt(state) or 'empty'}, not that of a finished job")
    if "..." in (tasks := (job[2] or job[3] or "").partition("%")[0]):
        raise ValueError("its list of tasks is cut short; export with SLURM_BITSTR_LEN=0")
    run = ImportedRun(job[1], IndexSet.parse(tasks) or None, row["user"], 0, None, ends[0])
    run.name, run.project = row.get("jobname", ""), row.get("account", "")
    run.queue, run.cause = row.get("partition", "").partition(",")[0], _CAUSES[state]
    _size(run, row)
    run.walltime_seconds = runs.limit(row.get("timelimit") or row.get("timelimitraw", ""), bare=60)
    run.cpu_seconds = runs.duration(row.get("totalcpu") or "0", "TotalCPU")
    if fraction := re.search(r"\.\d+\Z", row.get("totalcpu", "")):
        run.cpu_seconds += float(fraction[0])
    nodes = row.get("nodelist", "")
    # Before 22.05, a job that was cancelled as it waited has its end as its start.
    has_nodes = run.ncpus and nodes != "None assigned" and not job[3]
    is_instant = row["start"] == row["end"] and run.cause == "cancelled"
    has_run = has_nodes and not (is_instant and not nodes and not row.get("alloctres"))
    _time(run, row, _moments(row["start"], "Start", zone) if has_run else [], ends, zone)
    if run.started:
        run.hosts = _hosts(nodes)
        _conclude(run, state, row.get("exitcode") or "0:0")
    elif run.cause in ("exit", "requeue"):
        run.cause = "cancelled" if run.cause == "requeue" else "launch"
    run.ncpus = max(run.ncpus, 1)
    # With its times as written too, so that a repeat under another time zone doubles nothing.
    run.marks = (f"{int(run.started or 0)} {int(run.ended)}", f"{row['start']}/{row['end']}")
    return run.checked()


def _hosts(text: str) -> list[str]:
    try:
        return hostlist.expand(text)
    except ValueError:  # They are only shown, so a form such as r[1-2]n[1-4] can stay as it is.
        return [excerpt(text)] if text else []


def _time(
    run: ImportedRun, row: Row, starts: list[float], ends: list[float], zone: ZoneInfo
) -> None:
    """Of two readings of a time, the one that agrees with the job's length and its submission."""
    submits = _moments(row.get("submit", ""), "Submit", zone) or [0]
    if starts:
        paused = runs.duration(row.get("suspended") or "0", "Suspended")
        given = row.get("elapsedraw") or row.get("elapsed")
        elapsed = runs.duration(given, "Elapsed") if given else None

        def misfit(start: float, end: float) -> tuple[bool, bool, float]:
            error = 0 if elapsed is None else abs(end - start - paused - elapsed)
            return end < start, start < submits[0], error

        best, *others = sorted(product(starts, ends), key=lambda pair: misfit(*pair))
        run.started, run.ended = best
        run.seconds = max(best[1] - best[0] - paused, 0) if elapsed is None else elapsed
        if others and elapsed is None and misfit(*others[0]) == misfit(*best):
            why = "so its length is unclear; export ElapsedRaw too"
            raise ValueError(f"it starts or ends in an hour that clocks in {zone} repeat, {why}")
        if others and misfit(*others[0]) == misfit(*best):
            run.doubts += ["Runs in an hour that the clocks repeat, put in the first of the two"]
        elif run.seconds - (best[1] - best[0]) > 60:
            run.doubts += [f"Runs that are longer than their times in {zone} allow"]
    run.submitted = submits[0]
    eligible = _moments(row.get("eligible", ""), "Eligible", zone)
    run.eligible = eligible[0] if eligible and eligible[0] <= (run.started or 0) else None


def _conclude(run: ImportedRun, state: str, text: str) -> None:
    code, _, signal = text.partition(":")
    run.exit_code, number = runs.status(code, "ExitCode"), runs.status(signal or "0", "ExitCode")
    if 0 < number <= 64:
        run.exit_code, run.signal = None, number
    if state == "FAILED" and not run.exit_code:
        run.exit_code, run.cause = None, "signal" if run.signal else "exit"
    elif state == "COMPLETED":
        run.exit_code, run.signal = 0, None
