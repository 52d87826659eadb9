"""PBS's `-l`: select statements, Torque's `nodes`, and the resources of the whole job."""

import re
from collections.abc import Callable
from functools import partial

from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import Chunk, JobSpec, Submission
from scheduling.dialects import values
from scheduling.dialects.base import Aliases
from scheduling.dialects.options import GivenOption

MAX_CHUNK_KINDS = 1000

RESOURCES = {
    "select": "Chunks: `N:ncpus=:mem=:ngpus=:mpiprocs=:ompthreads=:host=`, kinds joined by `+`.",
    "place": "`free`, `pack` (one node) or `scatter` (a node each); `excl`; `group=RESOURCE`.",
    "walltime": "The longest that the job may run: `[[H:]M:]S` or `D-H:M:S`.",
    "ncpus": "Cores, in one chunk.",
    "mem": "Memory for the whole job. A number alone is bytes.",
    "ngpus": "GPUs for the whole job.",
    "mpiprocs": "Lines in `PBS_NODEFILE` for each chunk.",
    "ompthreads": "`OMP_NUM_THREADS`; by default the chunk's cores.",
    "nodes": "Torque's: `N:ppn=P:gpus=G:feature`, or a node's name in place of N.",
    "procs": "Torque's: that many cores, anywhere.",
    "feature": "Torque's: a feature that the nodes must have.",
    "pmem": "Memory for each core.",
    "vmem": "The memory limit, if the job gives no `mem`.",
    "pvmem": "Address space for each process.",
    "cput": "CPU time for each process.",
    "pcput": "The same as `cput`.",
    "file": "The largest file that a process may write.",
    "host": "The node to run on.",
    "arch": "The nodes' architecture, such as `x86_64`.",
    "scratch": "Scratch space for the whole job; in `select`, for each chunk.",
}
_SYNONYMS = {"gpus": "ngpus", "vnode": "host", "ppn": "ncpus"}
_ONLY_WITHOUT_SELECT = ("ncpus", "mem", "mpiprocs", "ompthreads", "host", "procs")
_PROCESS_LIMITS: dict[str, tuple[str, Callable[[str], int]]] = {
    "pvmem": ("AS", units.parse_size),
    "file": ("FSIZE", units.parse_size),
    "cput": ("CPU", units.parse_duration),
    "pcput": ("CPU", units.parse_duration),
}
# Within `select`, a colon starts a resource only if a name and `=` follow: times have colons.
_COLON = re.compile(r":(?=[A-Za-z_][\w.-]*=)")


def _memory(text: str) -> int:
    if (size := units.parse_size(text)) < units.MB:
        raise ValueError("a job needs 1MB at least; a size without a unit is in bytes")
    return size


_IN_CHUNK: dict[str, tuple[str, Callable[[str], object]]] = {
    "ncpus": ("ncpus", units.parse_count),
    "mem": ("mem_bytes", _memory),
    "ngpus": ("ngpus", partial(units.parse_count, least=0)),
    "mpiprocs": ("mpiprocs", partial(units.parse_count, least=0, most=100_000)),
    "ompthreads": ("ompthreads", units.parse_count),
    "host": ("host", values.word),
}


def apply(requests: list[GivenOption], submission: Submission, aliases: Aliases) -> None:
    """Among directives the first value of a resource wins; on the command line, the last."""
    wanted: dict[str, tuple[str, GivenOption]] = {}
    for given in requests:
        with given.quoted_in_errors(ErrorCode.RESOURCE_VALUE):
            for name, text in pairs(given.text, aliases):
                if not (given.line and name in wanted):
                    wanted[name] = (text, given)
    _check_forms(wanted)
    shapes_first = sorted(wanted, key=lambda name: name not in ("select", "nodes", "procs"))
    for name in shapes_first:
        text, given = wanted[name]
        if name in ("vmem", "pmem") and "mem" in wanted:
            submission.warnings.append(f"-l {name} has no effect: mem limits the job's memory")
            continue
        if name == "cput":
            submission.warnings.append("-l cput limits each process, and not the sum of them all")
        with given.quoted_in_errors(ErrorCode.RESOURCE_VALUE):
            _named(name, _set, submission.spec, name, text, aliases)


def _named(name: str, action: Callable[..., object], *arguments: object) -> None:
    try:
        action(*arguments)
    except ValueError as error:
        raise ValueError(f"{excerpt(name)}: {error}" if name != "select" else error) from None


def _pair(text: str, aliases: Aliases) -> tuple[str, str]:
    name, equals, value = text.strip().partition("=")
    if not re.fullmatch(r"[A-Za-z_][\w.-]{0,63}", name, re.A) or not equals or not value:
        raise ValueError(f"expected resource=value, with no blanks, at '{excerpt(text)}'")
    name = aliases.get(name.lower(), name.lower())
    return _SYNONYMS.get(name, name), value


def pairs(text: str, aliases: Aliases) -> list[tuple[str, str]]:
    listed = []
    for item in text.removesuffix(",").split(","):
        name, value = _pair(item, aliases)
        if name in ("select", "nodes"):
            # Job-wide resources are often written into these, and can mean only one thing.
            job_wide = "walltime|place" + ("|mem|pmem|vmem" if name == "nodes" else "")
            inside = re.compile(rf":((?:{job_wide})=.*?)(?={_COLON.pattern}|\+|\Z)", re.I)
            listed += [_pair(found, aliases) for found in inside.findall(value)]
            listed.append((name, inside.sub("", value)))
        elif name == "place":
            listed.append((name, value))
        else:
            listed += [_pair(part, aliases) for part in _COLON.split(item)]
    return listed


