"""Reading a job that comes from the form or the API, and so with no command line."""

import re
from dataclasses import dataclass

from django.utils import timezone

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Chunk, JobSpec, Origin, Submission
from scheduling.dialects import DIALECTS, paths, reading, script, values, variables
from scheduling.dialects.slurm import forms

HOST = "portal"


@dataclass
class JobRequest:
    """What is given here beats the script's directives."""

    script: str
    workdir: str = ""
    name: str = ""
    project: str = ""
    queue: str = ""
    cores: int | None = None
    memory: int | None = None
    walltime: int | None = None
    mail: str = ""
    mail_to: list[str] | None = None
    hold: bool = False
    requirements: str = ""
    reservation: str = ""
    nodes: int | None = None
    tasks: int | None = None  # With either of these two, `cores` is for each task.
    gpus: int | None = None
    array: str = ""
    dependencies: str = ""  # As sbatch's --dependency has them.
    checkpoint: str = ""
    checkpoint_every: int | None = None
    harvest: bool = False
    arguments: list[str] | None = None


def read(fields: JobRequest, config: ClusterConfig) -> Submission:
    text = script.clean(fields.script)
    if re.search(r"[\0\ud800-\udfff]", fields.workdir):
        raise RequestError(ErrorCode.VALUE, "the working directory is not a path")
    directory = paths.join("~", fields.workdir.rstrip("/") or fields.workdir or "~")
    origin = Origin(timezone.localtime(), directory, HOST)
    flavour = DIALECTS[config.site.flavour]
    header = reading.dialect_of(text, flavour)
    submission = reading.read(
        text, origin, header or flavour, header=header, path="job", aliases=config.aliases
    )
    spec = submission.spec
    if not header:  # It was written for no system, so it runs as it would in a shell.
        spec.workdir, spec.interpreter = directory, script.shebang(text) or ["/bin/bash"]
        submission.warnings = _unread_directives(text)
    _overlay(fields, spec)
    submission.hold = submission.hold or fields.hold
    if fields.dependencies:
        found = forms.dependencies(fields.dependencies)
        spec.array_in_order = any(condition.kind == "same" for condition in found)
        submission.conditions = [condition for condition in found if condition.kind != "same"]
        spec.labels.pop("hold_jid", None)
    if fields.arguments:
        submission.arguments = fields.arguments
        variables.check_size(submission.variables, submission.arguments)
    if (fields.harvest or fields.checkpoint) and spec.dialect == "sge":
        spec.rerunnable |= not submission.rerun_is_given
    reading.check(submission)
    submission.warnings += values.server_warnings(submission.servers, config.site.name)
    if spec.interactive:
        raise RequestError(
            ErrorCode.UNSUPPORTED, "an interactive job needs a terminal: use qsub -I"
        )
    if submission.test_only:
        raise RequestError(
            ErrorCode.UNSUPPORTED, "the script asks only to be checked, so it was not run"
        )
    return submission


def _unread_directives(text: str) -> list[str]:
    """The warnings of every system about directives that stand where it does not read them."""
    warnings: list[str] = []
    for dialect in DIALECTS.values():
        list(dialect.header.directives(text, warnings))
    return warnings


def _overlay(fields: JobRequest, spec: JobSpec) -> None:
    spec.name, spec.project = fields.name or spec.name, fields.project or spec.project
    spec.queues = [fields.queue] if fields.queue else spec.queues
    spec.walltime_seconds = fields.walltime or spec.walltime_seconds
    spec.mail_events, spec.mail_to = fields.mail or spec.mail_events, fields.mail_to or spec.mail_to
    spec.requirements = fields.requirements or spec.requirements
    spec.reservation = fields.reservation or spec.reservation
    spec.checkpoint_method = fields.checkpoint or spec.checkpoint_method
    spec.checkpoint_seconds = fields.checkpoint_every or spec.checkpoint_seconds
    spec.harvest |= fields.harvest
    if fields.tasks or fields.nodes:
        _set_tasks(fields, spec)
    elif fields.cores and fields.cores != spec.total_cpus:
        first = spec.chunks[0]
        if spec.slots:
            first.count, spec.slots = fields.cores, [(fields.cores, fields.cores)]
        else:
            memory = sum(chunk.count * (chunk.mem_bytes or 0) for chunk in spec.chunks)
            gpus = sum(chunk.count * chunk.ngpus for chunk in spec.chunks)
            whole = Chunk(1, fields.cores, memory or None, gpus, resources=first.resources)
            whole.ompthreads = fields.cores
            spec.chunks, spec.min_nodes, spec.chunks_per_node = [whole], 1, None
    if fields.gpus is not None:
        spec.clear_gpus()
        spec.gpus_per_job = fields.gpus
    if fields.memory:
        set_memory(spec, fields.memory)
    if fields.array:
        indices, spec.array_limit = values.array(fields.array)
        spec.array, spec.array_as_given = str(indices), ""


def _set_tasks(fields: JobRequest, spec: JobSpec) -> None:
    first, gpus = spec.chunks[0], sum(chunk.count * chunk.ngpus for chunk in spec.chunks)
    memory = sum(chunk.count * (chunk.mem_bytes or 0) for chunk in spec.chunks)
    ranks = sum(chunk.count * (chunk.mpiprocs or 1) for chunk in spec.chunks)
    tasks = fields.tasks or max(ranks, fields.nodes or 1)
    if tasks < (fields.nodes or 1):
        raise RequestError(
            ErrorCode.VALUE, f"{fields.nodes} nodes need {fields.nodes} tasks at least"
        )
    cores = fields.cores or (first.ncpus and max(first.ncpus // (first.mpiprocs or 1), 1))
    spec.chunks = [Chunk(tasks, cores, ompthreads=cores, resources=first.resources)]
    spec.count_given, spec.slots, spec.parallel_environment = True, [], ""
    spec.min_nodes, spec.max_nodes, spec.place = fields.nodes or 1, fields.nodes, ""
    spec.chunks_per_node = fields.nodes and -(-tasks // fields.nodes)
    spec.mem_per_job_bytes = spec.mem_per_job_bytes or memory or None
    spec.gpus_per_job += gpus


def set_memory(spec: JobSpec, total: int) -> None:
    spec.clear_memory()
    if spec.slots:  # Wherever they come to lie, each slot has its part.
        spec.mem_per_cpu_bytes = -(-total // spec.total_cpus)
    else:
        spec.mem_per_job_bytes = total
    raise_memory_limits(spec)


def raise_memory_limits(spec: JobSpec) -> None:
    """Grid Engine's h_vmem is a limit too, which would keep a job from using what it is given."""
    each = -(-spec.total_mem_bytes // spec.total_cpus)
    for name in spec.process_limits.keys() & {"AS", "RSS"} if spec.limits_per_slot else ():
        soft, hard = spec.process_limits[name]
        spec.process_limits[name] = (soft and max(soft, each), hard and max(hard, each))
