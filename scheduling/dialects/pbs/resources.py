"""Parses PBS's `-l`: select statements, Torque's `nodes`, and job-wide resources."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import Chunk, JobSpec, Submission
from scheduling.dialects import values
from scheduling.dialects.base import Aliases
from scheduling.dialects.options import GivenOption

MAX_CHUNK_KINDS = 1000

# The built-in resources, with their descriptions for docs/commands.md.
RESOURCES = {
    "select": "Chunks: `N:ncpus=:mem=:ngpus=:mpiprocs=:ompthreads=:host=`, kinds joined by `+`.",
    "place": "`free`, `pack` (one node) or `scatter` (a node each); `excl`; `group=RESOURCE`.",
    "walltime": "The longest that the job may run: `[[H:]M:]S` or `D-H:M:S`.",
    "ncpus": "Cores, in one chunk.",
    "mem": "Memory for the whole job. A number alone is bytes.",
    "ngpus": "GPUs for the whole job.",
    "gpu_type": "The type of its GPUs, or of a chunk's, such as `a100`. Also `gpu_model`.",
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
    "qos": "The quality of service.",
    "arch": "The nodes' architecture, such as `x86_64`.",
    "scratch": "Scratch space for the whole job; in `select`, for each chunk.",
}
_SYNONYMS = {"gpus": "ngpus", "vnode": "host", "ppn": "ncpus"}
_ONLY_WITHOUT_SELECT = ("ncpus", "mem", "mpiprocs", "ompthreads", "host", "procs")
# For each resource that limits a process: its rlimit, and the parser of its value.
_PROCESS_LIMITS: dict[str, tuple[str, Callable[[str], int]]] = {
    "pvmem": ("AS", units.parse_size),
    "file": ("FSIZE", units.parse_size),
    "cput": ("CPU", units.parse_duration),
    "pcput": ("CPU", units.parse_duration),
}
# Within `select`, a colon starts a resource only if a name and `=` follow: times have colons.
_COLON = re.compile(r":(?=[A-Za-z_][\w.-]*=)")


def _memory(text: str) -> int:
    size = units.parse_size(text)
    if size < units.MB:
        raise ValueError("a job needs 1MB at least; a size without a unit is in bytes")
    return size


# For each resource of a chunk: its field of `Chunk`, and the parser of its value.
_CHUNK_FIELDS: dict[str, tuple[str, Callable[[str], object]]] = {
    "ncpus": ("ncpus", units.parse_count),
    "mem": ("mem_bytes", _memory),
    "ngpus": ("ngpus", lambda text: units.parse_count(text, 0)),
    "mpiprocs": ("mpiprocs", lambda text: units.parse_count(text, 0, 100_000)),
    "ompthreads": ("ompthreads", units.parse_count),
    "host": ("host", values.word),
}


def apply(requests: list[GivenOption], submission: Submission, aliases: Aliases) -> None:
    """Apply each `-l`. A resource's first value wins in directives, and its last elsewhere."""
    requested: dict[str, tuple[str, GivenOption]] = {}
    for given in requests:
        with given.quoted_in_errors(ErrorCode.RESOURCE_VALUE):
            for name, text in pairs(given.text, aliases):
                if not (given.line and name in requested):
                    requested[name] = (text, given)
    _check_select_conflicts(requested)
    shapes_first = sorted(requested, key=lambda name: name not in ("select", "nodes", "procs"))
    for name in shapes_first:
        text, given = requested[name]
        if name in ("vmem", "pmem") and "mem" in requested:
            submission.warnings.append(f"-l {name} has no effect: mem limits the job's memory")
            continue
        if name == "cput":
            submission.warnings.append("-l cput limits each process, and not the sum of them all")
        with given.quoted_in_errors(ErrorCode.RESOURCE_VALUE), _named_in_errors(name):
            _set_resource(submission.spec, name, text, aliases)


@contextmanager
def _named_in_errors(name: str) -> Iterator[None]:
    """Put the resource's name before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        # An error inside a select statement already names the part that is wrong.
        raise ValueError(error if name == "select" else f"{excerpt(name)}: {error}") from None


def _parse_pair(text: str, aliases: Aliases) -> tuple[str, str]:
    """Split `name=value`, and replace an alias or synonym with the resource's usual name."""
    name, equals, value = text.strip().partition("=")
    if not re.fullmatch(r"[A-Za-z_][\w.-]{0,63}", name, re.A) or not equals or not value:
        raise ValueError(f"expected resource=value, with no blanks, at '{excerpt(text)}'")
    name = aliases.get(name.lower(), name.lower())
    return _SYNONYMS.get(name, name), value


