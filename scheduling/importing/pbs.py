"""The accounting logs of PBS and Torque: `time;type;id;key=value ...`.

An E record is a job's last run, and an R record an earlier one.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from zoneinfo import ZoneInfo

from scheduling.core.errors import excerpt
from scheduling.importing import gpus, runs
from scheduling.importing.runs import Found, ImportedRun, whole
from scheduling.indices import IndexSet

_RECORD = re.compile(r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d(?:\.\d+)?;([A-Za-z]);([^;]*);?(.*)", re.A)
_ID = re.compile(r"(\d{1,18})(?:\[(\d{0,18})\]|-(\d{1,18}))?(?:[.@].*)?", re.A)
_PAIR = re.compile(r"""(?<!\S)([\w.-]+)=(?:"([^"]*)"(?!\S)|'([^']*)'(?!\S)|(\S*))""")
_PBS_ENDS = {-26: "memory", -27: "memory", -29: "walltime"}
_TORQUE_ENDS = {-10: "memory", -11: "walltime"}
_DELETED = 271  # SIGTERM, which Torque sends at the end of the walltime too.


def read(lines: Iterable[str], zone: ZoneInfo) -> Iterator[Found]:
    return runs.each_line(lines, _run)


def _run(line: str) -> ImportedRun | str:
    if not (record := _RECORD.fullmatch(line)):
        raise ValueError("it is not a record of a PBS accounting log")
    kind, job, message = record.groups()
    if kind not in "ER":
        return "records other than E and R"
    if not (parts := _ID.fullmatch(job)):
        raise ValueError(f"{excerpt(job)} is not a job's id")
    if parts[2] == "":
        return "records of whole arrays, whose tasks have their own"
    facts: dict[str, str] = {}
    for key, *values in _PAIR.findall(message):
        facts.setdefault(key, "".join(values))
    if kind == "R" and not {"start", "end"} <= facts.keys():
        return "R records that give no run"
    index, project = parts[2] or parts[3], facts.get("project", "")
    submitted = whole(facts.get("ctime") or facts.get("qtime") or "0", "ctime")
    started, ended = whole(facts.get("start", "0"), "start"), whole(facts.get("end", ""), "end")
    run = ImportedRun(
        original_id=str(int(parts[1])),
        indices=IndexSet.of(int(index)) if index else None,
        user=facts.get("user", ""),
        submitted=submitted,
        started=started or None,
        ended=ended,
        name=facts.get("jobname", ""),
        project=project.removeprefix("_pbs_project_default") or facts.get("account", ""),
        queue=facts.get("queue", ""),
        eligible=whole(facts.get("etime", "0"), "etime") or None,
        walltime_seconds=runs.limit(facts.get("Resource_List.walltime", "")),
        cpu_seconds=runs.duration(facts.get("resources_used.cput", "0"), "cput"),
        peak_mem_bytes=runs.size(facts.get("resources_used.mem", "")),
        peak_vmem_bytes=runs.size(facts.get("resources_used.vmem", "")),
        marks=(started or submitted,),  # A run may have two R records, or an R and an E.
    )
    if started:
        run.seconds = max(ended - started, 0)
        if used := facts.get("resources_used.walltime"):
            seconds = runs.duration(used, "resources_used.walltime")
            # After a restart from a checkpoint, it includes the earlier runs.
            is_rerun = facts.get("run_count", facts.get("start_count", "1")) != "1"
            run.seconds = min(seconds, run.seconds) if is_rerun else seconds
    _size(run, facts)
    _conclude(run, kind, facts)
    return run.checked()


def _slots(text: str) -> int:
    """After a host's slash: PBS's `0*4`, or Torque's `0` or `0-3,8`."""
    if "*" in text:
        return whole(text.partition("*")[2], "a count in exec_host")
    try:
        return len(IndexSet.parse(text or "0"))
    except ValueError:
        raise ValueError(f"exec_host has {excerpt(text)} for a host's cores") from None


def _chunks(text: str) -> Iterator[tuple[str, str]]:
    """The resources of `select` or `nodes`, each count multiplied by that of its chunks."""
    for chunk in filter(None, text.partition("#")[0].split("+")):
        first = chunk.partition(":")[0]
        copies = int(first) if re.fullmatch(r"[0-9]{1,9}", first) else 1
        for name, equals, value in (part.partition("=") for part in chunk.split(":")):
            if re.fullmatch(r"[0-9]{1,9}", value):
                yield name, str(copies * int(value))
            elif equals or name != first:  # A bare word is a property of Torque's nodes.
                yield name, value or "property"


def _size(run: ImportedRun, facts: dict[str, str]) -> None:
    """What was held outranks what was asked for."""
    held = re.findall(r":([\w.-]+)=([^:+)]*)", facts.get("exec_vnode", ""))
    prefix = "resource_list."
    asked = {k[len(prefix) :].lower(): v for k, v in facts.items() if k.lower().startswith(prefix)}
    places = [part.partition("/") for part in facts.get("exec_host", "").split("+") if part]
    run.hosts = list(dict.fromkeys(host for host, _, _ in places))
    slots = sum(_slots(cores) for _, _, cores in places)
    wanted = whole(asked.get("ncpus", "0"), "Resource_List.ncpus")
    # A host that is named once, with no count, may stand for any number of cores.
    is_counted = len(places) > len(run.hosts) or any(re.search("[*,-]", p[2]) for p in places)
    cores = sum(whole(count, "ncpus in exec_vnode") for name, count in held if name == "ncpus")
    run.ncpus = cores or max(slots, 0 if is_counted else wanted, 1)
    memory = sum(runs.size(value) for name, value in held if name == "mem")
    run.mem_bytes = memory or runs.size(asked.get("mem", ""))

    devices = facts.get("exec_gpus", "").split("+")
    named = sum(_slots(device.partition("/")[2]) for device in devices if device)
    in_chunks = [
        [*_chunks(asked.get(key, ""))] for key in ("select", "nodes", "neednodes", "nodect")
    ]
    generic = re.findall(r"([A-Za-z_]\w*)(?:[:=+]([0-9]+))?", asked.get("gres", ""))
    requests = [[*asked.items()], *in_chunks, [(name, count or "1") for name, count in generic]]
    run.ngpus = gpus.count(held) or named or next(filter(None, map(gpus.count, requests)), 0)
    run.doubts += gpus.doubts(chain(held, *requests), run.ngpus)


def _conclude(run: ImportedRun, kind: str, facts: dict[str, str]) -> None:
    if kind == "R" or not run.started:
        run.cause = "requeue" if run.started else "cancelled"
        return
    status = runs.status(facts.get("Exit_status", ""), "Exit_status")
    if status < 0:
        ends = _TORQUE_ENDS if "owner" in facts else _PBS_ENDS  # Only Torque writes an owner.
        run.cause = ends.get(status, "lost" if run.seconds else "launch")
    elif 256 < status <= 256 + 64:
        run.signal, run.cause = status - 256, "signal"
        if status == _DELETED:
            is_late = run.walltime_seconds and run.seconds >= run.walltime_seconds
            run.cause = "walltime" if is_late else "cancelled"
    else:
        run.exit_code = status
