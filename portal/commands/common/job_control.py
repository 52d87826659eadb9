"""Applies an action to the jobs that a command names. An error for one job does not
stop the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from django.db.models import QuerySet

from portal.commands.common.call import Call
from scheduling import privacy
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Submission
from scheduling.dialects import values
from scheduling.lifecycle import action_runner, control, lookup, modify
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Job

Report = Callable[[Call, RequestError], int]  # Prints an error, and returns its exit status.
_REPEAT = "repeat the command for the rest"
MAX_ROUNDS = 1000  # Of cancelling the jobs that arrived during the round before.


class Targets:
    """The jobs that a command names. `status` is the exit status of the last error, or 0."""

    def __init__(self, call: Call, report: Report) -> None:
        self.call = call
        self.report = report
        self.status = 0
        self.selections: list[Selection] = []
        self._named_as_components: set[int] = set()  # By an id such as `12+0`.
        self._filters: list[Callable[[QuerySet[Job]], list[Selection]]] = []
        self._first_unseen_id = 0  # No job had this id, or a higher one, when a filter was applied.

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
        found = lookup.find_all(refs)
        hidden = privacy.hidden_among(self.call.user, (each.job_id for each in found if each))
        for ref, selection in zip(refs, found, strict=True):
            if selection and selection.job_id not in hidden:
                self.selections.append(selection)
                if ref.het_offset is not None:
                    self._named_as_components.add(selection.job_id)
            else:
                self.refuse(lookup.unknown_job_error(ref))
        return self

    def add_later_components(self) -> None:
        """Add the rest of each heterogeneous job that is selected by its first component's id."""
        selected = {selection.job_id for selection in self.selections}
        for job_id, ids in lookup.components_among(selected - self._named_as_components).items():
            if job_id == ids[0]:
                self.selections += (Selection(each) for each in ids if each not in selected)

    def add_matches(self, select: Callable[[QuerySet[Job]], list[Selection]]) -> int:
        """Add what `select` finds among the unfinished jobs, and return how many it found.

        An action that ends tasks also applies `select` to the jobs that arrive while it works.
        """
        self._first_unseen_id = self._first_unseen_id or lookup.next_job_id()
        self._filters.append(select)
        matches = select(self._unfinished_jobs())
        self.selections += matches
        return len(matches)

    def _unfinished_jobs(self) -> QuerySet[Job]:
        return privacy.visible_jobs(self.call.user, lookup.unfinished_jobs())

    def _rounds(self, action: action_runner.Action) -> Iterator[list[Selection]]:
        """Yield the selections, and then any new jobs that the filters match, until none is left.

        A job may submit another between its selection and its cancel, but not after that.
        """
        selections = self.selections
        first_unseen_id = self._first_unseen_id
        for _ in range(MAX_ROUNDS):
            yield selections
            if not (selections and self._filters and action.ends_tasks):
                return
            later_jobs = self._unfinished_jobs().filter(id__gte=first_unseen_id)
            done = {job_id for job_id, _ in selections if job_id >= first_unseen_id}
            first_unseen_id = lookup.next_job_id()
            matches = (match for select in self._filters for match in select(later_jobs))
            selections = [match for match in matches if match.job_id not in done]
        message = "new jobs keep arriving; stop what submits them, and repeat the command"
        raise RequestError(ErrorCode.STATE, message)

    def perform(self, action: action_runner.Action) -> Iterator[action_runner.Result]:
        """Perform the action, report each job that fails, and yield the results of the others."""
        with self._reporting_progress() as progress:
            for selections in self._rounds(action):
                for result in action_runner.results_of(
                    action, selections, self.call.actor, progress
                ):
                    if result.refusal:
                        self._refuse_result(result, result.refusal)
                    else:
                        yield result

    @contextmanager
    def _reporting_progress(self) -> Iterator[action_runner.Progress]:
        """Say how far the work in the block had got, if it fails or the user interrupts it."""

        def report(progress: action_runner.Progress) -> None:
            if progress.jobs_done < progress.jobs_named:
                self.call.report_progress(f"stopped after at least {progress}; {_REPEAT}")

        progress = action_runner.Progress(report)
        try:
            yield progress
        except Exception:
            if progress.slices:
                self.call.print_error(f"{self.call.name}: stopped after {progress}; {_REPEAT}")
            raise

    def _refuse_result(self, result: action_runner.Result, error: RequestError) -> None:
        # PBS names the subjob in every error, and the others only if it has finished.
        names_task = self.call.system == "pbs" or error.error_code == ErrorCode.FINISHED
        if result.job.array and names_task:
            error.subject = self._array_id(result.selection)
        self.refuse(error)

    def _array_id(self, selection: Selection) -> str:
        job_id, indices = selection
        if self.call.system == "pbs":
            return f"{job_id}[{indices or ''}]"
        if not indices:
            return str(job_id)
        if self.call.system == "sge":
            return f"{job_id}.{indices}"
        return f"{job_id}_[{indices}]" if len(indices) > 1 else f"{job_id}_{indices}"

    def release(self, kinds: str) -> Iterator[action_runner.Result]:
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

    def perform_quietly(self, action: action_runner.Action) -> int:
        """Perform the action, print only errors, and return the exit status."""
        for _ in self.perform(action):
            pass
        return self.status

    def alter(self, edit: Callable[[Submission], None]) -> Iterator[int]:
        """Change each job with `edit`, and yield the ids of the jobs that were changed."""
        self.add_later_components()
        job_ids = dict.fromkeys(self._whole_jobs())
        with self._reporting_progress() as progress:
            progress.jobs_named = len(job_ids)
            for outcomes in modify.alter(job_ids, edit, self.call.origin, self.call.actor):
                for job_id, warnings, refusal in outcomes:
                    if refusal:
                        self.refuse(refusal)
                    else:
                        self.call.warn(*warnings)
                        yield job_id
                progress.add_slice(jobs_done=len(outcomes), tasks_changed=0)

    def _whole_jobs(self) -> Iterator[int]:
        """Yield the ids of the selected jobs, and refuse a selection of only some tasks."""
        for job_id, indices in self.selections:
            if indices and Job.objects.filter(id=job_id, task_count__gt=len(indices)).exists():
                message = f"an array's tasks share their attributes; change job {job_id} whole"
                self.refuse(RequestError(ErrorCode.UNSUPPORTED, message))
            else:
                yield job_id
