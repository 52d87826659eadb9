"""What a submit filter sees of a request, in the same terms for every dialect.

docs/submit-filter.md describes each name, and so they must stay.
"""

import posixpath
from typing import Annotated, Any

from django.contrib.auth.models import User
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from scheduling.core import gpu_types, requirements, units
from scheduling.core.errors import printable
from scheduling.core.jobspec import Submission
from scheduling.dialects import paths, values, variables
from scheduling.lifecycle import job_request

_Word = Annotated[str, Field(pattern=r"^[^\s\x00]{0,255}$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Count = Annotated[int, Field(ge=0, le=units.MAX_COUNT)]
_SAME_IN_SPEC = {"name", "project", "queues", "walltime_seconds", "exclusive", "rerunnable"}
_SAME_IN_SPEC |= {"qos", "priority", "requirements", "node_resources"}


class _Changes(BaseModel):
    """The fields that a filter has changed. The defaults only make each one optional."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    name: Annotated[str, AfterValidator(values.job_name)] = ""
    project: _Word = ""
    qos: _Word = ""
    queues: list[_Word] = []
    walltime_seconds: Annotated[int, Field(ge=0, le=2**31)] | None = None
    cores_per_task: Annotated[_Count, Field(ge=1)] | None = None
    memory_bytes: Annotated[int, Field(ge=units.MB, le=2**60)] | None = None
    gpus: _Count = 0
    gpu_type: Annotated[str, AfterValidator(lambda text: text and gpu_types.parse(text))] = ""
    features: list[list[_Word]] = []
    requirements: _Text = ""
    resources: dict[_Word, _Text] = {}
    node_resources: dict[_Word, _Text] = {}
    exclusive: bool = False
    rerunnable: bool = True
    priority: Annotated[int, Field(ge=-(2**31) + 3, le=2**31 - 3)] = 0
    comment: Annotated[_Text, Field(max_length=1024)] = ""
    workdir: Annotated[_Text, Field(pattern=r"^[/~][^\x00]*$")] = "~"
    hold: bool = False
    variables: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], _Text] = {}


def facts(submission: Submission, owner: User) -> dict[str, Any]:
    """Return what a filter may only read."""
    spec = submission.spec
    outputs = filter(None, (spec.stdout, spec.stderr))
    return {
        "user": owner.username,
        "account": owner.profile.account if hasattr(owner, "profile") else "",
        "is_admin": owner.is_superuser,
        "dialect": spec.dialect,
        "interactive": bool(spec.interactive),
        "script": submission.script,
        "script_path": spec.command,
        "submit_dir": spec.submit_dir,
        "submit_host": spec.submit_host,
        "outputs": [posixpath.normpath(paths.join(spec.workdir, path)) for path in outputs],
        "array_size": len(spec.indices) if spec.array else 0,
        "tasks": spec.chunk_count,
        "nodes": spec.node_count,
        "cores": spec.total_cpus,
        "reservation": spec.reservation,
    }


def fields(submission: Submission, is_alteration: bool) -> dict[str, Any]:
    """Return what a filter may change."""
    spec = submission.spec
    given = {name: getattr(spec, name) for name in _SAME_IN_SPEC} | {
        "cores_per_task": spec.chunks[0].ncpus,
        "memory_bytes": None if spec.mem_is_default else spec.total_mem_bytes or None,
        "gpus": spec.total_gpus,
        "gpu_type": spec.gpu_type,
        "features": spec.features,
        "resources": spec.job_resources,
        "comment": spec.labels.get("comment", ""),
        "workdir": spec.workdir,
    }
    if not is_alteration:
        given |= {"hold": bool(submission.hold), "variables": submission.variables}
    return given


def change(submission: Submission, changed: dict[str, Any]) -> None:
    """Apply a filter's changes. Raises ValueError if one has a value that cannot be used."""
    spec = submission.spec
    new = _Changes.model_validate(changed)
    for name in changed.keys() & _SAME_IN_SPEC:
        setattr(spec, name, getattr(new, name))
    if "walltime_seconds" in changed:
        spec.walltime_is_default = False
    if "requirements" in changed and new.requirements:
        requirements.validated(new.requirements)
    for chunk in spec.chunks if "cores_per_task" in changed else ():
        chunk.ncpus = new.cores_per_task
        chunk.ompthreads = chunk.ompthreads and new.cores_per_task
    if "gpus" in changed:
        spec.clear_gpus()
        spec.gpus_per_job = new.gpus
        spec.gpu_type = spec.gpu_type if new.gpus else ""
    if "gpu_type" in changed:
        spec.gpu_type, spec.gpu_mix = new.gpu_type, {}
    if new.memory_bytes:
        job_request.set_memory(spec, new.memory_bytes)
    elif "memory_bytes" in changed:
        spec.clear_memory()
    if "features" in changed:
        spec.features = [[name.lower() for name in names] for names in new.features]
    if "resources" in changed:
        spec.job_resources = new.resources
    if "comment" in changed:
        spec.labels["comment"] = printable(new.comment)
    if "workdir" in changed:
        spec.workdir = new.workdir
    if "hold" in changed:
        submission.hold = new.hold
    if "variables" in changed:
        submission.variables = new.variables
        variables.check_size(submission.environment | new.variables, submission.arguments)
