"""No accepted job or task is lost, and none ends in a way that the records do not explain."""

import time
from collections import Counter

from tests.simulation.checks.snapshot import indices_of, parts_of
from tests.simulation.records import Launch, Violation

ACTIVE_STATES = ("starting", "running", "suspended", "exiting")
FINISHED_STATES = ("completed", "failed", "cancelled")
PREEMPTIBLE_QUEUES = ("suspends", "requeues", "cancels")


class JobChecks:
    def __init__(self, world):
        self._world = world
        self._records = world.records
        self._seen_jobs = 0
        self._last_job_id = 0
        self._attempts = {}  # Those of heterogeneous jobs, by id.
        self._dispatched_at = {}  # By open attempt, in monotonic time.

    def check(self, snapshot):
        jobs = self._records.jobs
        self._seen_jobs += sum(job_id > self._last_job_id for job_id in snapshot.changed_jobs)
        self._last_job_id = max(self._last_job_id, *snapshot.changed_jobs, 0)
        rows = {self._records.job(pk): row for pk, row in snapshot.changed_jobs.items()}
        if self._seen_jobs != len(jobs):
            raise Violation(f"{len(jobs)} jobs were accepted, and {self._seen_jobs} are stored")
        tasks = {task.id: task for job in rows for task in snapshot.all_tasks[job.id]}
        for attempt in snapshot.changed_attempts:
            _record_attempt(jobs[attempt.job_id], tasks[attempt.task_id], attempt)
            if jobs[attempt.job_id].components[1:]:
                self._attempts[attempt.id] = attempt
        for attempt in snapshot.changed_attempts:
            self._check_attempt(jobs[attempt.job_id], attempt)
        open_attempts = Counter(attempt.task_id for attempt in snapshot.attempts.values())
        for job, row in rows.items():
            _check_rows_agree(job, row, snapshot.all_tasks[job.id], open_attempts)
        for task in snapshot.changed_tasks:
            _record_outcome(jobs[task.job_id], task)
        for task in snapshot.changed_tasks:
            if not task.is_live:
                self._check_end_of_task(jobs[task.job_id], task)

    def check_cancels(self, snapshot):
        """A task whose cancel was confirmed has finished, or is being stopped for good."""
        for task in snapshot.tasks.values():
            job = self._records.jobs[task.job_id]
            if job.cancelled:
                for index in job.cancelled.intersection(indices_of(task.indices)):
                    if (
                        task.state != "exiting"
                        or job.last_attempts[index].stop_cause != "cancelled"
                    ):
                        raise Violation(f"a task was cancelled, but is {task}")

    def audit(self, everything):
        for job in self._records.jobs.values():
            tasks = everything.all_tasks[job.id]
            _check_rows_agree(job, everything.changed_jobs[job.id], tasks, Counter())
            states = {index: task.state for task in tasks for index in indices_of(task.indices)}
            if states != job.finished:
                raise Violation(f"job {job.id} finished as {job.finished}, and now is {states}")

    # Attempts

    def _check_attempt(self, job, attempt):
        dispatched_at = self._dispatched_at.setdefault(attempt.id, time.monotonic())
        if not attempt.is_live:
            del self._dispatched_at[attempt.id]
            if not self._is_end_explained(job, attempt, dispatched_at):
                raise Violation(f"nothing that happened explains the end of {attempt}")

    def _is_end_explained(self, job, attempt, dispatched_at):
        parts = parts_of(attempt.placement)
        runs = [self._records.launches.get(Launch(attempt.id, part["node"])) for part in parts]
        results = [(run and run.result) or {} for run in runs]
        if not attempt.unconfirmed and any(run and not run.result for run in runs):
            return False  # Its resources have been freed while a node still runs it.
        if job.components[1:] and attempt.cause == attempt.stop_cause:
            if self._is_stop_passed_on(job, attempt):
                return True
        match attempt.cause:
            case "exit":
                return attempt.exit_code == results[0].get("exit_code")
            case "cancelled":
                return self._may_be_cancelled(job) or attempt.queue in PREEMPTIBLE_QUEUES
            case "requeue":
                return job.may_be_requeued or attempt.queue in PREEMPTIBLE_QUEUES
            case "lost":
                nodes = [self._world.node(part["node"]) for part in parts]
                return any(
                    node.incarnation != part["incarnation"] or node.cut_off_until >= dispatched_at
                    for node, part in zip(nodes, parts, strict=True)
                )
        return any(result.get("cause") == attempt.cause for result in results)

    def _is_stop_passed_on(self, job, attempt):
        """Whether another component has ended or been stopped in a way that calls for this stop."""
        first = attempt.id - job.components.index(job)  # They were stored together, in order.
        together = [self._attempts[first + offset] for offset in range(len(job.components))]
        if attempt.cause == "done":
            return together[0].exit_code == 0
        others = (each for each in together if each.id != attempt.id)
        return any(not each.is_live or each.stop_cause == attempt.cause for each in others)

    # Tasks

    def _may_be_cancelled(self, job):
        request = job.request
        is_asked = job.may_be_cancelled or request.owner in self._records.owners_cancelling_all
        job.may_be_cancelled = is_asked
        return is_asked or request.reservation_id or request.immediate

    def _check_end_of_task(self, job, task):
        attempt = job.last_attempts.get(indices_of(task.indices)[0])
        has_succeeded = attempt and attempt.cause in ("exit", "done") and attempt.exit_code == 0
        if task.state == "completed":
            is_explained = has_succeeded
        elif task.state == "failed":
            is_explained = attempt and not has_succeeded and attempt.cause != "requeue"
        elif task.cause == "dependency":
            return self.check_dependency_has_failed(job)
        else:
            is_preempted = attempt and attempt.stop_cause == "cancelled"
            follows = any(each.finished for each in job.components if each is not job)
            is_explained = self._may_be_cancelled(job) or is_preempted or follows
        if not is_explained:
            raise Violation(f"nothing explains the end of {task}, whose last attempt is {attempt}")

    def check_dependency_has_failed(self, job):
        """Check that some task of the job's targets has ended otherwise than the job needs."""
        if job.dependency is not job.request.dependency or job.may_be_cancelled:
            return  # It may have failed before it was changed.
        states = {state for target in self._records.targets_of(job) for _, state in target.outcomes}
        is_afternotok = job.dependency.kind == "afternotok"
        if not (states - {"completed"} or (is_afternotok and states)):
            raise Violation(f"the dependency of job {job.id} has not failed: {job.dependency}")


