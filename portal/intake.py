"""Reading a job that comes from the form or the API, and so with no command line."""

import re
from dataclasses import dataclass

from django.utils import timezone

from scheduling.dialects import DIALECTS, paths, reading, script
from scheduling.dialects.spec import Chunk, JobSpec, Origin, Submission
from scheduling.refusals import Fault, Refusal
from scheduling.site_view import SiteView

HOST = "portal"


@dataclass
class Fields:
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


def read(fields: Fields, view: SiteView) -> Submission:
    text = script.clean(fields.script)
    if re.search(r"[\0\ud800-\udfff]", fields.workdir):
        raise Refusal(Fault.VALUE, "the working directory is not a path")
    directory = paths.join("~", fields.workdir.rstrip("/") or fields.workdir or "~")
    origin = Origin(timezone.localtime(), directory, HOST)
    flavour = DIALECTS[view.site.flavour]
    header = reading.dialect_of(text, flavour)
    submission = reading.read(
        text, origin, header or flavour, header=header, path="job", aliases=view.aliases
    )
    spec = submission.spec
    if not header:  # It was written for no system, so it runs as it would in a shell.
        spec.workdir, spec.interpreter = directory, script.shebang(text) or ["/bin/bash"]
        submission.warnings.clear()
    _overlay(fields, spec)
    submission.hold = submission.hold or fields.hold
    reading.check(submission)
    if spec.interactive:
        raise Refusal(Fault.UNSUPPORTED, "an interactive job needs a terminal: use qsub -I")
    if submission.test_only:
        raise Refusal(Fault.UNSUPPORTED, "the script asks only to be checked, so it was not run")
    return submission


def _overlay(fields: Fields, spec: JobSpec) -> None:
    spec.name, spec.project = fields.name or spec.name, fields.project or spec.project
    spec.queues = [fields.queue] if fields.queue else spec.queues
    spec.walltime_seconds = fields.walltime or spec.walltime_seconds
    spec.mail_events, spec.mail_to = fields.mail or spec.mail_events, fields.mail_to or spec.mail_to
    spec.requirements = fields.requirements or spec.requirements
    spec.reservation = fields.reservation or spec.reservation
    if fields.cores and fields.cores != spec.total_cpus:
        first = spec.chunks[0]
        if spec.slots:
            first.count, spec.slots = fields.cores, [(fields.cores, fields.cores)]
        else:
            memory = sum(chunk.count * (chunk.mem_bytes or 0) for chunk in spec.chunks)
            gpus = sum(chunk.count * chunk.ngpus for chunk in spec.chunks)
            whole = Chunk(1, fields.cores, memory or None, gpus, resources=first.resources)
            whole.ompthreads = fields.cores
            spec.chunks, spec.min_nodes, spec.chunks_per_node = [whole], 1, None
    if fields.memory:
        spec.clear_memory()
        spec.mem_per_job_bytes = fields.memory
