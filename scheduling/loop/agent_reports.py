"""What the agents say, and what it makes of the open attempts."""

import logging

from nodes.agent.protocol import Message
from scheduling import planner_input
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


def _kill_order(attempt_id: int) -> Message:
    """For an attempt that is over here. Its task may be running again, so it gets no delay."""
    return {"type": "stop", "attempt": attempt_id, "cause": "cancelled", "at_once": True}


class AgentReportHandler:
    def __init__(
        self, active_jobs: ActiveJobs, node_manager: NodeManager, accounting: AccountingCache
    ) -> None:
        self.active_jobs, self.node_manager, self.accounting = active_jobs, node_manager, accounting
        self.unsent: list[tuple[Attempt, int]] = []  # Starts that a node has yet to be told of.
        self._parts: dict[int, MultinodeResult] = {}
        self.fencing, self._sick_nodes = Fencing(node_manager), LaunchFailureDrainer(node_manager)

    def _of(self, attempt: Attempt) -> MultinodeResult:
        if attempt.pk not in self._parts:
            self._parts[attempt.pk] = MultinodeResult(attempt)
        return self._parts[attempt.pk]

    def hear(self, changes: JobChangeSet, node: int, message: Message) -> None:
        kind, attempt = message["type"], self.active_jobs.attempts.get(message.get("attempt", 0))
        if "drain" in message:
            self.node_manager.drain(node, message["drain"])
        elif kind == "room":
            self.node_manager.has_room(node)
        if not attempt or node not in self._of(attempt).names:
            if kind == "ended":
                self.node_manager.stray_ended(node, message["attempt"])
                self.fencing.release(changes.config)
                self.node_manager.send_to_node(
                    node, {"type": "forget", "attempts": [message["attempt"]]}
                )
            return
        try:
            with handling(attempt.job_id, planner_input.run_key(attempt)):
                self._hear_of(changes, attempt, node, message)
        except JobError as error:
            if kind != "usage" or job_errors.is_outage(error.__cause__):
                raise
            log.exception("a report of the use of job %d is passed over", attempt.job_id)

    def _hear_of(
        self, changes: JobChangeSet, attempt: Attempt, node: int, message: Message
    ) -> None:
        kind, parts = message["type"], self._of(attempt)
        if kind == "ready":
            parts.ready.add(node)
            if len(parts.ready) == len(parts.names) and not parts.ended:
                self.node_manager.send_to_job_nodes(attempt, {"type": "go", "attempt": attempt.pk})
        elif kind == "started" and node == parts.first:
            self._sick_nodes.note_start(attempt, changes.config)
            self.fencing.note_start(attempt.pk)
            attempts.started(changes, attempt, message)
        elif kind == "checkpoint":
            attempts.checkpointed(changes, attempt, message)
        elif kind in ("usage", "staging"):
            attempts.measured(changes, attempt, usage := parts.usage(node, message))
            if kind == "staging":
                changes.add_event(attempt.task, "staging", "Its files are being staged out")
            elif point := parts.sample(node, usage):
                changes.samples.append((attempt.pk, point))
        elif kind == "ended":
            self._end_part(changes, attempt, node, message)

    def compare(self, changes: JobChangeSet, node: int, welcome: Message) -> None:
        """Settle the differences between our open attempts and the ones that the node knows."""
        theirs = set(welcome["attempts"])
        for attempt in self.active_jobs.on_node(node):
            parts, own = self._of(attempt), attempt.placement[attempt.node_ids.index(node)]
            if attempt.pk in theirs:
                theirs.remove(attempt.pk)
                self.node_manager.send_to_node(
                    node, *launch_requests.desired_state_messages(attempt), *self._stop(attempt)
                )
            elif attempt.started_at or own["incarnation"] != welcome["incarnation"]:
                why = "it was restarted, or its spool was emptied"
                if not own["incarnation"]:
                    why = "it may have ended after the backup from which the site was restored"
                self._end_part(changes, attempt, node, {"cause": "lost", "message": why})
            elif attempt.stop_cause or parts.stop_order():
                cause = attempt.stop_cause or parts.stop_order()["cause"]
                self._end_part(changes, attempt, node, {"cause": cause})
            else:  # The order never arrived, and the same agent would know if it had.
                self.unsent.append((attempt, node))
        self.node_manager.contacts[node].strays = theirs
        for stray in theirs:
            self.node_manager.send_to_node(node, _kill_order(stray))
        self.fencing.release(changes.config)

    def lose(self, changes: JobChangeSet, node: int) -> None:
        for attempt in self.active_jobs.on_node(node):
            if node not in self._of(attempt).ended:
                report = {"cause": "lost", "message": "it stopped answering"}
                self._end_part(changes, attempt, node, report)

    def disown(self, attempt: Attempt) -> None:
        """Someone else has ended it, without waiting for its nodes."""
        for node in self._of(attempt).unended:
            self.node_manager.add_stray(node, attempt.pk)
        del self._parts[attempt.pk]
        self.fencing.note_unconfirmed()
        self.fencing.forget(attempt.pk)
        self.node_manager.send_to_job_nodes(attempt, _kill_order(attempt.pk))
        self.node_manager.send_to_job_nodes(attempt, {"type": "forget", "attempts": [attempt.pk]})

    def _stop(self, attempt: Attempt) -> list[Message]:
        order = self._of(attempt).stop_order()
        return [{"type": "stop", "attempt": attempt.pk, **order}] if order else []

    def _end_part(
        self, changes: JobChangeSet, attempt: Attempt, node: int, report: Message
    ) -> None:
        with handling(attempt.job_id, planner_input.run_key(attempt)):
            self._take_end(changes, attempt, node, report)

    def _take_end(
        self, changes: JobChangeSet, attempt: Attempt, node: int, report: Message
    ) -> None:
        """The attempt's resources are free only once every node has cleaned up."""
        parts = self._of(attempt)
        parts.ended.setdefault(node, report)
        for other in parts.unended:
            self.node_manager.send_to_node(other, *self._stop(attempt))
        if not parts.unended:
            self.active_jobs.close(attempt)
            result = self._parts.pop(attempt.pk).result()
            if "started_at" in result:
                self._sick_nodes.note_start(attempt, changes.config)
                self.fencing.note_start(attempt.pk)
            if result.get("unconfirmed"):
                self.fencing.note_unconfirmed()
            self.fencing.forget(attempt.pk)
            attempts.ended(changes, attempt, result)
            self.accounting.charge(attempt, attempt.charged_seconds, changes.config)
            self.node_manager.send_to_job_nodes(
                attempt, {"type": "forget", "attempts": [attempt.pk]}
            )
