"""Grid Engine's accounting file: see accounting(5)."""

import re
from collections.abc import Iterable, Iterator
from zoneinfo import ZoneInfo

from scheduling.core import units
from scheduling.core.errors import excerpt
from scheduling.importing import gpus, runs
from scheduling.importing.runs import Found, ImportedRun, whole
from scheduling.indices import IndexSet

_NUMBER = r"[0-9]{1,20}(?:\.[0-9]*)?"
# After the first 39 fields: the category, which may have colons, iow, pe_taskid and maxvmem.
_TAIL = re.compile(rf"(.*?):({_NUMBER}):(NONE|[0-9]+\.[\w.-]+):({_NUMBER})(?::|\Z)")
_RUN_AGAIN = (24, 25)  # Of `failed`: migrating, and rescheduling.
_LIMIT, _AFTER_JOB = 37, 100


def read(lines: Iterable[str], zone: ZoneInfo) -> Iterator[Found]:
    return runs.each_line(lines, _run)


def _amount(text: str, what: str) -> float:
    if not re.fullmatch(_NUMBER, text):
        raise ValueError(f"{what} is {excerpt(text) or 'empty'}, not a number")
    return float(text)


def _moment(text: str, what: str) -> float:
    """Univa and Altair write milliseconds."""
    stamp = whole(text, what)
    return stamp / 1000 if stamp > 10**11 else stamp


def _named(text: str) -> str:
    return "" if text in ("NONE", "UNKNOWN") else text


def _run(line: str) -> ImportedRun | str:
    if line.startswith("{"):
        raise ValueError("it is JSON; only the format with colons is read")
    fields = line.split(":", 39)
    if len(fields) < 40 or not (tail := _TAIL.match(fields[39])):
        raise ValueError("it is not a whole record of Grid Engine's accounting file")
    category, iow, pe_task, vmem = tail.groups()
    submitted = _moment(fields[8], "submission_time")
    started, ended = _moment(fields[9], "start_time"), _moment(fields[10], "end_time")
    if not (submitted or started or ended):
        return "failed starts with no time recorded"
    places = {"ru_wallclock": 13, "ru_utime": 14, "ru_stime": 15, "cpu": 36, "mem": 37, "io": 38}
    sums = [*(_amount(fields[n], what) for what, n in places.items()), float(iow)]
    index = 0 if fields[35] == "-1" else whole(fields[35], "task_number")
    asked = dict(re.findall(r"[ ,]([\w.-]+)=([^ ,]+)", category))
    slots = whole(fields[34], "slots")
    run = ImportedRun(
        original_id=str(whole(fields[5], "job_number")),
        indices=IndexSet.of(index) if index else None,
        user=fields[3],
        submitted=submitted,
        started=started or None,
        ended=ended or started or submitted,
        name=fields[4],
        project=_named(fields[31]),
        label=fields[6],
        queue=_named(fields[0]),
        seconds=sums[0] if started else 0,
        ncpus=max(slots, 1),
        ngpus=gpus.count(asked.items()),
        mem_bytes=runs.size(asked.get("h_vmem", "")) * slots,
        walltime_seconds=runs.limit(asked.get("h_rt", "")),
        hosts=[fields[1]] if _named(fields[1]) else [],
        parallel_environment=_named(fields[33]),
        cpu_seconds=sums[3],
        peak_mem_bytes=runs.size(fields[16], bare=units.KB),
        peak_vmem_bytes=runs.size(vmem),
        sums=sums,
        is_part=bool(_named(pe_task)),
        marks=(":".join((fields[1], *fields[8:12], pe_task)),),
    )
    run.doubts += [] if run.is_part else gpus.doubts(asked.items(), run.ngpus)
    if run.ngpus and slots > 1 and not run.is_part:
        run.doubts += ["Parallel runs whose GPUs are taken as the job's, and not as each slot's"]
    _conclude(run, whole(fields[11], "failed"), runs.status(fields[12], "exit_status"))
    return run.checked()


def _conclude(run: ImportedRun, failed: int, status: int) -> None:
    if not run.started:
        run.cause = "launch"
        return
    if failed and 128 < status <= 128 + 64:
        run.signal, run.cause = status - 128, "signal"
    else:
        run.exit_code = status
    if failed in _RUN_AGAIN:
        run.cause = "requeue"
    elif failed in (_LIMIT, _AFTER_JOB) and run.seconds >= (run.walltime_seconds or float("inf")):
        run.cause = "walltime"
    elif failed and not status:
        run.cause = "lost"
