"""Sends new attempts to their nodes. execution/launch_requests.py decides what a request holds.

Requests are built after the pass has committed, without the scheduler lock. Each pass builds a
bounded number, for the jobs' owners in rotation, so a large array or a job on many nodes delays
nobody else's start. Requests that a crash leaves unsent are found by the next leader, as lost ones.
"""

from collections.abc import Iterable
from typing import NamedTuple

from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.states import State
from scheduling.execution import launch_requests
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop import job_errors
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.agent_reports import AgentReportHandler
from scheduling.loop.fencing import Fencing
from scheduling.loop.node_manager import NodeManager
from scheduling.loop.payloads import PayloadTransfers, SmallPayloads
from scheduling.models import Attempt, Payload
from scheduling.planner.errors import JobError, handling

# The work of one pass, in nodes. A request lists all of its job's nodes, and its fixed part costs
# as much as `REQUEST_COST` of them.
WORK_PER_PASS = 10_000
REQUEST_COST = 100
CHUNK_KINDS_PER_NODE = 100  # Counting so many kinds of chunk on a node costs as much as listing it.


class _Part(NamedTuple):
    """An attempt on one of its nodes."""

    attempt_id: int
    node_id: int


def _cost_of_request(attempt: Attempt) -> int:
    chunk_kinds = len(attempt.placement[0]["chunks"])
    return REQUEST_COST + len(attempt.placement) * (1 + chunk_kinds // CHUNK_KINDS_PER_NODE)


class Launcher:
    """Collects a pass's starts, and turns them into launch requests once they have been saved.

    If a request cannot be built, the pass commits all the same, and the next sets the job aside.
    """

    def __init__(
        self,
        active_jobs: ActiveJobs,
        node_manager: NodeManager,
        agent_reports: AgentReportHandler,
        fencing: Fencing,
    ) -> None:
        self.active_jobs = active_jobs
        self.node_manager = node_manager
        self.agent_reports = agent_reports
        self.fencing = fencing
        self.transfers = PayloadTransfers(active_jobs, node_manager)
        self._small_payloads = SmallPayloads(active_jobs)
        self._added: list[tuple[Attempt, list[int]]] = []  # In this pass, each with its node ids.
        # By owner, with the next to be served first. The parts are the keys of a dictionary.
        self._unsent: dict[int, dict[_Part, None]] = {}
        self._errors: dict[int, JobError] = {}  # By attempt id.
        self._unbuilt: list[_Part] = []  # The parts whose requests had such an error.

    @property
    def has_unfinished_work(self) -> bool:
        """Whether another pass has something to send, or a job to set aside."""
        return bool(self._unsent or self._errors) or self.transfers.can_send

    def add(self, attempt: Attempt, node_ids: Iterable[int]) -> None:
        """Have an attempt launched on these nodes, once the pass has committed."""
        self._added.append((attempt, list(node_ids)))

    def send_launch_requests(self, config: ClusterConfig) -> None:
        """Send some of the waiting starts, and one large payload. Call it after the commit."""
        self._queue_added_attempts()
        parts = self._take_parts(config)
        attempts = self.active_jobs.attempts
        job_ids = {attempts[part.attempt_id].job_id for part in parts}
        payloads = self._small_payloads.load(job_ids)
        self.fencing.load_dependencies((attempts[part.attempt_id].job for part in parts), config)
        for part in parts:
            attempt = attempts[part.attempt_id]
            try:
                with handling(attempt.job_id, planner_input.run_key(attempt)):
                    self._send(attempt, part.node_id, payloads[attempt.job_id], config)
            except JobError as error:
                if job_errors.is_outage(error.__cause__):
                    raise
                self._errors[attempt.pk] = error
                self._unbuilt.append(part)
        self._errors |= self.transfers.send_next()

    def _queue_added_attempts(self) -> None:
        """Queue the pass's attempts, which have got their ids in its save."""
        for attempt, node_ids in self._added:
            if not attempt.ended_at:
                self.active_jobs.attempts[attempt.pk] = attempt
                parts = (_Part(attempt.pk, node_id) for node_id in node_ids)
                self._unsent.setdefault(attempt.job.owner_id, {}).update(dict.fromkeys(parts))
        self._added = []

    def _take_parts(self, config: ClusterConfig) -> list[_Part]:
        """Take this pass's share of the waiting parts, without those that have ended meanwhile."""
        parts = []
        work = 0
        while self._unsent and work < WORK_PER_PASS:
            owner_id = next(iter(self._unsent))
            waiting = self._unsent.pop(owner_id)
            part = next(iter(waiting))
            del waiting[part]
            if waiting:
                self._unsent[owner_id] = waiting
            if not self.agent_reports.is_open_on(*part):
                self._forget_stray(part, config)
            elif part.node_id in config.nodes:
                parts.append(part)
                work += _cost_of_request(self.active_jobs.attempts[part.attempt_id])
        return parts

    def _send(
        self, attempt: Attempt, node_id: int, payload: Payload | None, config: ClusterConfig
    ) -> None:
        """Send a launch request, and whatever the node has ignored because it came before that."""
        job = attempt.job
        components = self.active_jobs.component_attempts(job) if job.het_size else ()
        request = launch_requests.launch_message(attempt, node_id, payload, config, components)
        request["predecessors"] = self.fencing.predecessors(attempt, node_id, config)
        self.node_manager.send_to_node(node_id, request)
        if attempt.task.state != State.STARTING:  # It has been stopped or suspended already.
            desired_state = launch_requests.desired_state_messages(attempt)
            self.node_manager.send_to_node(node_id, *desired_state)
        self.agent_reports.stop_part_if_needed(attempt, node_id)

    def _forget_stray(self, part: _Part, config: ClusterConfig) -> None:
        """Stop waiting for a node to kill an attempt that it was never sent."""
        connection = self.node_manager.connections.get(part.node_id)
        if connection and part.attempt_id in connection.strays:
            self.node_manager.remove_stray(part.node_id, part.attempt_id)
            self.fencing.release_waiting_attempts(config)

    def set_aside_unlaunchable_jobs(self, changes: JobChangeSet) -> None:
        """End the attempts whose requests the last pass could not build, and hold their jobs."""
        errors = self._errors
        self._errors = {}
        for attempt_id, error in errors.items():
            if attempt := self.active_jobs.attempts.get(attempt_id):
                self.active_jobs.remove_attempt(attempt)
                self._small_payloads.forget(attempt.job_id)
                self.agent_reports.abandon(attempt)
                job_errors.set_aside(changes, [attempt.job], error)
        while self._unbuilt:
            self._forget_stray(self._unbuilt.pop(), changes.config)
