"""Reading the accounting logs of PBS and Torque, whose lines are `time;type;id;key=value ...`.

An E record is a job's last run, and an R record an earlier one.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from zoneinfo import ZoneInfo

from scheduling.core.errors import excerpt
from scheduling.importing import gpus, runs
from scheduling.importing.runs import ImportedRun, ParsedLine, parse_whole_number
from scheduling.indices import IndexSet

_RECORD = re.compile(r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d(?:\.\d+)?;([A-Za-z]);([^;]*);?(.*)", re.A)
_ID = re.compile(r"(\d{1,18})(?:\[(\d{0,18})\]|-(\d{1,18}))?(?:[.@].*)?", re.A)
_PAIR = re.compile(r"""(?<!\S)([\w.-]+)=(?:"([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S*))""")
_PBS_CAUSES = {-26: "memory", -27: "memory", -29: "walltime"}
_TORQUE_CAUSES = {-10: "memory", -11: "walltime"}
_SIGTERM_STATUS = 271  # A deleted job has it, but Torque also sends SIGTERM at the walltime's end.


def read(lines: Iterable[str], zone: ZoneInfo) -> Iterator[ParsedLine]:
    """Parse the log. Its times are seconds since 1970, so `zone` is not needed."""
    return runs.parse_lines(lines, _parse_record)


def _parse_record(line: str) -> ImportedRun | str:
    """Return the run that a line records, or the reason for skipping the line."""
    if not (record := _RECORD.fullmatch(line)):
        raise ValueError("it is not a record of a PBS accounting log")
    record_type, job, message = record.groups()
    if record_type not in "ER":
        return "records other than E and R"
    if not (job_id := _ID.fullmatch(job)):
        raise ValueError(f"{excerpt(job)} is not a job's id")
    number, bracketed_index, dashed_index = job_id.groups()
    if bracketed_index == "":
        return "records of whole arrays, whose tasks have their own"
    attributes: dict[str, str] = {}
    for key, *values in _PAIR.findall(message):
        attributes.setdefault(key, "".join(values))
    if record_type == "R" and not {"start", "end"} <= attributes.keys():
        return "R records that give no run"
    index = bracketed_index or dashed_index
    project = attributes.get("project", "")
    submitted = parse_whole_number(
        attributes.get("ctime") or attributes.get("qtime") or "0", "ctime"
    )
    started = parse_whole_number(attributes.get("start", "0"), "start")
    ended = parse_whole_number(attributes.get("end", ""), "end")
    run = ImportedRun(
        original_id=str(int(number)),
        indices=IndexSet.of(int(index)) if index else None,
        user=attributes.get("user", ""),
        submitted=submitted,
        started=started or None,
        ended=ended,
        name=attributes.get("jobname", ""),
        project=project.removeprefix("_pbs_project_default") or attributes.get("account", ""),
        queue=attributes.get("queue", ""),
        eligible=parse_whole_number(attributes.get("etime", "0"), "etime") or None,
        walltime_seconds=runs.parse_time_limit(attributes.get("Resource_List.walltime", "")),
        cpu_seconds=runs.parse_duration(attributes.get("resources_used.cput", "0"), "cput"),
        peak_mem_bytes=runs.parse_size_or_zero(attributes.get("resources_used.mem", "")),
        peak_vmem_bytes=runs.parse_size_or_zero(attributes.get("resources_used.vmem", "")),
        identity_marks=(started or submitted,),  # A run may have two R records, or an R and an E.
    )
    if started:
        run.seconds = max(ended - started, 0)
        if used := attributes.get("resources_used.walltime"):
            seconds = runs.parse_duration(used, "resources_used.walltime")
            # After a restart from a checkpoint, it includes the earlier runs.
            is_rerun = attributes.get("run_count", attributes.get("start_count", "1")) != "1"
            run.seconds = min(seconds, run.seconds) if is_rerun else seconds
    _read_resources(run, attributes)
    _read_outcome(run, record_type, attributes)
    return run.validated()