def _record_attempt(job, task, attempt):
    [index] = indices_of(task.indices)
    last = job.last_attempts.get(index)
    if not last or attempt.id >= last.id:
        job.last_attempts[index] = attempt


def _record_outcome(job, task):
    for index in indices_of(task.indices):
        if task.is_live:
            if job.finished.pop(index, None) and not job.may_be_requeued:
                raise Violation(f"a task had finished, and nobody requeued it: {task}")
        else:
            job.finished[index] = task.state
            job.outcomes.add((index, task.state))


def _check_rows_agree(job, row, tasks, open_attempts):
    """Each of the job's indices is in one row of tasks, and the job's row sums those up."""
    indices = []
    counts = dict.fromkeys(FINISHED_STATES, 0)
    for task in tasks:
        indices += indices_of(task.indices)
        if task.state in counts:
            counts[task.state] += len(indices_of(task.indices))
        if bool(task.is_live) == (task.state in counts):
            raise Violation(f"the end of a task does not fit its state: {task}")
        if open_attempts[task.id] != (task.state in ACTIVE_STATES):
            raise Violation(f"{task} has {open_attempts[task.id]} open attempts")
    if sorted(indices) != list(job.request.indices):
        raise Violation(f"job {job.id} should have {job.request.indices}, and has {tasks}")
    is_live = any(task.is_live for task in tasks)
    stored = (row.completed_count, row.failed_count, row.cancelled_count)
    if (*counts.values(),) != stored or not is_live == row.is_live != (row.state in counts):
        raise Violation(f"{row} does not sum up {tasks}")
