"""Applies the agents' reports to the open attempts: starts, usage, steps, checkpoints and ends.

An attempt has one *part* on each of its nodes, and each node reports only on its own part.
"""

import logging

from nodes.agent.protocol import Message
from scheduling import planner_input
from scheduling.accounting import step_records
from scheduling.execution import launch_requests
from scheduling.lifecycle import attempts
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop import job_errors
from scheduling.loop.accounting_cache import AccountingCache
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.fencing import Fencing
from scheduling.loop.launch_failure_drain import LaunchFailureDrainer
from scheduling.loop.multinode_results import MultinodeResult
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt
from scheduling.planner.errors import JobError, handling

log = logging.getLogger(__name__)


def _kill_message(attempt_id: int) -> Message:
    """Return the message that kills an attempt which the scheduler has already ended.

    There is no kill delay, because the attempt's task may be running again elsewhere.
    """
    return {"type": "stop", "attempt": attempt_id, "cause": "cancelled", "at_once": True}


def _forget_message(attempt_id: int) -> Message:
    """Return the message that acknowledges an attempt's end, so the agent may delete its result."""
    return {"type": "forget", "attempts": [attempt_id]}


class AgentReportHandler:
    """Follows each open attempt on its nodes, and ends it when all of its parts have ended."""

    def __init__(
        self,
        active_jobs: ActiveJobs,
        node_manager: NodeManager,
        accounting: AccountingCache,
        fencing: Fencing,
    ) -> None:
        self.active_jobs = active_jobs
        self.node_manager = node_manager
        self.accounting = accounting
        self.fencing = fencing
        self._launch_failure_drainer = LaunchFailureDrainer(node_manager)
        self._parts_by_attempt: dict[int, MultinodeResult] = {}

    def handle(self, changes: JobChangeSet, node_id: int, report: Message) -> None:
        """Apply one report from a node."""
        attempt = self.active_jobs.attempts.get(report.get("attempt", 0))
        if not attempt or node_id not in self._parts(attempt).node_names:
            if report["type"] == "ended":
                self._on_stray_ended(changes, node_id, report["attempt"])
            return
        try:
            with handling(attempt.job_id, planner_input.run_key(attempt)):
                self._apply_report(changes, attempt, node_id, report)
        except JobError as error:
            if report["type"] != "usage" or job_errors.is_outage(error.__cause__):
                raise
            log.exception("a usage report of job %d is ignored", attempt.job_id)

    def reconcile(self, changes: JobChangeSet, node_id: int, welcome: Message) -> list[Attempt]:
        """Compare the open attempts with those that a newly connected node has.

        Return the attempts whose launch requests must be sent to the node again.
        """
        on_agent = set(welcome["attempts"])
        to_launch = []
        for attempt in self.active_jobs.attempts_on_node(node_id):
            stop_reason = self._parts(attempt).stop_reason()
            incarnation = attempt.placement[attempt.node_ids.index(node_id)]["incarnation"]
            if attempt.pk in on_agent:
                on_agent.remove(attempt.pk)
                desired_state = launch_requests.desired_state_messages(attempt)
                self.node_manager.send_to_node(node_id, *desired_state)
                self.stop_part_if_needed(attempt, node_id)
            elif attempt.started_at or incarnation != welcome["incarnation"]:
                if incarnation:
                    why = "it was restarted, or its spool was emptied"
                else:
                    why = "it may have ended after the backup from which the site was restored"
                self._end_part(changes, attempt, node_id, {"cause": "lost", "message": why})
            elif attempt.stop_cause or stop_reason:
                cause = attempt.stop_cause or stop_reason["cause"]
                self._end_part(changes, attempt, node_id, {"cause": cause})
            else:  # The request never arrived: the same incarnation would still have the attempt.
                to_launch.append(attempt)
        strays = on_agent
        self.node_manager.connections[node_id].strays = strays
        for attempt_id in strays:
            self.node_manager.send_to_node(node_id, _kill_message(attempt_id))
        self.fencing.release_waiting_attempts(changes.config)
        return to_launch

    def on_node_failed(self, changes: JobChangeSet, node_id: int) -> None:
        """End the parts on a failed node as lost."""
        for attempt in self.active_jobs.attempts_on_node(node_id):
            if node_id not in self._parts(attempt).ended:
                report = {"cause": "lost", "message": "it stopped answering"}
                self._end_part(changes, attempt, node_id, report)

    def is_open_on(self, attempt_id: int, node_id: int) -> bool:
        """Return whether an attempt is open, and its part on that node has not ended."""
        attempt = self.active_jobs.attempts.get(attempt_id)
        return attempt is not None and node_id not in self._parts(attempt).ended

    def abandon(self, attempt: Attempt) -> None:
        """Kill an attempt that was ended without its nodes' reports, as by a forced cancel."""
        for node_id in self._parts(attempt).unfinished_nodes:
            self.node_manager.add_stray(node_id, attempt.pk)
        del self._parts_by_attempt[attempt.pk]
        self.fencing.on_unconfirmed_end()
        self.fencing.forget(attempt.pk)
        self.node_manager.send_to_job_nodes(
            attempt, _kill_message(attempt.pk), _forget_message(attempt.pk)
        )

    def _parts(self, attempt: Attempt) -> MultinodeResult:
        if attempt.pk not in self._parts_by_attempt:
            self._parts_by_attempt[attempt.pk] = MultinodeResult(attempt)
        return self._parts_by_attempt[attempt.pk]

    def _on_stray_ended(self, changes: JobChangeSet, node_id: int, attempt_id: int) -> None:
        self.node_manager.remove_stray(node_id, attempt_id)
        self.fencing.release_waiting_attempts(changes.config)
        self.node_manager.send_to_node(node_id, _forget_message(attempt_id))

    def _apply_report(
        self, changes: JobChangeSet, attempt: Attempt, node_id: int, report: Message
    ) -> None:
        report_type = report["type"]
        parts = self._parts(attempt)
        if report_type == "ready":
            parts.ready.add(node_id)
            self._go_if_all_ready(attempt)
        elif report_type == "started" and node_id == parts.first_node:
            self._on_started(changes, attempt)
            attempts.record_start(changes, attempt, report)
        elif report_type == "checkpoint":
            attempts.record_checkpoint(changes, attempt, report)
        elif report_type in ("usage", "staging"):
            usage = parts.add_usage(node_id, report)
            attempts.record_usage(changes, attempt, usage)
            if report_type == "staging":
                changes.add_event(attempt.task, "staging", "Its files are being staged out")
            elif point := parts.sample(node_id, usage):
                changes.samples.append((attempt.pk, point))
        elif report_type == "step" and node_id == parts.first_node:
            if step := step_records.read(attempt, report["record"], changes.now):
                changes.steps.append(step)
            if "offset" in report:
                stored = {"type": "steps_stored", "attempt": attempt.pk, "offset": report["offset"]}
                self.node_manager.send_to_node(node_id, stored)
        elif report_type == "ended":
            self._end_part(changes, attempt, node_id, report)

    def _go_if_all_ready(self, attempt: Attempt) -> None:
        """Let the script start once every node is ready, in every component of the job."""
        job, together = attempt.job, [attempt]
        if job.het_size:
            together = self.active_jobs.component_attempts(job)
            if len(together) < job.het_size or any(each.stop_cause for each in together):
                return
        all_parts = map(self._parts, together)
        if all(len(p.ready) == len(p.node_names) and not p.ended for p in all_parts):
            for each in together:
                self.node_manager.send_to_job_nodes(each, {"type": "go", "attempt": each.pk})

    def _on_started(self, changes: JobChangeSet, attempt: Attempt) -> None:
        self._launch_failure_drainer.on_started(attempt, changes.config)
        self.fencing.on_started(attempt.pk)

    def stop_part_if_needed(self, attempt: Attempt, node_id: int) -> None:
        """Stop the attempt on this node, if the end of another part calls for that."""
        if reason := self._parts(attempt).stop_reason():
            message = {"type": "stop", "attempt": attempt.pk, **reason}
            self.node_manager.send_to_node(node_id, message)

    def _end_part(
        self, changes: JobChangeSet, attempt: Attempt, node_id: int, report: Message
    ) -> None:
        """Record a part's end. The attempt holds its resources until every node has cleaned up."""
        with handling(attempt.job_id, planner_input.run_key(attempt)):
            parts = self._parts(attempt)
            earlier_reason = parts.stop_reason()
            parts.add_end(node_id, report)
            if len(parts.ended) == len(parts.node_names):
                self._end_attempt(changes, attempt)
            elif parts.stop_reason() != earlier_reason:
                for other_node_id in parts.unfinished_nodes:
                    self.stop_part_if_needed(attempt, other_node_id)

    def _end_attempt(self, changes: JobChangeSet, attempt: Attempt) -> None:
        self.active_jobs.remove_attempt(attempt)
        result = self._parts_by_attempt.pop(attempt.pk).result()
        if "started_at" in result:  # A very short job sends no `started` report.
            self._on_started(changes, attempt)
        if result.get("unconfirmed"):
            self.fencing.on_unconfirmed_end()
        self.fencing.forget(attempt.pk)
        attempts.record_end(changes, attempt, result)
        self.accounting.charge(attempt, attempt.charged_seconds, changes.config)
        self.node_manager.send_to_job_nodes(attempt, _forget_message(attempt.pk))