def _count_slots(text: str) -> int:
    """Count the slots that follow a host's slash: PBS's `0*4`, or Torque's `0` or `0-3,8`."""
    if "*" in text:
        return parse_whole_number(text.partition("*")[2], "a count in exec_host")
    try:
        return len(IndexSet.parse(text or "0"))
    except ValueError:
        raise ValueError(f"exec_host has {excerpt(text)} for a host's cores") from None


def _chunk_resources(text: str) -> Iterator[tuple[str, str]]:
    """Yield the resources of `select` or `nodes`, each multiplied by its number of chunks."""
    for chunk in filter(None, text.partition("#")[0].split("+")):
        first = chunk.partition(":")[0]
        copies = int(first) if re.fullmatch(r"[0-9]{1,9}", first) else 1
        for name, equals, value in (part.partition("=") for part in chunk.split(":")):
            if re.fullmatch(r"[0-9]{1,9}", value):
                yield name, str(copies * int(value))
            elif equals or name != first:  # A bare word is a property of Torque's nodes.
                yield name, value or "property"


def _read_resources(run: ImportedRun, attributes: dict[str, str]) -> None:
    """Set the run's hosts, cores, memory and GPUs, preferring what it held to its request."""
    held = re.findall(r":([\w.-]+)=([^:+)]*)", attributes.get("exec_vnode", ""))
    prefix = "resource_list."
    asked = {
        key.lower().removeprefix(prefix): value
        for key, value in attributes.items()
        if key.lower().startswith(prefix)
    }
    places = [part.partition("/") for part in attributes.get("exec_host", "").split("+") if part]
    run.hosts = list(dict.fromkeys(host for host, _, _ in places))
    slots = sum(_count_slots(cores) for _, _, cores in places)
    wanted = parse_whole_number(asked.get("ncpus", "0"), "Resource_List.ncpus")
    # A host that is named once, with no count, may stand for any number of cores.
    has_ranges = any(re.search("[*,-]", cores) for _, _, cores in places)
    is_counted = len(places) > len(run.hosts) or has_ranges
    cores = sum(
        parse_whole_number(count, "ncpus in exec_vnode") for name, count in held if name == "ncpus"
    )
    run.ncpus = cores or max(slots, 0 if is_counted else wanted, 1)
    memory = sum(runs.parse_size_or_zero(value) for name, value in held if name == "mem")
    run.mem_bytes = memory or runs.parse_size_or_zero(asked.get("mem", ""))

    devices = attributes.get("exec_gpus", "").split("+")
    named = sum(_count_slots(device.partition("/")[2]) for device in devices if device)
    chunk_keys = ("select", "nodes", "neednodes", "nodect")
    in_chunks = [list(_chunk_resources(asked.get(key, ""))) for key in chunk_keys]
    generic = re.findall(r"([A-Za-z_]\w*)(?:[:=+]([0-9]+))?", asked.get("gres", ""))
    requests = [[*asked.items()], *in_chunks, [(name, count or "1") for name, count in generic]]
    run.ngpus = gpus.count(held) or named or next(filter(None, map(gpus.count, requests)), 0)
    run.warnings += gpus.uncounted_warnings(chain(held, *requests), run.ngpus)


def _read_outcome(run: ImportedRun, record_type: str, attributes: dict[str, str]) -> None:
    """Set the cause of the run's end, with its exit code or signal."""
    if record_type == "R" or not run.started:
        run.cause = "requeue" if run.started else "cancelled"
        return
    status = runs.parse_exit_status(attributes.get("Exit_status", ""), "Exit_status")
    if status < 0:
        causes = (
            _TORQUE_CAUSES if "owner" in attributes else _PBS_CAUSES
        )  # Only Torque writes an owner.
        run.cause = causes.get(status, "lost" if run.seconds else "launch")
    elif 256 < status <= 256 + 64:
        run.signal, run.cause = status - 256, "signal"
        if status == _SIGTERM_STATUS:
            is_late = run.walltime_seconds and run.seconds >= run.walltime_seconds
            run.cause = "walltime" if is_late else "cancelled"
    else:
        run.exit_code = status
