"""The part of a pass that asks the planner, and does as it says."""

import math
from collections.abc import Iterable
from datetime import datetime
from itertools import chain

from django.utils import timezone

from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.execution import launch_requests
from scheduling.lifecycle import attempts, migration, preemption
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.lifecycle.task_reasons import startable_tasks
from scheduling.loop import job_errors
from scheduling.loop.accounting_cache import AccountingCache
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt, Job
from scheduling.planner import priority
from scheduling.planner.backlog import Backlog, JobClass, PendingJob
from scheduling.planner.cluster import Owner
from scheduling.planner.errors import JobError, handling
from scheduling.planner.plan import Plan, plan
from scheduling.planner.search import Snapshot, Start


class Dispatcher:
    def __init__(
        self,
        active_jobs: ActiveJobs,
        node_manager: NodeManager,
        accounting: AccountingCache,
        config: ClusterConfig,
    ) -> None:
        self.active_jobs, self.node_manager, self.accounting, self.config = (
            active_jobs,
            node_manager,
            accounting,
            config,
        )
        self.backlog = Backlog(config.cluster)
        self.look_again_at = math.inf  # In Unix time.
        self.has_news = True  # For the explainer.
        self._errors: dict[int, JobError] = {}  # Of the jobs that are to be set aside.
        self.update(active_jobs.jobs.values(), timezone.now())

    def update(self, jobs: Iterable[Job], now: datetime) -> None:
        for job in jobs:
            try:
                with handling(job.id):
                    self._update(job, now)
            except JobError as error:
                if not job_errors.is_harmless(error):
                    raise
                self.backlog.remove(job.id)
                self._errors[job.id] = error

    def _update(self, job: Job, now: datetime) -> None:
        self.has_news |= bool(self.backlog.by_job)
        if tasks := startable_tasks(job):
            migration_constraint = migration.constraint_of(
                attempts.next_task_to_start(job), self.config
            )  # One task's alone.
            job_class = planner_input.to_job_class(job, self.config, migration_constraint)
            if job.spec_error:
                raise job.spec_error
            pending = PendingJob(
                self._arrival(job, job_class.owner, now),
                job.id,
                1 if migration_constraint else tasks,
            )
            self.backlog.put(job_class, pending)
            self.accounting.owners.add(job_class.owner)
            self.has_news = True
        else:
            self.backlog.remove(job.id)

    def expect_change(self) -> None:
        self.has_news = True

    def _arrival(self, job: Job, owner: Owner, now: datetime) -> float:
        arrival = planner_input.effective_arrival(job, self.config, now)
        jobs = self.active_jobs.jobs
        owners_jobs = (
            ((other.since, jobs[other.job].shape.priority) for other in class_queue.pending_jobs)
            for class_queue in self.backlog.by_owner.get(owner, ())
        )
        return priority.ahead_of_lesser_jobs(arrival, job.shape.priority, owners_jobs)

    def snapshot(self) -> Snapshot:
        available = self.node_manager.available(self.config)
        return Snapshot(self.active_jobs.resource_map, available, self.accounting.budgets())

    def start_jobs(self, changes: JobChangeSet) -> list[Attempt]:
        self.update(changes.jobs.values(), changes.now)
        uncharged = chain(self.active_jobs.attempts.values(), changes.ended)
        self.accounting.refresh_fair_share(self.backlog, uncharged, self.config, changes.now)
        started: list[Attempt] = []
        self._enforce_preemptions(changes)
        while True:
            decided = self._plan(changes)
            self.look_again_at = decided.next_pass_at or math.inf
            for key in decided.resumes:
                with handling((attempt := self.active_jobs.by_key[key]).job_id, key):
                    preemption.resume(changes, attempt)
                    self._tell_node(attempt, changes)
            for start in decided.starts:
                with handling(start.job):
                    started += self._dispatch(changes, start)
            self.update(
                (self.active_jobs.jobs[job] for job in {s.job for s in decided.starts}), changes.now
            )
            for victim in decided.preemptions:
                with handling(victim.run.job, victim.run.key):
                    attempt = self.active_jobs.by_key[victim.run.key]
                    preemption.give_notice(changes, attempt, victim)
                    self.active_jobs.book(attempt, changes.now)
            # A suspension frees its cores at once, as does a start that could not be made.
            if not (self._enforce_preemptions(changes) or self._errors):
                return started

    def _plan(self, changes: JobChangeSet) -> Plan:
        """Set aside the jobs that raise, and plan without them."""
        failed: set[JobClass] = set()
        while True:
            for job_id, error in self._errors.items():
                if (job := self.active_jobs.jobs.get(job_id)) and any(
                    not t.attempt for t in job.live_tasks
                ):
                    job_errors.set_aside(changes, [job], error)
            self._errors.clear()
            try:
                return plan(self.snapshot(), self.backlog, int(changes.now.timestamp()))
            except JobError as error:
                if not job_errors.is_harmless(error):
                    raise
                class_queue, pending = self.backlog.by_job[error.job]
                # After a second of one kind, all of that kind go, since planning them is alike.
                ids = [
                    each.job
                    for each in (
                        class_queue.pending_jobs if class_queue.job_class in failed else [pending]
                    )
                ]
                failed.add(class_queue.job_class)
                job_errors.set_aside(
                    changes, [self.active_jobs.jobs[job_id] for job_id in ids], error
                )
                for job_id in ids:
                    self.backlog.remove(job_id)

    def _dispatch(self, changes: JobChangeSet, start: Start) -> list[Attempt]:
        job = self.active_jobs.jobs[start.job]
        if job.spec and job.spec_error:  # Only its shape had been read. `update` sets it aside.
            return []
        if start.job_class.resolved.request.avoided:  # The job's other tasks were not looked at.
            self.look_again_at = 0
        hosts = (assignment.host.id for assignment in start.assignments)
        boots = {host: self.node_manager.contacts[host].incarnation for host in hosts}
        self.active_jobs.book(attempt := attempts.dispatch(changes, job, start, boots), changes.now)
        return [attempt]

    def _enforce_preemptions(self, changes: JobChangeSet) -> bool:
        due = [
            a
            for a in self.active_jobs.on_notice.values()
            if a.preempt_at and a.preempt_at <= changes.now
        ]
        for attempt in due:
            with handling(attempt.job_id, planner_input.run_key(attempt)):
                preemption.enforce(changes, attempt)
                self._tell_node(attempt, changes)
        return bool(due)

    def _tell_node(self, attempt: Attempt, changes: JobChangeSet) -> None:
        self.active_jobs.book(attempt, changes.now)
        if attempt.pk:  # One that is not yet saved is told with its start.
            self.node_manager.send_to_job_nodes(
                attempt, *launch_requests.desired_state_messages(attempt)
            )