def pairs(text: str, aliases: Aliases) -> list[tuple[str, str]]:
    """Split the value of one `-l` into the names and values of its resources."""
    parsed = []
    for item in text.removesuffix(",").split(","):
        if "=" not in item and item.strip().lower() not in {*RESOURCES, *_SYNONYMS, *aliases}:
            item += "=true" if re.fullmatch(r"[A-Za-z_]\w*", item) else ""  # A flag of the site's.
        name, value = _parse_pair(item, aliases)
        if name in ("select", "nodes"):
            # Job-wide resources are often written into these, and can mean only one thing.
            job_wide = "walltime|place" + ("|mem|pmem|vmem" if name == "nodes" else "")
            inside = re.compile(rf":((?:{job_wide})=.*?)(?={_COLON.pattern}|\+|\Z)", re.I)
            parsed += [_parse_pair(part, aliases) for part in inside.findall(value)]
            parsed.append((name, inside.sub("", value)))
        elif name == "place":
            parsed.append((name, value))
        else:
            parsed += [_parse_pair(part, aliases) for part in _COLON.split(item)]
    return parsed


def _check_select_conflicts(requested: dict[str, tuple[str, GivenOption]]) -> None:
    """Refuse the older ways to state a job's size beside a select statement, as PBS does."""
    if "select" not in requested:
        return
    for name in ("nodes", *_ONLY_WITHOUT_SELECT):
        if name not in requested:
            continue
        if name == "nodes":
            error_code = ErrorCode.SELECT_WITH_NODES
            fix = "use one or the other"
        else:
            error_code = ErrorCode.SELECT_WITH_RESOURCE
            fix = f"write select=1:{name}=..."
        _, given = requested[name]
        with given.quoted_in_errors():
            raise RequestError(error_code, f"{name} cannot be used beside select; {fix}", name)


def _set_resource(spec: JobSpec, name: str, text: str, aliases: Aliases) -> None:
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
    elif name in _CHUNK_FIELDS:
        for chunk in spec.chunks:
            _set_in_chunk(chunk, name, text)
    elif name in _PROCESS_LIMITS:
        limit, parse = _PROCESS_LIMITS[name]
        spec.process_limits[limit] = (parse(text), parse(text))
    elif name == "qos":
        spec.qos = values.word(text)
    elif name == "feature":
        spec.features = [values.word(text).split(":")]
    elif name == "arch":
        spec.arch = values.word(text)
    else:
        spec.job_resources[name] = values.word(text)


def _set_shape(spec: JobSpec, form: str, text: str, aliases: Aliases) -> None:
    """Replace the job's chunks with those of `select`, `nodes` or `procs`."""
    kinds = text.split("+")
    if len(kinds) > MAX_CHUNK_KINDS:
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
    spec.chunks = chunks
    spec.count_given = True
    # The job may have been sized before in Grid Engine's or Slurm's terms.
    spec.slots = []
    spec.parallel_environment = ""
    spec.min_nodes = 1
    spec.max_nodes = spec.chunks_per_node = None


def _set_in_chunk(chunk: Chunk, name: str, value: str) -> None:
    if name in _CHUNK_FIELDS:
        field, parse = _CHUNK_FIELDS[name]
        setattr(chunk, field, parse(value))
    elif name == "vmem":
        chunk.mem_bytes = chunk.mem_bytes or _memory(value)
    else:
        chunk.resources[name] = values.word(value)


def _select_chunk(text: str, spec: JobSpec, aliases: Aliases) -> Chunk:
    chunk = Chunk()
    parts = text.split(":")
    if "=" not in parts[0]:
        try:
            chunk.count = units.parse_count(parts.pop(0))
        except ValueError as error:
            raise ValueError(f"the number of chunks: {error}") from None
    for name, value in (_parse_pair(part, aliases) for part in parts):
        if name == "arch":
            spec.arch = values.word(value)
        else:
            with _named_in_errors(name):
                _set_in_chunk(chunk, name, value)
    return chunk


def _torque_chunk(text: str, spec: JobSpec, aliases: Aliases) -> Chunk:
    first, *parts = text.split(":")
    if re.fullmatch(r"[A-Za-z][\w.-]*", first, re.A):
        chunk = Chunk(host=first)
    else:
        chunk = Chunk(units.parse_count(first))
    for part in parts:
        if "=" in part:
            name, value = _parse_pair(part, aliases)
            with _named_in_errors(part.partition("=")[0]):
                _set_in_chunk(chunk, name, value)
        else:
            spec.features = spec.features[:1] or [[]]
            spec.features[0].append(values.word(part))
            values.check_features(spec.features)
    chunk.ncpus = chunk.mpiprocs = chunk.ncpus or 1
    return chunk


def _set_place(spec: JobSpec, text: str) -> None:
    spec.place = spec.place_group = ""
    spec.exclusive = False
    for part in text.lower().split(":"):
        if part == "free":
            spec.place = "free"
        elif part == "pack":
            spec.place = "pack"
        elif part in ("scatter", "vscatter"):
            spec.place = "scatter"
        elif part in ("excl", "exclhost", "shared"):
            spec.exclusive = part != "shared"
        elif part.startswith("group="):
            spec.place_group = values.word(part.removeprefix("group="))
        else:
            raise ValueError("expected free, pack or scatter, then :excl or :shared if wanted")
