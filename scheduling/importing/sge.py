"""Reading Grid Engine's accounting file, whose format is in accounting(5)."""

import re
from collections.abc import Iterable, Iterator
from zoneinfo import ZoneInfo

from scheduling.core import units
from scheduling.core.errors import excerpt
from scheduling.importing import gpus, runs
from scheduling.importing.runs import SGE_SUMS, ImportedRun, ParsedLine, parse_whole_number
from scheduling.indices import IndexSet

_NUMBER = r"[0-9]{1,20}(?:\.[0-9]*)?"
# After the first 39 fields: the category, which may have colons, iow, pe_taskid and maxvmem.
_TAIL = re.compile(rf"(.*?):({_NUMBER}):(NONE|[0-9]+\.[\w.-]+):({_NUMBER})(?::|\Z)")
# The first 39 fields of a record, in order.
_FIELDS = (
    *("qname", "hostname", "group", "owner", "job_name", "job_number", "account", "priority"),
    *("submission_time", "start_time", "end_time", "failed", "exit_status", "ru_wallclock"),
    *("ru_utime", "ru_stime", "ru_maxrss", "ru_ixrss", "ru_ismrss", "ru_idrss", "ru_isrss"),
    *("ru_minflt", "ru_majflt", "ru_nswap", "ru_inblock", "ru_oublock", "ru_msgsnd", "ru_msgrcv"),
    *("ru_nsignals", "ru_nvcsw", "ru_nivcsw", "project", "department", "granted_pe", "slots"),
    *("task_number", "cpu", "mem", "io"),
)
# With pe_taskid, these identify a record within its task. Stored keys depend on them.
_IDENTITY_FIELDS = ("hostname", "submission_time", "start_time", "end_time", "failed")
# Values of the field `failed`.
_RUN_AGAIN = (24, 25)  # Migrating, and rescheduling.
_LIMIT = 37
_AFTER_JOB = 100


def read(lines: Iterable[str], zone: ZoneInfo) -> Iterator[ParsedLine]:
    """Parse the file. Its times are seconds since 1970, so `zone` is not needed."""
    return runs.parse_lines(lines, _parse_record)


def _parse_number(text: str, what: str) -> float:
    if not re.fullmatch(_NUMBER, text):
        raise ValueError(f"{what} is {excerpt(text) or 'empty'}, not a number")
    return float(text)


def _parse_time(text: str, what: str) -> float:
    """Return a time in seconds since 1970. Univa and Altair write milliseconds."""
    stamp = parse_whole_number(text, what)
    return stamp / 1000 if stamp > 10**11 else stamp


def _name_or_empty(text: str) -> str:
    return "" if text in ("NONE", "UNKNOWN") else text


def _parse_record(line: str) -> ImportedRun | str:
    """Return the run that a line records, or the reason for skipping the line."""
    if line.startswith("{"):
        raise ValueError("it is JSON; only the format with colons is read")
    *values, rest = line.split(":", len(_FIELDS))
    if len(values) < len(_FIELDS) or not (tail := _TAIL.match(rest)):
        raise ValueError("it is not a whole record of Grid Engine's accounting file")
    fields = dict(zip(_FIELDS, values, strict=True))
    category, fields["iow"], pe_task, vmem = tail.groups()
    submitted = _parse_time(fields["submission_time"], "submission_time")
    started = _parse_time(fields["start_time"], "start_time")
    ended = _parse_time(fields["end_time"], "end_time")
    if not (submitted or started or ended):
        return "failed starts with no time recorded"
    sums = {name: _parse_number(fields[name], name) for name in SGE_SUMS}
    index = (
        0
        if fields["task_number"] == "-1"
        else parse_whole_number(fields["task_number"], "task_number")
    )
    requested = dict(re.findall(r"[ ,]([\w.-]+)=([^ ,]+)", category))
    slots = parse_whole_number(fields["slots"], "slots")
    run = ImportedRun(
        original_id=str(parse_whole_number(fields["job_number"], "job_number")),
        indices=IndexSet.of(index) if index else None,
        user=fields["owner"],
        submitted=submitted,
        started=started or None,
        ended=ended or started or submitted,
        name=fields["job_name"],
        project=_name_or_empty(fields["project"]),
        label=fields["account"],
        queue=_name_or_empty(fields["qname"]),
        seconds=sums["ru_wallclock"] if started else 0,
        ncpus=max(slots, 1),
        ngpus=gpus.count(requested.items()),
        mem_bytes=runs.parse_size_or_zero(requested.get("h_vmem", "")) * slots,
        walltime_seconds=runs.parse_time_limit(requested.get("h_rt", "")),
        hosts=[fields["hostname"]] if _name_or_empty(fields["hostname"]) else [],
        parallel_environment=_name_or_empty(fields["granted_pe"]),
        cpu_seconds=sums["cpu"],
        peak_mem_bytes=runs.parse_size_or_zero(fields["ru_maxrss"], default_unit=units.KB),
        peak_vmem_bytes=runs.parse_size_or_zero(vmem),
        sums=list(sums.values()),
        is_part=bool(_name_or_empty(pe_task)),
        identity_marks=(":".join([*(fields[name] for name in _IDENTITY_FIELDS), pe_task]),),
    )
    if not run.is_part:
        run.warnings += gpus.uncounted_warnings(requested.items(), run.ngpus)
        if run.ngpus and slots > 1:
            run.warnings.append(
                "Parallel runs whose GPUs are taken as the job's, and not as each slot's"
            )
    failed = parse_whole_number(fields["failed"], "failed")
    _read_outcome(run, failed, runs.parse_exit_status(fields["exit_status"], "exit_status"))
    return run.validated()


def _read_outcome(run: ImportedRun, failed: int, status: int) -> None:
    """Set the cause of the run's end, with its exit code or signal."""
    if not run.started:
        run.cause = "launch"
        return
    if failed and 128 < status <= 128 + 64:
        run.signal = status - 128
        run.cause = "signal"
    else:
        run.exit_code = status
    if failed in _RUN_AGAIN:
        run.cause = "requeue"
    elif failed in (_LIMIT, _AFTER_JOB) and run.seconds >= (run.walltime_seconds or float("inf")):
        run.cause = "walltime"
    elif failed and not status:
        run.cause = "lost"
