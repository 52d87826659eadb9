"""The leader's pass: hear users and nodes, plan, commit once, and only then speak to the nodes.

Any exception ends the process. Its successor starts from the database, and the agents repeat
every result that was not acknowledged, so nothing here needs to be undone. If the exception came
from one job, that job is set aside first, so that the successor does not meet it again.
"""

import logging
import math
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from django.db.models import F
from django.utils import timezone

from nodes.agent.protocol import Message
from scheduling import planner_input
from scheduling.config import cluster_config
from scheduling.core.states import WAITING, State
from scheduling.db import notify, table_statistics
from scheduling.execution import launch_requests
from scheduling.lifecycle import control, loading, lookup
from scheduling.lifecycle.change_set import Actor, Batch
from scheduling.lifecycle.transactions import empty_inbox, take_turn
from scheduling.loop import job_errors, workstations
from scheduling.loop.accounting_cache import Books
from scheduling.loop.active_jobs import Live
from scheduling.loop.agent_reports import Reports
from scheduling.loop.daily_charges import Charger
from scheduling.loop.dependency_tracker import Waiters
from scheduling.loop.dispatcher import Starter
from scheduling.loop.gc_tuning import Collector
from scheduling.loop.load_balancer import Balancer
from scheduling.loop.node_failure import Losses
from scheduling.loop.node_manager import Fleet
from scheduling.loop.reason_updater import Explainer
from scheduling.models import Job, Turn
from scheduling.planner.errors import JobError, handling

log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 5  # A standby deposes a leader that misses several: see notify.py.
FIRST_CONTACT_SECONDS = 5  # How long the nodes get before the site is called ready without them.
# A short job's end follows its start so closely that one pass can record both.
_CAN_WAIT = {"pong": HEARTBEAT_SECONDS, "usage": HEARTBEAT_SECONDS, "started": 0.025}
MOST_WAITING_REPORTS = 50  # Or on a large site the next start would wait for thousands.


class DeposedError(RuntimeError):
    """Another leader has raised the epoch."""


