"""The step of a pass that calls the planner and carries out its starts and preemptions."""

import math
from collections.abc import Iterable
from datetime import datetime
from itertools import chain, islice

from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.config.settings_log import Changes, Part
from scheduling.lifecycle import attempts, migration, preemption
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.lifecycle.task_reasons import startable_tasks
from scheduling.loop import job_errors
from scheduling.loop.accounting_cache import AccountingCache
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.heterogeneous_jobs import HeterogeneousJobs
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt, Job
from scheduling.planner import admin_points, hetjobs, priority
from scheduling.planner.backlog import Backlog, JobClass, PendingJob
from scheduling.planner.cluster import Owner
from scheduling.planner.errors import JobError, handling
from scheduling.planner.matching import resolve
from scheduling.planner.plan import Plan
from scheduling.planner.search import Snapshot, Start
from scheduling.planner.slicing import SlicedPlanner

# The most of each that one pass does. planner/slicing.py bounds the planning and the starts.
RENEWALS_PER_PASS = 500  # Job classes or jobs, after a change of settings.
PREEMPTIONS_PER_PASS = 200


class Dispatcher:
    """Keeps the planner's backlog in step with the jobs, and turns each plan into attempts."""

    def __init__(
        self,
        active_jobs: ActiveJobs,
        node_manager: NodeManager,
        accounting: AccountingCache,
        config: ClusterConfig,
    ) -> None:
        self.active_jobs = active_jobs
        self.node_manager = node_manager
        self.accounting = accounting
        self.config = config
        self.backlog = Backlog(config.cluster)
        self.heterogeneous_jobs = HeterogeneousJobs(active_jobs)
        self.next_plan_at = math.inf  # The Unix time at which to plan again if nothing happens.
        self.is_forecast_stale = True  # `PendingReasonUpdater` reads and clears it.
        self._errors: dict[int, JobError] = {}  # The jobs that are to be set aside, by id.
        self._planner = SlicedPlanner(self.backlog)
        self._preemptions_left = PREEMPTIONS_PER_PASS  # In the present pass.
        # The jobs whose classes do not follow from one request alone: the next task has a
        # migration constraint, or the job is heterogeneous.
        self._constrained_jobs: set[int] = set()
        # What a change of settings has outdated in the backlog. Nothing starts until it is renewed.
        self._stale_classes: list[JobClass] = []
        self._stale_jobs: list[int] = []  # The oldest last.
        # Jobs whose own priority is still valued at the old points for age. Starts go on meanwhile.
        self._jobs_to_rank: list[int] = []

    @property
    def has_unfinished_work(self) -> bool:
        """Whether the last pass was cut short, so that the next is due at once."""
        return (
            self._planner.has_unfinished_work
            or not self._preemptions_left
            or self.is_renewing_backlog
            or bool(self._jobs_to_rank)
            or self.accounting.has_unfinished_work
        )

    @property
    def is_renewing_backlog(self) -> bool:
        return bool(self._stale_classes or self._stale_jobs)

    @property
    def next_plan_number(self) -> int:
        """The number of the next plan, which is the first to see the jobs that wait now."""
        return self._planner.slice_number + 1

    def has_decided(self, plan_number: int) -> bool:
        """Tell whether all the jobs that waited for that plan have had their chance to start."""
        return self._planner.decided_until >= plan_number

    def request_forecast(self) -> None:
        """Have the waiting jobs' reasons and start estimates computed again."""
        self.is_forecast_stale = True

    def snapshot(self) -> Snapshot:
        """Return the planner's input: the resources in use, the usable nodes and the budgets."""
        available = self.node_manager.available(self.config)
        return Snapshot(self.active_jobs.resource_map, available, self.accounting.budgets())

    # The backlog

    def apply_config(self, config: ClusterConfig, changes: Changes) -> None:
        """Take new settings, and note what they have outdated in the backlog."""
        old, new = self.config.cluster, config.cluster
        self.config = config
        self.request_forecast()
        edited = [
            name
            for name, reservation in new.reservations.items()
            if reservation is not old.reservations.get(name)
        ]
        has_new_ageing = any(
            getattr(new.policy, name) != getattr(old.policy, name)
            for name in ("age_points", "max_age_seconds", "points_per_core")
        )
        if Part.EVERYTHING in changes:
            self._stale_jobs += self.backlog.by_job
            self._stale_classes = []
            self.backlog.clear()
        elif new.cache is not old.cache:  # The nodes, queues or parallel environments differ.
            self._stale_classes = list(self.backlog.class_queues)
            self._stale_jobs += self._constrained_jobs
        elif has_new_ageing:
            self._stale_classes = list(self.backlog.class_queues)
        if has_new_ageing:
            self._jobs_to_rank = sorted(self.backlog.jobs_ranked_by_points(), reverse=True)
        for name in edited:
            self._stale_jobs += self.active_jobs.by_reservation.get(name, ())
        # A job with a raised priority is placed by its owner's earlier jobs, so those go first.
        self._stale_jobs.sort(reverse=True)
        self.backlog.set_cluster(new)
        if new.cache is not old.cache or self.is_renewing_backlog:
            self._planner.forget_scans()

    def _renew_backlog(self, now: datetime) -> None:
        """Renew some of the outdated classes or, once those are done, some of the jobs."""
        classes = self._stale_classes[-RENEWALS_PER_PASS:]
        del self._stale_classes[-RENEWALS_PER_PASS:]
        for job_class in classes:
            if class_queue := self.backlog.class_queues.get(job_class):
                try:
                    resolved = resolve(self.config.cluster, job_class.resolved.request)
                except Exception:  # Renewing its jobs one by one sets them aside.
                    self._stale_jobs += (pending.job for pending in class_queue.pending_jobs)
                else:
                    self.backlog.replace_request(job_class, resolved)
        waiting = self._stale_jobs or self._jobs_to_rank
        job_ids = [
            waiting.pop() for _ in range(min(RENEWALS_PER_PASS - len(classes), len(waiting)))
        ]
        self.update_backlog(filter(None, map(self.active_jobs.jobs.get, job_ids)), now)

    def update_backlog(self, jobs: Iterable[Job], now: datetime) -> None:
        """Add, update or remove these jobs, according to whether they have tasks that may start."""
        for job in jobs:
            try:
                with handling(job.id):
                    self._update_job(job, now)
            except JobError as error:
                if not job_errors.is_recoverable(error):
                    raise
                self.backlog.remove(job.leader_id)
                self._errors[error.job] = error

    def _update_job(self, job: Job, now: datetime) -> None:
        if self.backlog.by_job:  # Any change to a job may affect those that wait.
            self.is_forecast_stale = True
        if job.het_size:
            self._update_heterogeneous_job(job, now)
            return
        task_count = 0 if job.owner_id in self.config.disabled else startable_tasks(job)
        self._constrained_jobs.discard(job.id)
        if not task_count:
            self.backlog.remove(job.id)
            return
        constraint = migration.constraint_of(attempts.next_task_to_start(job), self.config)
        if constraint:  # It applies only to the next task, so that task is planned alone.
            task_count = 1
            self._constrained_jobs.add(job.id)
        job_class = planner_input.to_job_class(job, self.config, constraint)
        if job.spec_error:
            raise job.spec_error
        self._put(job, job_class, self._effective_arrival(job, job_class.owner, now), task_count)

    def _update_heterogeneous_job(self, changed: Job, now: datetime) -> None:
        """Have the job in the backlog once, and only while all of its components may start."""
        jobs = list(filter(None, map(self.active_jobs.jobs.get, changed.component_ids)))
        self._constrained_jobs.discard(changed.leader_id)
        is_startable = len(jobs) == changed.het_size and all(map(startable_tasks, jobs))
        if not is_startable or changed.owner_id in self.config.disabled:
            self.backlog.remove(changed.leader_id)
            return
        self._constrained_jobs.add(changed.leader_id)
        classes = []
        for job in jobs:
            with handling(job.id):
                constraint = migration.constraint_of(attempts.next_task_to_start(job), self.config)
                classes.append(planner_input.to_job_class(job, self.config, constraint))
                if job.spec_error:
                    raise job.spec_error
        self.accounting.owners.update(each.owner for each in classes)
        whole = hetjobs.whole_class(classes)
        arrival = max(self._effective_arrival(job, whole.owner, now) for job in jobs)
        self._put(jobs[0], whole, arrival, task_count=1)

    def _put(self, job: Job, job_class: JobClass, arrival: float, task_count: int) -> None:
        old_queue, old = self.backlog.by_job.get(job.id, (None, None))
        is_known = (
            old_queue and old and old_queue.job_class == job_class and old.tasks >= task_count
        )
        self.backlog.put(job_class, PendingJob(arrival, job.id, task_count, _own_priority(job)))
        if not is_known:
            self._planner.note_arrival(job.id)
        self.accounting.owners.add(job_class.owner)
        self.is_forecast_stale = True

    def _effective_arrival(self, job: Job, owner: Owner, now: datetime) -> float:
        """Return the time by which the backlog orders the job. See planner/priority.py."""
        arrival = planner_input.effective_arrival(job, self.config, now)
        if job.shape.admin_points:
            return arrival
        lesser = self.backlog.first_lesser_arrival(owner, _own_priority(job))
        return priority.ahead_of_lesser_jobs(arrival, lesser)

    # Planning

    def start_jobs(self, changes: JobChangeSet) -> list[Attempt]:
        """Plan, carry out the plan, and return the new attempts, which are not yet saved."""
        self.keep_components_in_step(changes)
        self.update_backlog(changes.jobs.values(), changes.now)
        self._preemptions_left = PREEMPTIONS_PER_PASS
        if self.is_renewing_backlog or self._jobs_to_rank:
            self._renew_backlog(changes.now)
        self._enforce_due_preemptions(changes)
        if self.is_renewing_backlog:
            return []
        uncharged = chain(self.active_jobs.attempts.values(), changes.ended)
        self.accounting.refresh_fair_share(self.backlog, uncharged, self.config, changes.now)
        self.backlog.set_time(changes.now.timestamp())
        started: list[Attempt] = []
        while True:
            decided = self._plan(changes)
            self.next_plan_at = decided.next_pass_at or math.inf
            self._resume_suspended_jobs(changes, decided)
            started += self._create_attempts(changes, decided)
            self._give_preemption_notices(changes, decided)
            # A suspension frees its cores at once, as does a start that could not be made. In
            # either case the planner may now be able to start more.
            has_preempted = self._enforce_due_preemptions(changes)
            if not (has_preempted or self._errors):
                return started

    def keep_components_in_step(self, changes: JobChangeSet) -> None:
        """Pass on to all of a heterogeneous job what has befallen one of its components."""
        for attempt in self.heterogeneous_jobs.keep_in_step(changes):
            self._on_attempt_changed(changes, attempt)

    def _plan(self, changes: JobChangeSet) -> Plan:
        """Call the planner. If a job makes it fail, set that job aside and call it again."""
        self._set_aside_failed_jobs(changes)
        failed_classes: set[JobClass] = set()
        while True:
            try:
                return self._planner.plan(self.snapshot(), int(changes.now.timestamp()))
            except JobError as error:
                if not job_errors.is_recoverable(error):
                    raise
                if error.job not in self.backlog.by_job:  # It left the backlog during a scan.
                    continue
                class_queue, _ = self.backlog.by_job[error.job]
                job_ids = [error.job]
                # The jobs of a class are planned alike, so after a second failure all are removed.
                if class_queue.job_class in failed_classes:
                    job_ids = [pending.job for pending in class_queue.pending_jobs]
                failed_classes.add(class_queue.job_class)
                jobs = [self.active_jobs.jobs[job_id] for job_id in job_ids]
                job_errors.set_aside(changes, jobs, error)
                for job_id in job_ids:
                    self.backlog.remove(job_id)

    def _set_aside_failed_jobs(self, changes: JobChangeSet) -> None:
        """Set aside the jobs that could not be added to the backlog, if they still wait."""
        for job_id, error in self._errors.items():
            job = self.active_jobs.jobs.get(job_id)
            if job and any(not task.attempt for task in job.live_tasks):
                job_errors.set_aside(changes, [job], error)
        self._errors.clear()

    # Carrying out a plan

    def _resume_suspended_jobs(self, changes: JobChangeSet, decided: Plan) -> None:
        for run_key in decided.resumes:
            attempt = self.active_jobs.by_run_key[run_key]
            with handling(attempt.job_id, run_key):
                preemption.resume(changes, attempt)
                self._on_attempt_changed(changes, attempt)

    def _create_attempts(self, changes: JobChangeSet, decided: Plan) -> list[Attempt]:
        created = []
        for start in decided.starts:
            with handling(start.job):
                if attempt := self._create_attempt(changes, start):
                    created.append(attempt)
        job_ids = {start.job for start in decided.starts}
        self.update_backlog((self.active_jobs.jobs[job_id] for job_id in job_ids), changes.now)
        return created

    def _create_attempt(self, changes: JobChangeSet, start: Start) -> Attempt | None:
        job = self.active_jobs.jobs[start.job]
        # A waiting job has only its shape parsed, so reading `spec` here may be what reveals that
        # the spec is damaged. `update_backlog` then has the job set aside.
        together = map(self.active_jobs.jobs.__getitem__, job.component_ids)
        if any(each.spec and each.spec_error for each in together):
            return None
        if start.job_class.resolved.request.avoided:
            # This task had a migration constraint, so the job's other tasks were not planned.
            self.next_plan_at = 0
        connections = self.node_manager.connections
        node_ids = (assignment.host.id for assignment in start.assignments)
        incarnations = {node_id: connections[node_id].incarnation for node_id in node_ids}
        attempt = attempts.dispatch(changes, job, start, incarnations)
        self.active_jobs.put_attempt(attempt, changes.now)
        return attempt

    def _give_preemption_notices(self, changes: JobChangeSet, decided: Plan) -> None:
        for victim in decided.preemptions:
            with handling(victim.run.job, victim.run.key):
                attempt = self.active_jobs.by_run_key[victim.run.key]
                preemption.give_notice(changes, attempt, victim)
                self.active_jobs.put_attempt(attempt, changes.now)
        if decided.preemptions:
            self.keep_components_in_step(changes)

    def _enforce_due_preemptions(self, changes: JobChangeSet) -> bool:
        """Preempt attempts whose grace time is over, and return whether there were any."""
        all_due = (
            attempt
            for attempt in self.active_jobs.awaiting_preemption.values()
            if attempt.preempt_at and attempt.preempt_at <= changes.now
        )
        due = list(islice(all_due, self._preemptions_left))
        self._preemptions_left -= len(due)
        for attempt in due:
            with handling(attempt.job_id, planner_input.run_key(attempt)):
                preemption.enforce(changes, attempt)
                self._on_attempt_changed(changes, attempt)
        return bool(due)

    def _on_attempt_changed(self, changes: JobChangeSet, attempt: Attempt) -> None:
        self.active_jobs.put_attempt(attempt, changes.now)
        if attempt.pk:  # The state of an unsaved attempt is sent with its launch request.
            self.node_manager.send_desired_state(attempt)


def _own_priority(job: Job) -> int:
    return admin_points.own_priority(job.shape.priority, job.shape.admin_points)
