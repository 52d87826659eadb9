"""Applies an action to the jobs that a command names. An error for one job does not
stop the rest.
"""

from collections.abc import Callable, Iterator, Sequence

from portal.commands.common.call import Call
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Submission
from scheduling.dialects import values
from scheduling.lifecycle import control, lookup, modify
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Job

Report = Callable[[Call, RequestError], int]  # Prints an error, and returns its exit status.


class Targets:
    """The jobs that a command names. `status` is the exit status of the last error, or 0."""

    def __init__(self, call: Call, report: Report) -> None:
        self.call = call
        self.report = report
        self.status = 0
        self.selections: list[Selection] = []

    def refuse(self, error: RequestError) -> None:
        """Report an error for one job, and keep its exit status."""
        self.status = self.report(self.call, error) or self.status

    def add_ids(self, words: Sequence[str]) -> "Targets":
        """Add the jobs with these ids, and report each id that is malformed or unknown."""
        refs = []
        for word in words:
            try:
                refs.append(values.job_ref(word))
            except RequestError as error:
                self.refuse(error)
        for ref, selection in zip(refs, lookup.find_all(refs), strict=True):
            if selection:
                self.selections.append(selection)
            else:
                self.refuse(lookup.unknown_job_error(ref))
        return self

    def perform(self, action: control.Action) -> Iterator[control.Result]:
        """Perform the action, report each job that fails, and yield the results of the others."""
        results = control.perform(action, self.selections, self.call.actor)
        for selection, result in zip(self.selections, results, strict=True):
            if error := result.refusal:
                # PBS names the subjob in every error, and the others only if it has finished.
                names_task = self.call.system == "pbs" or error.error_code == ErrorCode.FINISHED
                if result.job.array and names_task:
                    error.subject = self._array_id(selection)
                self.refuse(error)
            else:
                yield result

    def _array_id(self, selection: Selection) -> str:
        job_id, indices = selection
        if self.call.system == "pbs":
            return f"{job_id}[{indices or ''}]"
        if not indices:
            return str(job_id)
        if self.call.system == "sge":
            return f"{job_id}.{indices}"
        return f"{job_id}_[{indices}]" if len(indices) > 1 else f"{job_id}_{indices}"

    def release(self, kinds: str) -> Iterator[control.Result]:
        """Release these kinds of hold. A dependency shows as a system hold, but is not released."""
        for result in self.perform(control.release(kinds)):
            job = result.job
            if (
                control.SYSTEM_HOLD in kinds
                and not result.changes
                and any(task.blocked for task in job.live_tasks)
            ):
                message = (
                    f"job {job.id} is held by a dependency; "
                    f"remove that with `qalter -W depend= {job.id}`"
                )
                self.refuse(RequestError(ErrorCode.STATE, message, str(job.id)))
            else:
                yield result

    def perform_quietly(self, action: control.Action) -> int:
        """Perform the action, print only errors, and return the exit status."""
        list(self.perform(action))
        return self.status

    def alter(self, edit: Callable[[Submission], None]) -> Iterator[int]:
        """Change each job with `edit`, and yield the ids of the jobs that were changed."""
        for job_id, indices in self.selections:
            try:
                if indices and len(indices) < Job.objects.get(id=job_id).task_count:
                    message = f"an array's tasks share their attributes; change job {job_id} whole"
                    raise RequestError(ErrorCode.UNSUPPORTED, message)
                self.call.warn(*modify.alter(job_id, edit, self.call.origin, self.call.actor))
            except RequestError as error:
                self.refuse(error)
            else:
                yield job_id
