"""Copying an earlier job into the composer.

Options from its command line are written into the script, where there is a field for them. The rest
is carried over when the copy is submitted.
"""

import dataclasses
import shlex

from django.contrib.auth.models import User

from portal.composer.draft import Draft, parse_arguments
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import Submission
from scheduling.dialects.script_editing import fields
from scheduling.lifecycle import environments, job_request, resubmission
from scheduling.models import Job

# Groups of `JobSpec` fields that only make sense together. If the user changes one field of a
# group, none of the original's values in that group is carried over.
_LINKED_FIELDS = (
    (
        *("chunks", "count_given", "mem_per_cpu_bytes", "mem_per_gpu_bytes", "mem_per_node_bytes"),
        *("mem_per_job_bytes", "gpus_per_node", "gpus_per_job", "cpus_per_gpu", "place"),
        *("gpus_per_socket", "gpu_type", "gpu_mix", "cpus_per_core"),
        *("min_nodes", "max_nodes", "chunks_per_node", "parallel_environment", "slots"),
    ),
    ("array", "array_as_given", "array_limit", "array_in_order"),
    ("walltime_seconds", "walltime_is_default"),
    ("queues", "reservation"),
    ("submit_dir", "workdir"),
)
_ERASED_WARNING = (
    "the environment of job {} was erased after its end, so the copy does not get the variables "
    "that it was given"
)
# Carried-over fields that the page mentions.
_DESCRIPTIONS = {
    "stdout": "its output file",
    "stderr": "its error file",
    "stdin": "its input file",
    "features": "its nodes' features",
    "staging": "its staging",
}


class Copy:
    """A user's own job, opened as a draft."""

    def __init__(self, job_id: int, user: User, config: ClusterConfig) -> None:
        if not (job := Job.objects.filter(id=job_id).first()):
            raise RequestError(ErrorCode.UNKNOWN_JOB, f"there is no job {job_id}")
        self.job = job
        self.config = config
        original = resubmission.as_submitted(job, user, config)
        self.original = original
        text = original.script.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
        self.draft = Draft(text, config, job.dialect)
        if text != original.script:
            self.draft.notes.append("the script is not UTF-8 text: look for \ufffd in it")
        self._warnings = [_ERASED_WARNING.format(job.id)] if environments.is_erased(job) else []
        self.draft.notes += self._warnings
        self._write_options()
        self.arguments = printable(shlex.join(original.arguments))
        self.workdir = printable(original.spec.submit_dir)
        # What the draft would submit if the user changed nothing.
        self._unedited = self._parse_draft()
        if self._unedited and self._unedited.spec.workdir == self.workdir:
            if original.spec.workdir not in ("~", self.workdir):
                self.workdir = printable(original.spec.workdir)
                self._unedited = self._parse_draft()

    def _parse_draft(self) -> Submission | None:
        try:
            return job_request.to_submission(
                job_request.JobRequest(self.draft.script, self.workdir), self.config
            )
        except RequestError:  # The composer shows why.
            return None

    def _write_options(self) -> None:
        """Write the options that the job got from its command line into the script."""
        draft = self.draft
        default_queue = self.config.default_queue
        wanted = fields.fields_of(self.original.spec, draft.site_names)
        present = draft.read().fields
        if not present.queue and default_queue and wanted.queue == default_queue.name:
            wanted.queue = ""
        wanted.hold = present.hold
        changes = {
            name: value for name, value in vars(wanted).items() if value != getattr(present, name)
        }
        draft.change(changes if draft.script_dialect else changes | {"cwd": wanted.cwd})
        # A change of size may have moved the totals, and each dialect has its own default mail.
        present = draft.read().fields
        again = {"memory": wanted.memory, "gpus": wanted.gpus, "mail": wanted.mail}
        draft.change(
            {name: value for name, value in again.items() if value != getattr(present, name)}
        )
        for name in draft.refused:
            draft.notes.append(f"{name}: the script cannot say what the job had, but it is kept")
        draft.refused.clear()

    @property
    def carried(self) -> list[str]:
        """The main things that the copy inherits although its script does not show them."""
        old = self.original
        unedited = self._unedited or self.original
        has_variables = bool(old.environment or old.variables != unedited.variables)
        descriptions = ["its environment"] if has_variables and not self._warnings else []
        differs = (
            name
            for name in _DESCRIPTIONS
            if getattr(old.spec, name) != getattr(unedited.spec, name)
        )
        return descriptions + [_DESCRIPTIONS[name] for name in differs]

    def carry_over(self, new: Submission) -> None:
        """Give `new` the original job's values, wherever the user has not edited the copy."""
        old = self.original
        unedited = self._unedited or new
        if new.arguments == parse_arguments(self.arguments):
            new.arguments = old.arguments
        new.warnings += self._warnings
        new.environment = old.environment | new.environment
        kept = {
            name: value
            for name, value in old.variables.items()
            if unedited.variables.get(name) != value
        }
        edited = {
            name: value
            for name, value in new.variables.items()
            if unedited.variables.get(name) != value
        }
        new.variables |= kept | edited
        if not self._unedited or new.spec.dialect != unedited.spec.dialect:
            return
        grouped = {name for group in _LINKED_FIELDS for name in group}
        alone = [
            (field.name,) for field in dataclasses.fields(new.spec) if field.name not in grouped
        ]
        for group in (*_LINKED_FIELDS, *alone):
            if all(getattr(new.spec, name) == getattr(unedited.spec, name) for name in group):
                if group != ("not_before",):
                    vars(new.spec).update({name: getattr(old.spec, name) for name in group})
        if new.spec.total_mem_bytes > old.spec.total_mem_bytes:
            job_request.raise_memory_limits(new.spec)
