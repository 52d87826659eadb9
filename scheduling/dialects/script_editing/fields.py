"""A job as a form has it: the same few fields in every dialect."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from scheduling.core import requirements, units
from scheduling.core.errors import RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.dialects import checkpointing, values
from scheduling.dialects.base import Aliases

RESERVATION_ID = re.compile(r"[RSM]\d+(\.[\w.-]+)?")


@dataclass(frozen=True)
class Terms:
    """A site's own words: its names for resources, and each parallel environment's rule."""

    aliases: Aliases = field(default_factory=dict)
    environments: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Request:
    """An empty field leaves the matter to the site."""

    name: str = ""
    project: str = ""
    queue: str = ""
    nodes: int | None = None
    tasks: int | None = None  # In all.
    cores: int | None = None  # For each task.
    memory: int | None = None  # In all, as are the GPUs.
    gpus: int | None = None
    walltime: int | None = None
    array: str = ""  # 1-9:2%4
    dependencies: str = ""  # afterok:1:2,afterany:3
    reservation: str = ""
    requirements: str = ""
    mail: str = ""  # Of a, b and e.
    mail_to: str = ""
    checkpoint: str = ""
    checkpoint_every: int | None = None
    harvest: bool = False
    hold: bool = False
    cwd: bool = False  # It starts in the directory that it is submitted from, and not at home.


EMPTY = dataclasses.asdict(Request())


def memory(text: str) -> int:
    if (size := units.size_with_unit(text)) < units.MB:
        raise ValueError("give 1MB at least")
    return size


def duration(text: str) -> int:
    if not (seconds := units.full_duration(text)):
        raise ValueError("give a second at least")
    return seconds


def array(text: str) -> str:
    try:
        indices, limit = values.array(text.replace(" ", ""))
    except RequestError as refusal:
        raise ValueError(refusal.message) from None
    return f"{indices}%{limit}" if limit else str(indices)


def dependencies(text: str) -> str:
    if not re.match(r"[A-Za-z]", text):
        raise ValueError("give a type and ids, such as afterok:12:13")
    return text.replace(" ", "")


def _mail(text: str) -> str:
    if set(text) - set("abe"):
        raise ValueError("expected letters from abe")
    return "".join(sorted(set(text)))


_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("project", "queue", "reservation"), values.word),
    **dict.fromkeys(("nodes", "tasks", "cores"), units.parse_count),
    **dict.fromkeys(("walltime", "checkpoint_every"), duration),
    **dict.fromkeys(("harvest", "hold", "cwd"), lambda text: text.lower() not in ("false", "0")),
    "name": values.file_safe_name,
    "memory": memory,
    "gpus": lambda text: units.parse_count(text, 0) or None,
    "array": array,
    "dependencies": dependencies,
    "requirements": requirements.checked,
    "mail": _mail,
    "mail_to": lambda text: ",".join(values.addresses(text)),
    "checkpoint": checkpointing.method,
}


def parse(name: str, text: str) -> Any:
    """A field's value, from what a person typed. Raises ValueError."""
    return _PARSERS[name](text.strip()) if text.strip() else EMPTY[name]


def show(name: str, value: Any) -> str:
    if not value:
        return ""
    if name == "memory":
        return units.exact_size(value)
    if name in ("walltime", "checkpoint_every"):
        return units.clock(value)
    return "on" if value is True else str(value)


def request_of(spec: JobSpec, terms: Terms) -> Request:
    """All but the dependencies and the hold, which a spec does not have."""
    queue, reservation = ",".join(spec.queues), spec.reservation
    if RESERVATION_ID.fullmatch(queue):
        queue, reservation = "", queue
    chosen = checkpointing.choose(spec, "", None) if spec.checkpoint else None
    nodes, tasks, cores = _size(spec, terms)
    return Request(
        name=spec.name,
        project=spec.project,
        queue=queue,
        nodes=nodes,
        tasks=tasks if tasks > 1 else None,
        cores=cores if cores > 1 else None,
        memory=spec.total_mem_bytes or None,
        gpus=spec.total_gpus or None,
        walltime=spec.walltime_seconds or None,
        array=spec.array + (f"%{spec.array_limit}" if spec.array and spec.array_limit else ""),
        reservation=reservation,
        requirements=spec.requirements,
        mail="".join(sorted(set(spec.mail_events.replace("f", "a")) & set("abe"))),
        mail_to=",".join(spec.mail_to),
        checkpoint=spec.checkpoint_method or (chosen.method if chosen else ""),
        checkpoint_every=spec.checkpoint_seconds or (chosen and chosen.interval_seconds) or None,
        harvest=spec.harvest,
        cwd=spec.workdir != "~",
    )


def _size(spec: JobSpec, terms: Terms) -> tuple[int | None, int, int]:
    first = spec.chunks[0]
    if spec.slots:
        together = spec.max_nodes or terms.environments.get(spec.parallel_environment) == "single"
        return (None, 1, first.count) if together else (None, first.count, 1)
    tasks, each = sum(c.count * (c.mpiprocs or 1) for c in spec.chunks), first.mpiprocs or 1
    nodes = spec.min_nodes if spec.max_nodes else None
    if spec.place == "scatter" or (each > 1 and spec.place != "pack"):
        nodes = spec.chunk_count
    return nodes, tasks, (first.ncpus or 1) // each
