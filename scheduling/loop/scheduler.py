"""The leader's pass: hear users and nodes, plan, commit once, and only then speak to the nodes.

Any exception ends the process. Its successor starts from the database, and the agents repeat
every result that was not acknowledged, so nothing here needs to be undone. If the exception came
from one job, that job is set aside first, so that the successor does not meet it again.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from django.db.models import F
from django.utils import timezone

from nodes.agent.protocol import Message
from nodes.control.links import Links
from scheduling import planner_input
from scheduling.config import cluster_config
from scheduling.core.mail_events import MailEvent
from scheduling.core.states import WAITING, State
from scheduling.db import notify, table_statistics
from scheduling.db.locking import scheduler_lock
from scheduling.execution import launch_requests
from scheduling.lifecycle import control, loading, lookup
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.transactions import empty_inbox
from scheduling.loop import job_errors, workstations
from scheduling.loop.accounting_cache import AccountingCache
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.agent_reports import AgentReportHandler
from scheduling.loop.daily_charges import DailyCharger
from scheduling.loop.dependency_tracker import DependencyTracker
from scheduling.loop.dispatcher import Dispatcher
from scheduling.loop.gc_tuning import GarbageCollector
from scheduling.loop.load_balancer import LoadBalancer
from scheduling.loop.node_failure import NodeFailureDetector
from scheduling.loop.node_manager import NodeManager
from scheduling.loop.reason_updater import PendingReasonUpdater
from scheduling.models import Job, SchedulerState
from scheduling.planner.errors import JobError, handling

log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 5  # A standby deposes a leader that misses several: see db/election.py.
FIRST_CONTACT_SECONDS = 5  # How long the nodes get before the site is called ready without them.
# A short job's end follows its start so closely that one pass can record both.
_CAN_WAIT = {"pong": HEARTBEAT_SECONDS, "usage": HEARTBEAT_SECONDS, "started": 0.025}
MAX_WAITING_REPORTS = 50  # Or on a large site the next start would wait for thousands.


class DeposedError(RuntimeError):
    """Another leader has raised the epoch."""


class Scheduler:
    def __init__(self, open_links: Callable[[int], Links] = Links) -> None:
        """Take over as leader. `open_links` makes the links to the nodes for the new epoch."""
        with scheduler_lock() as scheduler_state:
            SchedulerState.objects.update(epoch=F("epoch") + 1)
            self.epoch = scheduler_state.epoch + 1
            self.node_manager = NodeManager(open_links(self.epoch))
            self.config = cluster_config.current(scheduler_state.settings_version)
        self.node_manager.follow(self.config)
        self.active_jobs, self.accounting = ActiveJobs(self.config), AccountingCache()
        self.dependency_tracker = DependencyTracker(self.active_jobs.jobs)
        self.dispatcher = Dispatcher(
            self.active_jobs, self.node_manager, self.accounting, self.config
        )
        self._began = time.monotonic()
        self._beat_at = 0.0
        self._has_read_all = False
        self._heard: list[tuple[int, Message]] = []
        self.losses = NodeFailureDetector(self.active_jobs, self.node_manager)
        self.balancer = LoadBalancer(self.active_jobs, self.node_manager)
        self.charger = DailyCharger(self.active_jobs, self.node_manager, self.accounting)
        self._saving: JobChangeSet | None = None
        self._unsendable: dict[int, JobError] = {}  # By attempt.
        self._disabled = self.config.disabled  # The users whose jobs have been held.
        self.reports = AgentReportHandler(self.active_jobs, self.node_manager, self.accounting)
        self._explainer, self._collector = PendingReasonUpdater(self._lock), GarbageCollector()
        self._statistics = table_statistics.GrowthWatcher()
        log.info("leading, in epoch %d", self.epoch)

    @property
    def has_unfinished_work(self) -> bool:
        """Whether the next pass is due at once, even if no message comes and no time passes."""
        return not self._has_read_all or bool(self._unsendable)

    def seconds_until_next_pass(self) -> float:
        """Seconds until the next pass is due, if nothing happens."""
        if self.has_unfinished_work:
            return 0
        seconds = self._beat_at + HEARTBEAT_SECONDS - time.monotonic() if self._beat_at else 0.25
        deadline = min(self.active_jobs.next_deadline, self.dispatcher.look_again_at)
        seconds = min(seconds, deadline - time.time())
        if self.node_manager.unconnected:
            seconds = min(seconds, 1)
        return max(seconds, 0)

    def collect(self) -> float:
        """Take in the agents' messages. Returns for how many seconds they can wait."""
        fresh = []
        for node_id, message in self.node_manager.links.messages():
            if message["type"] == "ring":  # A command is waiting there. That needs no pass.
                notify.request_tunnel(node_id)
            else:
                fresh.append((node_id, message))
        self._heard += fresh
        if len(self._heard) >= MAX_WAITING_REPORTS:
            return 0
        return min((_CAN_WAIT.get(message["type"], 0) for _, message in fresh), default=math.inf)

    def between_passes(self) -> float:
        """Do a little of the work that can wait. Returns the seconds until there is more."""
        if not self._has_read_all:
            return math.inf
        self._collector.poll()
        self._statistics.poll(len(self.active_jobs.jobs))
        return self._explainer.work(self.dispatcher)

    @contextmanager
    def _lock(self) -> Iterator[SchedulerState]:
        with scheduler_lock() as scheduler_state:
            if scheduler_state.epoch != self.epoch:
                raise DeposedError(f"the epoch is {scheduler_state.epoch}, not {self.epoch}")
            yield scheduler_state

    def run_pass(self) -> None:
        try:
            self._run_pass()
        except JobError as error:
            if not job_errors.is_outage(error.__cause__):
                self._set_aside(error)
            raise
        except Exception as error:
            if self._saving and not job_errors.is_outage(error):
                if found := job_errors.unsavable(self._saving, error):
                    self._set_aside(found)
            raise

    def _set_aside(self, error: JobError) -> None:
        with self._lock() as scheduler_state:
            changes = JobChangeSet(scheduler_state, self.config, Actor())
            job_errors.set_aside(changes, loading.by_ids([error.job]), error)
            changes.save()

    def _run_pass(self) -> None:
        with self._lock() as scheduler_state:
            self._follow_settings(scheduler_state.settings_version)
            changes = JobChangeSet(scheduler_state, self.config, Actor())
            self._hear_users(changes)
            if self._disabled is not self.config.disabled:
                changed, self._disabled = (
                    self._disabled ^ self.config.disabled,
                    self.config.disabled,
                )
                jobs = self.active_jobs.jobs.values() if changed else ()
                self._follow_owners(changes, (job for job in jobs if job.owner_id in changed))
            has_new_balances = self.accounting.refresh_budgets(changes.now)
            self._hear_nodes(changes)
            if self.charger.charge_past_days(changes) or has_new_balances:
                self.charger.limit_open_ended_jobs(changes)
            if self.node_manager.changed_a_node():
                self._follow_settings(cluster_config.announce_change())
                changes.config = self.config
            self._set_aside_unsendable(changes)
            self.node_manager.check_health(self.config)
            self._keep_time(changes)
            workstations.follow_owners(changes, self.active_jobs, self.node_manager)
            if self.balancer.poll(changes):
                self.dispatcher.expect_change()
            self.dependency_tracker.settle(changes)
            self._start_jobs(changes)
            self._saving = changes
            changes.save()
            self._saving = None
            self._write_orders()
            self._beat()
        self.node_manager.flush()
        for job in changes.jobs.values():
            self._track(job)

    def _follow_settings(self, version: str) -> None:
        if version != self.config.version:
            self.config = cluster_config.current(version)
            self.node_manager.follow(self.config)
            self.active_jobs.follow(self.config, timezone.now())
            self.accounting.invalidate()
            self.dispatcher = Dispatcher(
                self.active_jobs, self.node_manager, self.accounting, self.config
            )

    def _track(self, job: Job) -> None:
        with handling(job.id):
            self.active_jobs.note_start_time(job)
        if not job.live_tasks:
            self.dependency_tracker.forget(job.id)
            self.active_jobs.forget(job.id)

    # Users

    def _hear_users(self, changes: JobChangeSet) -> None:
        news = empty_inbox()
        if not self._has_read_all:
            self._read(changes, loading.with_live_tasks(lookup.unfinished()).values())
        elif news:
            self._read(changes, loading.by_ids({job_id for job_id, _ in news}))
        self._has_read_all = True
        self._pass_on(order for _, order in news if order)

    def _pass_on(self, wishes: Iterable[Message]) -> None:
        for order in wishes:
            if attempt := self.active_jobs.attempts.get(order["attempt"]):
                self.node_manager.send_to_job_nodes(attempt, order)

    def _read(self, changes: JobChangeSet, fresh: Collection[Job]) -> None:
        fresh = [
            job
            for job in fresh
            if job.id in self.active_jobs.jobs or not job_errors.is_set_aside(job)
        ]
        for job in fresh:
            with handling(job.id):
                for gone in self.active_jobs.replace(job, changes.now):
                    self.accounting.invalidate()
                    self.reports.disown(gone)
                for task in job.live_tasks:
                    if task.attempt:
                        self.node_manager.send_to_job_nodes(
                            task.attempt, *launch_requests.desired_state_messages(task.attempt)
                        )
        self.dispatcher.update(fresh, changes.now)
        self.dependency_tracker.read(changes, fresh)
        for job in fresh:
            self._track(job)
            if job.shape.immediate and job.live_tasks:
                changes.mark_dirty(job)
        self._follow_owners(changes, fresh)

    def _follow_owners(self, changes: JobChangeSet, jobs: Iterable[Job]) -> None:
        """Hold the waiting tasks of users who are disabled, and free those of users who were."""
        for job in jobs:
            is_disabled = job.owner_id in self.config.disabled
            for task in job.live_tasks:
                if task.state in WAITING and not task.holds:
                    if is_disabled != (task.state == State.HELD):
                        changes.set_waiting_state(task)
                        kind = "held" if is_disabled else "released"
                        changes.add_event(
                            task, kind, f"Its owner was {'dis' if is_disabled else 'en'}abled"
                        )

    # Nodes

    def _hear_nodes(self, changes: JobChangeSet) -> None:
        reports, self._heard = self._heard, []
        for node_id, message in reports:
            if node_id not in self.config.nodes:
                continue
            if (kind := message["type"]) == "welcome":
                self.node_manager.welcomed(self.config.nodes[node_id], message)
                self.reports.compare(changes, node_id, message)
                self.dispatcher.expect_change()
            elif kind == "down":
                self.node_manager.lost_link(self.config.nodes[node_id], message)
                self.dispatcher.expect_change()
            elif kind == "owner":
                self.node_manager.learn(
                    node_id, {"owner": message["state"], "owner_sign": message["sign"]}
                )
                self.dispatcher.expect_change()
            elif kind == "well":
                self.node_manager.passed_check(node_id, message["id"])
                self.dispatcher.expect_change()
            elif kind == "pong":
                self.node_manager.heard(node_id, message["facts"])
            else:
                self.reports.hear(changes, node_id, message)

    def _keep_time(self, changes: JobChangeSet) -> None:
        for job in self.active_jobs.due(changes.now):
            with handling(job.id):
                for task in job.live_tasks:
                    if task.state == State.DEFERRED:
                        changes.set_waiting_state(task)
                    if (
                        task.migration_constraint
                        and task.migration_constraint.get("until", math.inf)
                        <= changes.now.timestamp()
                    ):
                        task.migration_constraint = None
                        changes.mark_dirty(job, task)
        for node_id in list(self.losses.nodes(self.config)):
            self.reports.lose(changes, node_id)
        for job in [self.active_jobs.jobs[job_id] for job_id in self.active_jobs.in_reservations]:
            advance_reservation = self.config.cluster.reservations.get(job.shape.reservation)
            if not (
                advance_reservation and advance_reservation.current(int(changes.now.timestamp()))
            ):
                with handling(job.id):
                    self._close_reservation(changes, job)

    def _close_reservation(self, changes: JobChangeSet, job: Job) -> None:
        """A job that runs to its reservation's end is stopped by its own walltime."""
        text = "Its reservation has ended, or was deleted"
        for task in list(job.live_tasks):
            if not (attempt := task.attempt):
                changes.add_event(task, "cancelled", text)
                changes.transition(task, State.CANCELLED, "cancelled", text)
                changes.queue_mail(task, MailEvent.ABORT, MailEvent.FAIL)
            elif not attempt.stop_cause:
                if (
                    self.active_jobs.resource_map.runs[planner_input.run_key(attempt)].end
                    > changes.now.timestamp() + 2
                ):
                    control.stop(changes, task, "cancelled", text)
                    self.node_manager.send_to_job_nodes(
                        attempt, *launch_requests.desired_state_messages(attempt)
                    )

    # Starting

    def _start_jobs(self, changes: JobChangeSet) -> None:
        for attempt in self.dispatcher.start_jobs(changes):
            self.reports.unsent += [(attempt, node_id) for node_id in attempt.node_ids]
        self._give_up_immediate_jobs(changes)
        self._pass_on(order for _, order in changes.orders)

    def _give_up_immediate_jobs(self, changes: JobChangeSet) -> None:
        for job in [job for job in changes.jobs.values() if job.spec.immediate]:
            for task in [
                task for task in job.live_tasks if task.state in WAITING and not task.runs
            ]:
                text = "It was to start at once or not at all, and could not"
                changes.add_event(task, "cancelled", text)
                changes.transition(task, State.CANCELLED, "immediate", text)
                self.dependency_tracker.settle(changes)
                self.dispatcher.update(changes.jobs.values(), changes.now)

    def _write_orders(self) -> None:
        """Attempts have their numbers once the batch is saved."""
        starting = [
            (attempt, node) for attempt, node in self.reports.unsent if not attempt.ended_at
        ]
        self.reports.unsent, fencing = [], self.reports.fencing
        payloads = self.active_jobs.payloads(job_ids := {attempt.job_id for attempt, _ in starting})
        fencing.read_dependencies(job_ids)
        for attempt, node_id in starting:
            self.active_jobs.attempts[attempt.pk] = attempt
            try:
                with handling(attempt.job_id, planner_input.run_key(attempt)):
                    if damage := (payload := payloads[attempt.job_id]).launch.get("damaged"):
                        raise ValueError(f"its arguments and variables cannot be read: {damage}")
                    order = launch_requests.launch_message(attempt, node_id, payload, self.config)
                    order["predecessors"] = fencing.predecessors(attempt, node_id, self.config)
            except JobError as error:
                if job_errors.is_outage(error.__cause__):
                    raise
                self._unsendable[attempt.pk] = error
            else:
                self.node_manager.send_to_node(node_id, order)
                if attempt.task.state != State.STARTING:
                    self.node_manager.send_to_node(
                        node_id, *launch_requests.desired_state_messages(attempt)
                    )

    def _set_aside_unsendable(self, changes: JobChangeSet) -> None:
        """The starts that the last pass committed, and could not describe to their nodes."""
        errors, self._unsendable = self._unsendable, {}
        for number, error in errors.items():
            if attempt := self.active_jobs.attempts.get(number):
                self.active_jobs.close(attempt)
                self.active_jobs.forget_payload(attempt.job_id)
                self.reports.disown(attempt)
                job_errors.set_aside(changes, [attempt.job], error)

    def _beat(self) -> None:
        now = time.monotonic()
        all_tried = all(
            self.node_manager.contacts[pk].tried for pk in self.node_manager.unconnected
        )
        ready = self._beat_at or all_tried or now - self._began > FIRST_CONTACT_SECONDS
        if ready and (not self._beat_at or now - self._beat_at >= HEARTBEAT_SECONDS):
            self._beat_at = now
            SchedulerState.objects.update(listening_at=timezone.now())
