"""Sends new attempts to their nodes. execution/launch_requests.py decides what a request holds."""

from collections.abc import Iterable

from nodes.agent.protocol import Message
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
from scheduling.models import Attempt, Payload
from scheduling.planner.errors import JobError, handling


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
        self._unsent: list[tuple[Attempt, int]] = []  # Each with the id of one of its nodes.
        self._errors: dict[int, JobError] = {}  # By attempt id.

    @property
    def has_errors(self) -> bool:
        """Whether `set_aside_unlaunchable_jobs` has work to do."""
        return bool(self._errors)

    def add(self, attempt: Attempt, node_ids: Iterable[int]) -> None:
        """Have an attempt launched on these nodes at the end of the pass."""
        self._unsent += [(attempt, node_id) for node_id in node_ids]

    def send_launch_requests(self, config: ClusterConfig) -> None:
        """Send the pass's starts. Call it after the change set's save has given attempts ids."""
        starts = [(attempt, node_id) for attempt, node_id in self._unsent if not attempt.ended_at]
        self._unsent = []
        job_ids = {attempt.job_id for attempt, _ in starts}
        payloads = self.active_jobs.payloads(job_ids)
        self.fencing.load_dependencies(job_ids)
        for attempt, node_id in starts:
            self.active_jobs.attempts[attempt.pk] = attempt
            try:
                with handling(attempt.job_id, planner_input.run_key(attempt)):
                    request = self._build(attempt, node_id, payloads[attempt.job_id], config)
            except JobError as error:
                if job_errors.is_outage(error.__cause__):
                    raise
                self._errors[attempt.pk] = error
                continue
            self.node_manager.send_to_node(node_id, request)
            if attempt.task.state != State.STARTING:  # It has been stopped or suspended already.
                desired_state = launch_requests.desired_state_messages(attempt)
                self.node_manager.send_to_node(node_id, *desired_state)

    def _build(
        self, attempt: Attempt, node_id: int, payload: Payload, config: ClusterConfig
    ) -> Message:
        if damage := payload.launch.get("damaged"):
            raise ValueError(f"its arguments and variables cannot be read: {damage}")
        request = launch_requests.launch_message(attempt, node_id, payload, config)
        request["predecessors"] = self.fencing.predecessors(attempt, node_id, config)
        return request

    def set_aside_unlaunchable_jobs(self, changes: JobChangeSet) -> None:
        """End the attempts whose requests the last pass could not build, and hold their jobs."""
        errors = self._errors
        self._errors = {}
        for attempt_id, error in errors.items():
            if attempt := self.active_jobs.attempts.get(attempt_id):
                self.active_jobs.remove_attempt(attempt)
                self.active_jobs.forget_payload(attempt.job_id)
                self.agent_reports.abandon(attempt)
                job_errors.set_aside(changes, [attempt.job], error)
