"""The scheduler's pass: read users' changes and nodes' reports, plan, commit, and then send.

A pass is one transaction under the scheduler lock. Messages for the nodes are buffered until it
has committed, so a node never acts on a decision that the database lacks.

Any exception ends the process. The next leader starts from the database, and the agents repeat
every result that was not acknowledged, so nothing here needs to be undone. If one job caused the
exception, that job is first set aside (job_errors.py), so that the next leader does not fail too.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from django.db.models import F
from django.utils import timezone

from nodes.agent.protocol import DISK_SPACE_OK, TUNNEL_REQUEST, Message
from nodes.control.links import Links
from nodes.models import Node
from scheduling.config import cluster_config, settings_log
from scheduling.config.settings_log import Part
from scheduling.db import notify, table_statistics
from scheduling.db.locking import scheduler_lock
from scheduling.lifecycle import automatic_actions, loading
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.transactions import empty_inbox
from scheduling.loop import job_errors, workstations
from scheduling.loop.accounting_cache import AccountingCache
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.agent_reports import AgentReportHandler
from scheduling.loop.daily_charges import DailyCharger
from scheduling.loop.dependencies.tracker import DependencyTracker
from scheduling.loop.dispatcher import Dispatcher
from scheduling.loop.due_actions import DueActions
from scheduling.loop.fencing import Fencing
from scheduling.loop.gc_tuning import GarbageCollector
from scheduling.loop.health_checks import HealthChecker
from scheduling.loop.immediate_jobs import ImmediateJobs
from scheduling.loop.job_loader import JobLoader, Loaded
from scheduling.loop.launcher import Launcher
from scheduling.loop.load_balancer import LoadBalancer
from scheduling.loop.node_failure import NodeFailureDetector
from scheduling.loop.node_manager import NodeManager
from scheduling.loop.reason_updater import PendingReasonUpdater
from scheduling.loop.reboots import Rebooter
from scheduling.models import Attempt, Job, SchedulerState, Task
from scheduling.planner.errors import JobError, handling

log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 5  # A standby deposes a leader that misses several: see db/election.py.
FIRST_CONTACT_SECONDS = 5  # After this long, the site is ready even if some nodes have not replied.
STARTUP_POLL_SECONDS = 0.25  # The longest time between passes before the first heartbeat.
DISCONNECTED_POLL_SECONDS = 1  # The longest time between passes while a node is disconnected.
# How long each type of message may wait for a pass. Any other type causes a pass at once.
# A short job's end follows its start so closely that one pass can record both.
_MAX_DELAY_SECONDS = {"pong": HEARTBEAT_SECONDS, "usage": HEARTBEAT_SECONDS, "started": 0.025}
# This many waiting messages cause a pass too. Otherwise, on a large site, the next job's start
# would wait for thousands of them to be handled.
MAX_WAITING_MESSAGES = 50
MAX_MESSAGES_PER_PASS = 300
CLOCK_STEP_SECONDS = 1  # A smaller step back of the wall clock is ignored.


class DeposedError(RuntimeError):
    """Another scheduler has become the leader, and has raised the epoch."""


class Scheduler:
    """The leader's in-memory state, and the pass that updates it. main_loop.py drives it."""

    def __init__(self, open_links: Callable[[int], Links] = Links) -> None:
        """Take over as leader. `open_links` makes the links to the nodes for the new epoch."""
        cluster_config.current()  # The settings are thus read without the lock.
        with scheduler_lock() as scheduler_state:
            SchedulerState.objects.update(epoch=F("epoch") + 1)
            self.epoch = scheduler_state.epoch + 1
            self.node_manager = nodes = NodeManager(open_links(self.epoch))
            self.config = cluster_config.current(scheduler_state.settings_version)
        nodes.apply_config(self.config)

        self.active_jobs = jobs = ActiveJobs(self.config)
        self.job_loader = JobLoader(jobs.jobs)
        self.due_actions = DueActions(jobs, nodes, self.config)
        self.accounting = AccountingCache()
        self.dependency_tracker = DependencyTracker(jobs.jobs)
        self.dispatcher = Dispatcher(jobs, nodes, self.accounting, self.config)
        self.immediate_jobs = ImmediateJobs(self.dispatcher, self.dependency_tracker)
        fencing = Fencing(nodes)
        self.agent_reports = AgentReportHandler(jobs, nodes, self.accounting, fencing)
        self.launcher = Launcher(jobs, nodes, self.agent_reports, fencing)
        self.health_checker = HealthChecker(nodes, self.config)
        self.rebooter = Rebooter(jobs, nodes, self.config)
        self.failure_detector = NodeFailureDetector(jobs, nodes)
        self.load_balancer = LoadBalancer(jobs, nodes)
        self.daily_charger = DailyCharger(jobs, nodes, self.accounting)
        self._reason_updater = PendingReasonUpdater(self._lock, self.health_checker)
        self._garbage_collector = GarbageCollector()
        self._table_statistics = table_statistics.GrowthWatcher()

        self._started_at = time.monotonic()
        self._last_pass_at = time.time()
        self._heartbeat_at = 0.0  # In monotonic time, or 0 before the first heartbeat.
        self._waiting_messages: deque[tuple[int, Message]] = deque()  # Each with its node's id.
        self._has_overdue_messages = False  # The last pass could not handle them all.
        self._changes_being_saved: JobChangeSet | None = None
        log.info("leading, in epoch %d", self.epoch)

    # The pass

    def run_pass(self) -> None:
        """Run one pass. If one job makes it fail, set that job aside before raising the error."""
        try:
            self._run_pass()
        except JobError as error:
            if not job_errors.is_outage(error.__cause__):
                self._set_aside(error)
            raise
        except Exception as error:
            if self._changes_being_saved and not job_errors.is_outage(error):
                if job_error := job_errors.find_unsavable_job(self._changes_being_saved, error):
                    self._set_aside(job_error)
            raise

    def _run_pass(self) -> None:
        cluster_config.current()  # A large change of settings is thus read without the lock.
        with self._lock() as scheduler_state:
            # Take in what users and admins have changed.
            self._reload_config_if_changed(scheduler_state.settings_version)
            self._reload_config_if_clock_went_back()
            changes = JobChangeSet(scheduler_state, self.config, Actor())
            self._read_inbox(changes)
            if self.job_loader.may_plan:
                self._decide(changes)

            # Save, and prepare the messages for the nodes.
            self._forward_to_agents(message for _, message in changes.agent_messages)
            self._save(changes)
            self._record_heartbeat()

        # The pass has committed.
        self.launcher.send_launch_requests(self.config)
        self.node_manager.flush()
        for task in changes.changed_tasks():
            self.active_jobs.set_timers(task)
        for job in changes.jobs.values():
            self._forget_if_finished(job)

    def _decide(self, changes: JobChangeSet) -> None:
        """Run the steps that need to know every running job. Each does a bounded amount."""
        # Take in what has happened on the nodes.
        has_new_budgets = self.accounting.refresh_budgets(changes.now)
        self._handle_agent_messages(changes)
        self._charge_running_jobs(changes, has_new_budgets)
        if self.rebooter.poll(self.config):
            self.dispatcher.request_forecast()
        self._publish_node_changes(changes)
        self.launcher.set_aside_unlaunchable_jobs(changes)
        self.health_checker.request_due_checks(self.config)

        # Act on the time that has passed, and on the condition of the nodes.
        self._update_waiting_tasks(changes)
        self._end_attempts_on_failed_nodes(changes)
        self.due_actions.cancel_jobs_of_ended_reservations(changes)
        workstations.yield_to_owners(changes, self.active_jobs, self.node_manager)
        self._move_jobs_off_overloaded_nodes(changes)

        # Decide what starts.
        self.dependency_tracker.resolve(changes)
        self._start_and_preempt_jobs(changes)
        self._cancel_unstarted_immediate_jobs(changes)
        self.dispatcher.keep_components_in_step(changes)
        self.dependency_tracker.note_transitions(changes)  # For the next pass.

    @contextmanager
    def _lock(self) -> Iterator[SchedulerState]:
        """Take the scheduler lock, and check that this scheduler is still the leader."""
        with scheduler_lock() as scheduler_state:
            if scheduler_state.epoch != self.epoch:
                raise DeposedError(f"the epoch is {scheduler_state.epoch}, not {self.epoch}")
            yield scheduler_state

    def _set_aside(self, error: JobError) -> None:
        """Set a job aside in a transaction of its own, after the pass has been rolled back."""
        with self._lock() as scheduler_state:
            changes = JobChangeSet(scheduler_state, self.config, Actor())
            job_errors.set_aside(changes, loading.by_ids([error.job]), error)
            changes.save()

    # The steps of the pass, in order

    def _reload_config_if_changed(self, version: str) -> None:
        """Load a new cluster config, and bring up to date whatever its changes touch."""
        old = self.config
        if version == old.version:
            return
        self.config = config = cluster_config.current(version)
        changes = settings_log.between(old.version, version) or {Part.EVERYTHING: set()}
        node_ids = None if Part.EVERYTHING in changes else changes.get(Part.NODES, set())
        self.node_manager.apply_config(config, node_ids)
        self.health_checker.apply_config(config, None if Part.SITE in changes else node_ids)
        self.rebooter.apply_config(config, node_ids)
        if config.cluster.mixed_gpus != old.cluster.mixed_gpus:  # They are resources of their own.
            changes = {Part.EVERYTHING: set()}
        self.active_jobs.apply_config(config, changes, timezone.now())
        self.accounting.apply_config(old.cluster, config.cluster, changes)
        self.dispatcher.apply_config(config, changes)

    def _reload_config_if_clock_went_back(self) -> None:
        """Have every process read the settings again, since an ended reservation may be back."""
        last_pass_at, self._last_pass_at = self._last_pass_at, time.time()
        if self._last_pass_at < last_pass_at - CLOCK_STEP_SECONDS:
            self._reload_config_if_changed(cluster_config.announce_change())

    def _read_inbox(self, changes: JobChangeSet) -> None:
        """Read the jobs that other processes have changed, and some that are not yet in memory."""
        notices = empty_inbox()
        if notices or self.job_loader.has_unfinished_work:
            self._adopt_jobs(changes, self.job_loader.load(notices))
        self._forward_to_agents(notice.message for notice in notices if notice.message)

    def _adopt_jobs(self, changes: JobChangeSet, loaded: Loaded) -> None:
        """Replace the in-memory copies of some jobs and tasks by those just loaded."""
        known = self.active_jobs.jobs
        jobs = [job for job in loaded.whole if job.id in known or not job_errors.is_set_aside(job)]
        for job in jobs:
            with handling(job.id):
                ended_attempts = self.active_jobs.replace(job, changes.now)
                self._follow_up_tasks(changes, job, job.live_tasks, ended_attempts)
        for new_job, tasks in loaded.partial:
            job = known[new_job.id]
            jobs.append(job)
            with handling(job.id):
                ended_attempts = self.active_jobs.replace_rows(new_job, tasks, changes.now)
                unfinished = [task for task in tasks if not task.is_finished]
                self._follow_up_tasks(changes, job, unfinished, ended_attempts)
        self.dispatcher.update_backlog(jobs, changes.now)
        self.dependency_tracker.load(jobs)
        for job in jobs:
            if job.shape.immediate and job.live_tasks:
                self.immediate_jobs.add(job)
            if job.het_size:
                self.dispatcher.heterogeneous_jobs.note_loaded(job)
            self._forget_if_finished(job)

    def _follow_up_tasks(
        self, changes: JobChangeSet, job: Job, tasks: list[Task], ended_attempts: list[Attempt]
    ) -> None:
        """Act on some newly loaded live tasks, and on the attempts that another process ended."""
        for attempt in ended_attempts:
            self.accounting.invalidate()
            self.agent_reports.abandon(attempt)
        for task in tasks:
            self.active_jobs.set_timers(task)
            if task.attempt:
                self.node_manager.send_desired_state(task.attempt)
        if any(automatic_actions.is_outdated(changes, task) for task in tasks):
            self.due_actions.add(job.owner_id, job.id)

    def _handle_agent_messages(self, changes: JobChangeSet) -> None:
        for _ in range(min(len(self._waiting_messages), MAX_MESSAGES_PER_PASS)):
            node_id, message = self._waiting_messages.popleft()
            self.node_manager.mark_handled(node_id, message)
            if node := self.config.nodes.get(node_id):
                self._handle_agent_message(changes, node, message)
        self._has_overdue_messages = bool(self._waiting_messages)

    def _handle_agent_message(self, changes: JobChangeSet, node: Node, message: Message) -> None:
        """Route one message. docs/agent-protocol.md lists the types, and the link adds `down`."""
        message_type = message["type"]
        if message_type == "welcome":
            self.node_manager.on_connected(node, message)
            self.health_checker.on_connected(node.pk)
            for attempt in self.agent_reports.reconcile(changes, node.pk, message):
                self.launcher.add(attempt, [node.pk])
            self.dispatcher.request_forecast()
        elif message_type == "down":
            self.node_manager.on_disconnected(node, message)
            self.dispatcher.request_forecast()
        elif message_type == "owner":
            facts = {"owner": message["state"], "owner_sign": message["sign"]}
            self.node_manager.publish_facts(node.pk, facts)
            self.dispatcher.request_forecast()
        elif message_type == "well":
            self.health_checker.on_check_passed(node.pk, message["id"])
            self.dispatcher.request_forecast()
        elif message_type == "reboot_failed":
            self.rebooter.on_failed(node, message["reason"])
        elif message_type == "pong":
            self.node_manager.update_facts(node.pk, message["facts"])
        elif message_type == "fetch":
            self.launcher.transfers.on_fetch(node.pk, message["key"])
        elif message_type == "fetched":
            self.launcher.transfers.on_fetched(node.pk)
        elif message_type == DISK_SPACE_OK:
            self.node_manager.resume_after_full_disk(node.pk)
        else:
            if "drain" in message:  # An `unwell` or `ended` message may give a reason to drain.
                self.node_manager.drain(node.pk, message["drain"])
            self.agent_reports.handle(changes, node.pk, message)

    def _charge_running_jobs(self, changes: JobChangeSet, has_new_budgets: bool) -> None:
        is_limit_check_due = self.daily_charger.charge_past_days(changes)
        if is_limit_check_due or has_new_budgets:
            self.daily_charger.limit_open_ended_jobs(changes)

    def _publish_node_changes(self, changes: JobChangeSet) -> None:
        """Make every process read again the nodes that the loop has changed."""
        if node_ids := self.node_manager.changed_nodes:
            self.node_manager.changed_nodes = set()
            self._reload_config_if_changed(cluster_config.announce_change(Part.NODES, node_ids))
            changes.config = self.config

    def _update_waiting_tasks(self, changes: JobChangeSet) -> None:
        toggled = self.due_actions.add_jobs_of_disabled_users(self.config)
        self.dispatcher.update_backlog(toggled, changes.now)  # None may start before it is held.
        self.due_actions.update_waiting_tasks(changes)

    def _end_attempts_on_failed_nodes(self, changes: JobChangeSet) -> None:
        for node_id in self.failure_detector.find_failed_nodes(self.config):
            self.agent_reports.on_node_failed(changes, node_id)

    def _move_jobs_off_overloaded_nodes(self, changes: JobChangeSet) -> None:
        has_availability_changed = self.load_balancer.poll(changes)
        if has_availability_changed:
            self.dispatcher.request_forecast()

    def _start_and_preempt_jobs(self, changes: JobChangeSet) -> None:
        self.immediate_jobs.add_changed(changes)
        for attempt in self.dispatcher.start_jobs(changes):
            self.launcher.add(attempt, attempt.node_ids)

    def _cancel_unstarted_immediate_jobs(self, changes: JobChangeSet) -> None:
        if self.immediate_jobs.cancel_unstarted(changes):
            self.dispatcher.update_backlog(changes.jobs.values(), changes.now)

    def _forward_to_agents(self, messages: Iterable[Message]) -> None:
        """Send one-off messages, such as signals, to the nodes of the attempts that they name."""
        for message in messages:
            if attempt := self.active_jobs.attempts.get(message["attempt"]):
                self.node_manager.send_to_job_nodes(attempt, message)

    def _save(self, changes: JobChangeSet) -> None:
        self._changes_being_saved = changes  # If the save fails, `run_pass` finds the job at fault.
        changes.save()
        self._changes_being_saved = None

    def _record_heartbeat(self) -> None:
        """Record that the leader is alive, if a heartbeat is due.

        The first heartbeat marks the site as ready, so it waits briefly for the nodes to connect.
        """
        now = time.monotonic()
        if self._heartbeat_at:
            is_due = now - self._heartbeat_at >= HEARTBEAT_SECONDS
        else:
            has_timed_out = now - self._started_at > FIRST_CONTACT_SECONDS
            is_due = has_timed_out or self.node_manager.has_tried_all_nodes()
        if is_due:
            self._heartbeat_at = now
            SchedulerState.objects.update(listening_at=timezone.now())

    def _forget_if_finished(self, job: Job) -> None:
        if not job.live_tasks:
            self.dependency_tracker.forget(job)
            self.active_jobs.forget(job.id)

    # Between passes

    @property
    def has_unfinished_work(self) -> bool:
        """Whether the next pass is due at once, even if no message comes and no time passes."""
        return (
            self.job_loader.has_unfinished_work
            or self.due_actions.has_unfinished_work
            or self.daily_charger.has_unfinished_work
            or self.dispatcher.has_unfinished_work
            or self.immediate_jobs.has_unfinished_work
            or self._has_overdue_messages
            or self.dependency_tracker.has_unfinished_work
            or self.rebooter.has_unfinished_work
            or self.launcher.has_unfinished_work
        )

    def seconds_until_next_pass(self) -> float:
        """Return how long the loop may sleep if no user or node wakes it."""
        if self.has_unfinished_work:
            return 0
        if self._heartbeat_at:
            seconds = self._heartbeat_at + HEARTBEAT_SECONDS - time.monotonic()
        else:
            seconds = STARTUP_POLL_SECONDS
        deadline = min(self.active_jobs.next_deadline, self.dispatcher.next_plan_at)
        seconds = min(seconds, deadline - time.time())
        if self.node_manager.disconnected:
            seconds = min(seconds, DISCONNECTED_POLL_SECONDS)
        return max(seconds, 0)

    def receive_messages(self) -> float:
        """Buffer the agents' new messages, and return how many seconds they may wait for a pass."""
        max_delay = math.inf
        for node_id, message in self.node_manager.receive():
            if message["type"] == TUNNEL_REQUEST:  # It is for the gateway, and needs no pass.
                notify.request_tunnel(node_id)
            else:
                self._waiting_messages.append((node_id, message))
                max_delay = min(max_delay, _MAX_DELAY_SECONDS.get(message["type"], 0))
        if len(self._waiting_messages) >= MAX_WAITING_MESSAGES:
            return 0
        return max_delay

    def do_background_work(self) -> float:
        """Do a little of the work that can wait, and return the seconds until more is due."""
        if not self.job_loader.may_plan:
            return math.inf
        self._garbage_collector.poll(len(self.active_jobs.jobs) + len(self.active_jobs.attempts))
        unfinished = len(self.active_jobs.jobs) + self.dependency_tracker.unsettled_count
        self._table_statistics.poll(unfinished)
        return self._reason_updater.run_slice(self.dispatcher)