def _check_forms(wanted: dict[str, tuple[str, GivenOption]]) -> None:
    for name in ("nodes", *_ONLY_WITHOUT_SELECT) if "select" in wanted else ():
        if name in wanted:
            error_code = (
                ErrorCode.SELECT_WITH_NODES if name == "nodes" else ErrorCode.SELECT_WITH_RESOURCE
            )
            fix = "use one or the other" if name == "nodes" else f"write select=1:{name}=..."
            with wanted[name][1].quoted_in_errors():
                raise RequestError(error_code, f"{name} cannot be used beside select; {fix}", name)


def _set(spec: JobSpec, name: str, text: str, aliases: Aliases) -> None:
    if name in ("select", "nodes", "procs"):
        _set_shape(spec, name, text, aliases)
    elif name == "place":
        _set_place(spec, text)
    elif name == "walltime":
        spec.walltime_seconds = units.parse_duration(text)
        if not spec.walltime_seconds:
            raise ValueError("it must be a second at least")
    elif name in ("mem", "vmem", "pmem"):
        spec.clear_memory()
        setattr(spec, "mem_per_cpu_bytes" if name == "pmem" else "mem_per_job_bytes", _memory(text))
    elif name == "ngpus":
        spec.clear_gpus()
        spec.gpus_per_job = units.parse_count(text, 0)
    elif name == "ncpus" and spec.chunk_count > 1:
        if units.parse_count(text) != spec.total_cpus:
            raise ValueError("the job has several chunks; state its size with select")
    elif name in _IN_CHUNK:
        for chunk in spec.chunks:
            setattr(chunk, _IN_CHUNK[name][0], _IN_CHUNK[name][1](text))
    elif name in _PROCESS_LIMITS:
        limit, parse = _PROCESS_LIMITS[name]
        spec.process_limits[limit] = (parse(text), parse(text))
    elif name == "feature":
        spec.features = [values.word(text).split(":")]
    elif name == "arch":
        spec.arch = values.word(text)
    else:
        spec.job_resources[name] = values.word(text)


def _set_shape(spec: JobSpec, form: str, text: str, aliases: Aliases) -> None:
    if len(kinds := text.split("+")) > MAX_CHUNK_KINDS:
        raise ValueError(f"a job may have {MAX_CHUNK_KINDS} kinds of chunk at most")
    if form == "select":
        chunks = [_select_chunk(kind, spec, aliases) for kind in kinds]
    elif form == "nodes":
        chunks = [_torque_chunk(kind, spec, aliases) for kind in kinds]
    else:
        chunks = [Chunk(units.parse_count(text), ncpus=1)]
    if any(chunk.mem_bytes for chunk in chunks):
        spec.clear_memory()
    if any(chunk.ngpus for chunk in chunks):
        spec.clear_gpus()
    spec.chunks, spec.count_given, spec.slots, spec.parallel_environment = chunks, True, [], ""
    spec.min_nodes, spec.max_nodes, spec.chunks_per_node = 1, None, None


def _fill(chunk: Chunk, name: str, value: str) -> None:
    if name in _IN_CHUNK:
        setattr(chunk, _IN_CHUNK[name][0], _IN_CHUNK[name][1](value))
    elif name == "vmem":
        chunk.mem_bytes = chunk.mem_bytes or _memory(value)
    else:
        chunk.resources[name] = values.word(value)


def _select_chunk(text: str, spec: JobSpec, aliases: Aliases) -> Chunk:
    chunk, parts = Chunk(), text.split(":")
    if "=" not in parts[0]:
        try:
            chunk.count = units.parse_count(parts.pop(0))
        except ValueError as error:
            raise ValueError(f"the number of chunks: {error}") from None
    for name, value in (_pair(part, aliases) for part in parts):
        if name == "arch":
            spec.arch = values.word(value)
        else:
            _named(name, _fill, chunk, name, value)
    return chunk


def _torque_chunk(text: str, spec: JobSpec, aliases: Aliases) -> Chunk:
    first, *parts = text.split(":")
    if re.fullmatch(r"[A-Za-z][\w.-]*", first, re.A):
        chunk = Chunk(host=first)
    else:
        chunk = Chunk(units.parse_count(first))
    for part in parts:
        if "=" in part:
            _named(part.partition("=")[0], _fill, chunk, *_pair(part, aliases))
        else:
            spec.features = [[*(spec.features[0] if spec.features else ()), values.word(part)]]
    chunk.ncpus = chunk.mpiprocs = chunk.ncpus or 1
    return chunk


def _set_place(spec: JobSpec, text: str) -> None:
    spec.place, spec.exclusive, spec.place_group = "", False, ""
    for part in text.lower().split(":"):
        if part in ("free", "pack", "scatter", "vscatter"):
            spec.place = "free" if part == "free" else "pack" if part == "pack" else "scatter"
        elif part in ("excl", "exclhost", "shared"):
            spec.exclusive = part != "shared"
        elif part.startswith("group="):
            spec.place_group = values.word(part.removeprefix("group="))
        else:
            raise ValueError("expected free, pack or scatter, then :excl or :shared if wanted")
