"""Turning a job from the form or the API into a `Submission`.

Such a job has a script and fields (see dialects/job_fields.py) in place of a command line.
"""

import re
from dataclasses import dataclass

from django.utils import timezone

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Chunk, JobSpec, Origin, Submission
from scheduling.dialects import DIALECTS, parsing, paths, script, values, variables
from scheduling.dialects.job_fields import JobFields
from scheduling.dialects.slurm import parsers

SUBMIT_HOST = "portal"  # Recorded as the submit host of such a job.
_SIZE_FIELDS = ("tasks", "nodes", "cores", "gpus", "gpu_type", "memory")


@dataclass
class JobRequest(JobFields):
    """A script with the fields that override its directives.

    `cores` is for each task if `tasks` or `nodes` is given, and otherwise for the whole job.
    """

    script: str
    workdir: str = ""
    arguments: list[str] | None = None


def to_submission(request: JobRequest, config: ClusterConfig) -> Submission:
    """Parse the script's directives and apply the request's fields over them."""
    text = script.clean(request.script)
    if re.search(r"[\0\ud800-\udfff]", request.workdir):
        raise RequestError(ErrorCode.VALUE, "the working directory is not a path")
    directory = paths.join("~", request.workdir.rstrip("/") or request.workdir or "~")
    origin = Origin(timezone.localtime(), directory, SUBMIT_HOST)
    flavour = DIALECTS[config.site.flavour]
    script_dialect = parsing.detect_dialect(text, flavour)
    submission = parsing.parse_submission(
        text,
        origin,
        script_dialect or flavour,
        header=script_dialect,
        path="job",
        aliases=config.aliases,
    )
    spec = submission.spec
    if not script_dialect:  # A script with no directives runs as it would in a shell.
        spec.workdir = directory
        spec.interpreter = script.shebang(text) or ["/bin/bash"]
        submission.warnings = _misplaced_directive_warnings(text)
    if submission.later_components and any(getattr(request, name) for name in _SIZE_FIELDS):
        message = "the job has several components; give the size of each in the script"
        raise RequestError(ErrorCode.UNSUPPORTED, message)
    for component in submission.components:
        _apply_fields(request, component.spec)
    submission.hold = submission.hold or request.hold
    if request.dependencies:
        conditions = parsers.dependencies(request.dependencies)
        spec.array_in_order = any(condition.kind == "same" for condition in conditions)
        for component in submission.later_components:
            component.conditions = None
        submission.conditions = [condition for condition in conditions if condition.kind != "same"]
        spec.labels.pop("hold_jid", None)
    if request.arguments:
        submission.arguments = request.arguments
        variables.check_size(submission.variables, submission.arguments)
    if (request.harvest or request.checkpoint) and spec.dialect == "sge":
        # Such a job must be able to run again, which is not Grid Engine's default.
        spec.rerunnable |= not submission.rerun_is_given
    parsing.check_submission(submission)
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


def _misplaced_directive_warnings(text: str) -> list[str]:
    """Return each dialect's warnings about directives that stand where they are not read."""
    warnings: list[str] = []
    for dialect in DIALECTS.values():
        list(dialect.header.directives(text, warnings))
    return warnings


def _apply_fields(request: JobRequest, spec: JobSpec) -> None:
    spec.name = request.name or spec.name
    spec.project = request.project or spec.project
    spec.qos = request.qos or spec.qos
    spec.queues = [request.queue] if request.queue else spec.queues
    spec.walltime_seconds = request.walltime or spec.walltime_seconds
    spec.mail_events = request.mail or spec.mail_events
    spec.mail_to = request.mail_to.split(",") if request.mail_to else spec.mail_to
    spec.requirements = request.requirements or spec.requirements
    spec.reservation = request.reservation or spec.reservation
    spec.checkpoint_method = request.checkpoint or spec.checkpoint_method
    spec.checkpoint_seconds = request.checkpoint_every or spec.checkpoint_seconds
    spec.harvest |= request.harvest
    spec.container = request.container or spec.container
    if request.tasks or request.nodes:
        _set_tasks(request, spec)
    elif request.cores and request.cores != spec.total_cpus:
        _set_cores(spec, request.cores)
    if request.gpus is not None:
        spec.clear_gpus()
        spec.gpus_per_job = request.gpus
        spec.gpu_type = spec.gpu_type if request.gpus else ""
    if request.gpu_type:
        spec.gpu_type, spec.gpu_mix = request.gpu_type, {}
    if request.memory:
        set_memory(spec, request.memory)
    if request.array:
        indices, spec.array_limit = values.array(request.array)
        spec.array = str(indices)
        spec.array_as_given = ""


def _set_cores(spec: JobSpec, cores: int) -> None:
    """Ask for so many Grid Engine slots or, in other jobs, for one chunk of so many cores."""
    first = spec.chunks[0]
    if spec.slots:
        first.count = cores
        spec.slots = [(cores, cores)]
    else:
        memory = sum(chunk.count * (chunk.mem_bytes or 0) for chunk in spec.chunks)
        gpus = sum(chunk.count * chunk.ngpus for chunk in spec.chunks)
        whole = Chunk(1, cores, memory or None, gpus, resources=first.resources)
        whole.ompthreads = cores
        spec.chunks = [whole]
        spec.min_nodes = 1
        spec.chunks_per_node = None


def _set_tasks(request: JobRequest, spec: JobSpec) -> None:
    """Ask for one chunk for each task, keeping the job's total memory and GPUs."""
    first = spec.chunks[0]
    gpus = sum(chunk.count * chunk.ngpus for chunk in spec.chunks)
    memory = sum(chunk.count * (chunk.mem_bytes or 0) for chunk in spec.chunks)
    ranks = sum(chunk.count * (chunk.mpiprocs or 1) for chunk in spec.chunks)
    tasks = request.tasks or max(ranks, request.nodes or 1)
    if tasks < (request.nodes or 1):
        raise RequestError(
            ErrorCode.VALUE, f"{request.nodes} nodes need {request.nodes} tasks at least"
        )
    cores = request.cores or (first.ncpus and max(first.ncpus // (first.mpiprocs or 1), 1))
    spec.chunks = [Chunk(tasks, cores, ompthreads=cores, resources=first.resources)]
    spec.count_given = True
    spec.slots = []
    spec.parallel_environment = ""
    spec.min_nodes = request.nodes or 1
    spec.max_nodes = request.nodes
    spec.place = ""
    spec.chunks_per_node = request.nodes and -(-tasks // request.nodes)
    spec.mem_per_job_bytes = spec.mem_per_job_bytes or memory or None
    spec.gpus_per_job += gpus


def set_memory(spec: JobSpec, total: int) -> None:
    """Replace the job's request for memory with `total` bytes for the whole job."""
    spec.clear_memory()
    if spec.slots:  # Slots may be spread over any nodes, so each gets an equal part.
        spec.mem_per_cpu_bytes = -(-total // spec.total_cpus)
    else:
        spec.mem_per_job_bytes = total
    raise_memory_limits(spec)


def raise_memory_limits(spec: JobSpec) -> None:
    """Raise the per-slot process limits to the memory that the job now asks for.

    Grid Engine's h_vmem is also a process limit, which would keep the job from using that memory.
    """
    if not spec.limits_per_slot:
        return
    per_slot = -(-spec.total_mem_bytes // spec.total_cpus)
    for name in spec.process_limits.keys() & {"AS", "RSS"}:
        soft, hard = spec.process_limits[name]
        spec.process_limits[name] = (soft and max(soft, per_slot), hard and max(hard, per_slot))