class Leader:
    def __init__(self) -> None:
        with take_turn() as turn:
            Turn.objects.update(epoch=F("epoch") + 1)
            self.epoch = turn.epoch + 1
            self.fleet = Fleet(self.epoch)
            self.view = cluster_config.current(turn.settings_version)
        self.fleet.follow(self.view)
        self.live, self.books = Live(self.view), Books()
        self.waiters = Waiters(self.live.jobs)
        self.starter = Starter(self.live, self.fleet, self.books, self.view)
        self._began = time.monotonic()
        self._beat_at = 0.0
        self._has_read_all = False
        self._heard: list[tuple[int, Message]] = []
        self.losses = Losses(self.live, self.fleet)
        self.balancer = Balancer(self.live, self.fleet)
        self.charger = Charger(self.live, self.fleet, self.books)
        self._saving: Batch | None = None
        self._unsendable: dict[int, JobError] = {}  # By attempt.
        self._disabled = self.view.disabled  # The users whose jobs have been held.
        self.reports = Reports(self.live, self.fleet, self.books)
        self._explainer, self._collector = Explainer(self._turn), Collector()
        self._statistics = table_statistics.Watch()
        log.info("leading, in epoch %d", self.epoch)

    def patience(self) -> float:
        """Seconds until the next pass is due, if nothing happens."""
        if not self._has_read_all or self._unsendable:
            return 0
        seconds = self._beat_at + HEARTBEAT_SECONDS - time.monotonic() if self._beat_at else 0.25
        deadline = min(self.live.next_deadline, self.starter.look_again_at)
        seconds = min(seconds, deadline - time.time())
        if self.fleet.unconnected:
            seconds = min(seconds, 1)
        return max(seconds, 0)

    def collect(self) -> float:
        """Take in the agents' messages. Returns for how many seconds they can wait."""
        fresh = []
        for node_id, message in self.fleet.links.messages():
            if message["type"] == "ring":  # A command is waiting there. That needs no pass.
                notify.ring(node_id)
            else:
                fresh.append((node_id, message))
        self._heard += fresh
        if len(self._heard) >= MOST_WAITING_REPORTS:
            return 0
        return min((_CAN_WAIT.get(message["type"], 0) for _, message in fresh), default=math.inf)

    def between_passes(self) -> float:
        """Do a little of the work that can wait. Returns the seconds until there is more."""
        if not self._has_read_all:
            return math.inf
        self._collector.tend()
        self._statistics.tend(len(self.live.jobs))
        return self._explainer.work(self.starter)

    @contextmanager
    def _turn(self) -> Iterator[Turn]:
        with take_turn() as turn:
            if turn.epoch != self.epoch:
                raise DeposedError(f"the epoch is {turn.epoch}, not {self.epoch}")
            yield turn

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
        with self._turn() as turn:
            batch = Batch(turn, self.view, Actor())
            job_errors.set_aside(batch, loading.by_ids([error.job]), error)
            batch.save()

    def _run_pass(self) -> None:
        with self._turn() as turn:
            self._follow_settings(turn.settings_version)
            batch = Batch(turn, self.view, Actor())
            self._hear_users(batch)
            if self._disabled is not self.view.disabled:
                changed, self._disabled = self._disabled ^ self.view.disabled, self.view.disabled
                jobs = self.live.jobs.values() if changed else ()
                self._follow_owners(batch, (job for job in jobs if job.owner_id in changed))
            has_new_balances = self.books.read_balances(batch.now)
            self._hear_nodes(batch)
            if self.charger.charge_past_days(batch) or has_new_balances:
                self.charger.limit_open_ended_jobs(batch)
            if self.fleet.changed_a_node():
                self._follow_settings(cluster_config.announce_change())
                batch.view = self.view
            self._set_aside_unsendable(batch)
            self.fleet.check_health(self.view)
            self._keep_time(batch)
            workstations.follow_owners(batch, self.live, self.fleet)
            if self.balancer.tend(batch):
                self.starter.expect_change()
            self.waiters.settle(batch)
            self._start_jobs(batch)
            self._saving = batch
            batch.save()
            self._saving = None
            self._write_orders()
            self._beat()
        self.fleet.flush()
        for job in batch.jobs.values():
            self._track(job)

    def _follow_settings(self, version: str) -> None:
        if version != self.view.version:
            self.view = cluster_config.current(version)
            self.fleet.follow(self.view)
            self.live.follow(self.view, timezone.now())
            self.books.distrust()
            self.starter = Starter(self.live, self.fleet, self.books, self.view)

    def _track(self, job: Job) -> None:
        with handling(job.id):
            self.live.note_start_time(job)
        if not job.live:
            self.waiters.forget(job.id)
            self.live.forget(job.id)

    # Users

    def _hear_users(self, batch: Batch) -> None:
        news = empty_inbox()
        if not self._has_read_all:
            self._read(batch, loading.with_live_tasks(lookup.unfinished()).values())
        elif news:
            self._read(batch, loading.by_ids({job_id for job_id, _ in news}))
        self._has_read_all = True
        self._pass_on(order for _, order in news if order)

    def _pass_on(self, wishes: Iterable[Message]) -> None:
        for order in wishes:
            if attempt := self.live.attempts.get(order["attempt"]):
                self.fleet.tell(attempt, order)

    def _read(self, batch: Batch, fresh: Collection[Job]) -> None:
        fresh = [
            job for job in fresh if job.id in self.live.jobs or not job_errors.is_set_aside(job)
        ]
        for job in fresh:
            with handling(job.id):
                for gone in self.live.replace(job, batch.now):
                    self.books.distrust()
                    self.reports.disown(gone)
                for task in job.live:
                    if task.attempt:
                        self.fleet.tell(task.attempt, *launch_requests.standing(task.attempt))
        self.starter.update(fresh, batch.now)
        self.waiters.read(batch, fresh)
        for job in fresh:
            self._track(job)
            if job.shape.immediate and job.live:
                batch.touch(job)
        self._follow_owners(batch, fresh)

    def _follow_owners(self, batch: Batch, jobs: Iterable[Job]) -> None:
        """Hold the waiting tasks of users who are disabled, and free those of users who were."""
        for job in jobs:
            is_disabled = job.owner_id in self.view.disabled
            for task in job.live:
                if task.state in WAITING and not task.holds:
                    if is_disabled != (task.state == State.HELD):
                        batch.wait(task)
                        kind = "held" if is_disabled else "released"
                        batch.note(
                            task, kind, f"Its owner was {'dis' if is_disabled else 'en'}abled"
                        )

    # Nodes

    def _hear_nodes(self, batch: Batch) -> None:
        reports, self._heard = self._heard, []
        for node_id, message in reports:
            if node_id not in self.view.nodes:
                continue
            if (kind := message["type"]) == "welcome":
                self.fleet.welcomed(self.view.nodes[node_id], message)
                self.reports.compare(batch, node_id, message)
                self.starter.expect_change()
            elif kind == "down":
                self.fleet.lost_link(self.view.nodes[node_id], message)
                self.starter.expect_change()
            elif kind == "owner":
                self.fleet.learn(
                    node_id, {"owner": message["state"], "owner_sign": message["sign"]}
                )
                self.starter.expect_change()
            elif kind == "well":
                self.fleet.passed_check(node_id, message["id"])
                self.starter.expect_change()
            elif kind == "pong":
                self.fleet.heard(node_id, message["facts"])
            else:
                self.reports.hear(batch, node_id, message)

    def _keep_time(self, batch: Batch) -> None:
        for job in self.live.due(batch.now):
            with handling(job.id):
                for task in job.live:
                    if task.state == State.DEFERRED:
                        batch.wait(task)
                    if task.detour and task.detour.get("until", math.inf) <= batch.now.timestamp():
                        task.detour = None
                        batch.touch(job, task)
        for node_id in list(self.losses.nodes(self.view)):
            self.reports.lose(batch, node_id)
        for job in [self.live.jobs[job_id] for job_id in self.live.in_reservations]:
            window = self.view.cluster.reservations.get(job.shape.reservation)
            if not (window and window.current(int(batch.now.timestamp()))):
                with handling(job.id):
                    self._close_reservation(batch, job)

    def _close_reservation(self, batch: Batch, job: Job) -> None:
        """A job that runs to its reservation's end is stopped by its own walltime."""
        text = "Its reservation has ended, or was deleted"
        for task in list(job.live):
            if not (attempt := task.attempt):
                batch.note(task, "cancelled", text)
                batch.move(task, State.CANCELLED, "cancelled", text)
                batch.tell(task, "af")
            elif not attempt.stop_cause:
                if (
                    self.live.board.runs[planner_input.key_of(attempt)].end
                    > batch.now.timestamp() + 2
                ):
                    control.stop(batch, task, "cancelled", text)
                    self.fleet.tell(attempt, *launch_requests.standing(attempt))

    # Starting

    def _start_jobs(self, batch: Batch) -> None:
        for attempt in self.starter.start_jobs(batch):
            self.reports.unsent += [(attempt, node_id) for node_id in attempt.node_ids]
        self._give_up_immediate_jobs(batch)
        self._pass_on(order for _, order in batch.orders)

    def _give_up_immediate_jobs(self, batch: Batch) -> None:
        for job in [job for job in batch.jobs.values() if job.spec.immediate]:
            for task in [task for task in job.live if task.state in WAITING and not task.runs]:
                text = "It was to start at once or not at all, and could not"
                batch.note(task, "cancelled", text)
                batch.move(task, State.CANCELLED, "immediate", text)
                self.waiters.settle(batch)
                self.starter.update(batch.jobs.values(), batch.now)

    def _write_orders(self) -> None:
        """Attempts have their numbers once the batch is saved."""
        starting = [
            (attempt, node) for attempt, node in self.reports.unsent if not attempt.ended_at
        ]
        self.reports.unsent, fencing = [], self.reports.fencing
        payloads = self.live.payloads(job_ids := {attempt.job_id for attempt, _ in starting})
        fencing.read_dependencies(job_ids)
        for attempt, node_id in starting:
            self.live.attempts[attempt.pk] = attempt
            try:
                with handling(attempt.job_id, planner_input.key_of(attempt)):
                    if damage := (payload := payloads[attempt.job_id]).launch.get("damaged"):
                        raise ValueError(f"its arguments and variables cannot be read: {damage}")
                    order = launch_requests.start(attempt, node_id, payload, self.view)
                    order["predecessors"] = fencing.predecessors(attempt, node_id, self.view)
            except JobError as error:
                if job_errors.is_outage(error.__cause__):
                    raise
                self._unsendable[attempt.pk] = error
            else:
                self.fleet.say(node_id, order)
                if attempt.task.state != State.STARTING:
                    self.fleet.say(node_id, *launch_requests.standing(attempt))

    def _set_aside_unsendable(self, batch: Batch) -> None:
        """The starts that the last pass committed, and could not describe to their nodes."""
        errors, self._unsendable = self._unsendable, {}
        for number, error in errors.items():
            if attempt := self.live.attempts.get(number):
                self.live.close(attempt)
                self.live.forget_payload(attempt.job_id)
                self.reports.disown(attempt)
                job_errors.set_aside(batch, [attempt.job], error)

    def _beat(self) -> None:
        now = time.monotonic()
        all_tried = all(self.fleet.contacts[pk].tried for pk in self.fleet.unconnected)
        ready = self._beat_at or all_tried or now - self._began > FIRST_CONTACT_SECONDS
        if ready and (not self._beat_at or now - self._beat_at >= HEARTBEAT_SECONDS):
            self._beat_at = now
            Turn.objects.update(listening_at=timezone.now())
