"""Reading the form's fields from the `JobSpec` that a script's directives produce."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from scheduling.core import gpu_types
from scheduling.core.jobspec import JobSpec
from scheduling.dialects import checkpointing
from scheduling.dialects.base import Aliases
from scheduling.dialects.job_fields import JobFields

RESERVATION_ID = re.compile(r"[RSM]\d+(\.[\w.-]+)?")


@dataclass(frozen=True)
class SiteNames:
    """A site's own names for resources, and the allocation rule of each parallel environment."""

    aliases: Aliases = field(default_factory=dict)
    environments: Mapping[str, str] = field(default_factory=dict)


@dataclass
class ScriptFields(JobFields):
    """The fields that a script's directives set. `cores` is for each task."""

    cwd: bool = False  # The job starts in the directory that it is submitted from, and not at home.


EMPTY = dataclasses.asdict(ScriptFields())


def fields_of(spec: JobSpec, site_names: SiteNames) -> ScriptFields:
    """Return the fields of a spec. A spec has neither dependencies nor a hold."""
    queue = ",".join(spec.queues)
    reservation = spec.reservation
    if RESERVATION_ID.fullmatch(queue):
        queue, reservation = "", queue
    chosen = checkpointing.choose(spec, "", None) if spec.checkpoint else None
    array = spec.array
    if array and spec.array_limit:
        array += f"%{spec.array_limit}"
    nodes, tasks, cores = _job_size(spec, site_names)
    with_gpus = next((chunk for chunk in spec.chunks if chunk.ngpus), spec.chunks[0])
    return ScriptFields(
        name=spec.name,
        project=spec.project,
        queue=queue,
        qos=spec.qos,
        nodes=nodes,
        tasks=tasks if tasks > 1 else None,
        cores=cores if cores > 1 else None,
        memory=spec.total_mem_bytes or None,
        gpus=spec.total_gpus or None,
        gpu_type=gpu_types.wanted_type(spec, with_gpus).lower(),
        walltime=spec.walltime_seconds or None,
        array=array,
        reservation=reservation,
        requirements=spec.requirements,
        mail="".join(sorted(set(spec.mail_events.replace("f", "a")) & set("abe"))),
        mail_to=",".join(spec.mail_to),
        checkpoint=spec.checkpoint_method or (chosen.method if chosen else ""),
        checkpoint_every=spec.checkpoint_seconds or (chosen and chosen.interval_seconds) or None,
        harvest=spec.harvest,
        container=spec.container,
        cwd=spec.workdir != "~",
    )


def _job_size(spec: JobSpec, site_names: SiteNames) -> tuple[int | None, int, int]:
    """Return the nodes (None if any number will do), the tasks, and the cores of each task."""
    first = spec.chunks[0]
    if spec.slots:
        on_one_node = (
            spec.max_nodes or site_names.environments.get(spec.parallel_environment) == "single"
        )
        return (None, 1, first.count) if on_one_node else (None, first.count, 1)
    tasks = sum(chunk.count * (chunk.mpiprocs or 1) for chunk in spec.chunks)
    tasks_per_chunk = first.mpiprocs or 1
    nodes = spec.min_nodes if spec.max_nodes else None
    if spec.place == "scatter" or (tasks_per_chunk > 1 and spec.place != "pack"):
        nodes = spec.chunk_count
    return nodes, tasks, (first.ncpus or 1) // tasks_per_chunk
