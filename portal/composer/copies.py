"""An earlier job in the composer. What its command line gave is written into the script, where
there is a field for it. The rest is carried over as the copy is submitted."""

import dataclasses
import shlex

from django.contrib.auth.models import User

from portal.composer.draft import Draft, arguments
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import Submission
from scheduling.dialects.script_editing import fields
from scheduling.lifecycle import environments, job_request, resubmission
from scheduling.models import Job

# If one of a group is changed, the others of the original no longer go with it.
_TOGETHER = (
    (
        *("chunks", "count_given", "mem_per_cpu_bytes", "mem_per_gpu_bytes", "mem_per_node_bytes"),
        *("mem_per_job_bytes", "gpus_per_node", "gpus_per_job", "cpus_per_gpu", "place"),
        *("min_nodes", "max_nodes", "chunks_per_node", "parallel_environment", "slots"),
    ),
    ("array", "array_as_given", "array_limit", "array_in_order"),
    ("walltime_seconds", "walltime_is_default"),
    ("queues", "reservation"),
    ("submit_dir", "workdir"),
)
_ERASED = (
    "the environment of job {} was erased after its end, so the copy does not get the variables "
    "that it was given"
)
_TOLD = {
    "stdout": "its output file",
    "stderr": "its error file",
    "stdin": "its input file",
    "features": "its nodes' features",
    "staging": "its staging",
}


class Copy:
    def __init__(self, job_id: int, user: User, config: ClusterConfig) -> None:
        if not (job := Job.objects.filter(id=job_id).first()):
            raise RequestError(ErrorCode.UNKNOWN_JOB, f"there is no job {job_id}")
        self.job, self.config = job, config
        self.original = original = resubmission.as_submitted(job, user, config)
        text = original.script.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
        self.draft = Draft(text, config, job.dialect)
        if text != original.script:
            self.draft.notes.append("the script is not UTF-8 text: look for \ufffd in it")
        self._warnings = [_ERASED.format(job.id)] * environments.is_erased(job)
        self.draft.notes += self._warnings
        self._write_options()
        self.arguments = printable(shlex.join(original.arguments))
        self.workdir = printable(original.spec.submit_dir)
        self._base = self._read()
        if self._base and self._base.spec.workdir == self.workdir:
            if original.spec.workdir not in ("~", self.workdir):
                self.workdir = printable(original.spec.workdir)
                self._base = self._read()

    def _read(self) -> Submission | None:
        try:
            return job_request.read(
                job_request.JobRequest(self.draft.script, self.workdir), self.config
            )
        except RequestError:  # The composer shows why.
            return None

    def _write_options(self) -> None:
        draft, default_queue = self.draft, self.config.default_queue
        wanted = fields.request_of(self.original.spec, draft.terms)
        there = draft.read().request
        if not there.queue and default_queue and wanted.queue == default_queue.name:
            wanted.queue = ""
        wanted.hold = there.hold
        changes = {name: v for name, v in vars(wanted).items() if v != getattr(there, name)}
        draft.change(changes if draft.header else changes | {"cwd": wanted.cwd})
        # A change of size may have moved the totals, and each dialect has its own default mail.
        there = draft.read().request
        again = ("memory", "gpus", "mail")
        draft.change({n: v for n in again if (v := getattr(wanted, n)) != getattr(there, n)})
        for name in draft.refused:
            draft.notes.append(f"{name}: the script cannot say what the job had, but it is kept")
        draft.refused.clear()

    @property
    def carried(self) -> list[str]:
        """In words, the chief things that the script does not show."""
        old, base = self.original, self._base or self.original
        has_variables = bool(old.environment or old.variables != base.variables)
        found = ["its environment"] * (has_variables and not self._warnings)
        differs = (n for n in _TOLD if getattr(old.spec, n) != getattr(base.spec, n))
        return found + [_TOLD[name] for name in differs]

    def carry_over(self, new: Submission) -> None:
        """Where the user has left the copy as it was opened, the original has the last word."""
        old, base = self.original, self._base or new
        if new.arguments == arguments(self.arguments):
            new.arguments = old.arguments
        new.warnings += self._warnings
        new.environment = old.environment | new.environment
        kept = {n: v for n, v in old.variables.items() if base.variables.get(n) != v}
        edited = {n: v for n, v in new.variables.items() if base.variables.get(n) != v}
        new.variables |= kept | edited
        if not self._base or new.spec.dialect != base.spec.dialect:
            return
        grouped = {name for group in _TOGETHER for name in group}
        alone = [(f.name,) for f in dataclasses.fields(new.spec) if f.name not in grouped]
        for group in (*_TOGETHER, *alone):
            if all(getattr(new.spec, name) == getattr(base.spec, name) for name in group):
                if group != ("not_before",):
                    vars(new.spec).update({name: getattr(old.spec, name) for name in group})
        if new.spec.total_mem_bytes > old.spec.total_mem_bytes:
            job_request.raise_memory_limits(new.spec)
