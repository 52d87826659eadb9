"""Charging running jobs day by day, and ending those with no walltime when the hours run out."""

import math
import time
from datetime import UTC, datetime, timedelta

from django.utils import timezone

from scheduling import mail, planner_input
from scheduling.accounting import days, ledger
from scheduling.core.charging import OPEN_ENDED_SECONDS
from scheduling.core.states import State
from scheduling.execution import launch_requests
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop.accounting_cache import AccountingCache
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeManager
from scheduling.mail.people import letters
from scheduling.models import Attempt
from scheduling.planner.errors import handling

POLL_SECONDS = 2  # For attempts whose nodes have not reported since midnight.
BATCH_SIZE = 500  # In one pass.


class DailyCharger:
    def __init__(
        self, active_jobs: ActiveJobs, node_manager: NodeManager, accounting: AccountingCache
    ) -> None:
        self.active_jobs, self.node_manager, self.accounting = active_jobs, node_manager, accounting
        self._done_until = -math.inf  # The midnight up to which all have been charged.
        self._behind: list[int] = []  # The attempts that are still to be looked at.
        self._look_at = 0.0

    def charge_past_days(self, changes: JobChangeSet) -> bool:
        """Each attempt once its use at midnight is known. Returns whether any was charged."""
        midnight = days.midnight(days.day_at(changes.now.timestamp()))
        if midnight == self._done_until:
            return False
        if not self._behind and time.monotonic() >= self._look_at:
            self._look_at, attempts = time.monotonic() + POLL_SECONDS, self.active_jobs.attempts
            self._behind = [n for n in attempts if ledger.uncharged_since(attempts[n]) < midnight]
            if not self._behind:
                self._done_until = midnight
        parts, until = list[tuple[Attempt, int]](), datetime.fromtimestamp(midnight, UTC)
        while self._behind and len(parts) < BATCH_SIZE:
            if attempt := self.active_jobs.attempts.get(self._behind.pop()):
                if (seconds := _run_by(attempt, until)) is not None:
                    self.accounting.charge(attempt, seconds, changes.config)
                    changes.mark_attempt_dirty(attempt)
                    parts.append((attempt, seconds))
        ledger.charge_so_far(parts, until)
        for attempt, _ in parts:
            self.active_jobs.book(attempt, changes.now)
        return bool(parts)

    def limit_open_ended_jobs(self, changes: JobChangeSet) -> None:
        """One with no walltime gets a last day when the hours no longer cover another.

        It is free of that again if more hours come meanwhile.
        """
        for attempt in list(self.active_jobs.attempts.values()):
            if not (attempt.job.walltime_seconds or attempt.job.shape.reservation):
                with handling(attempt.job_id, planner_input.run_key(attempt)):
                    shortage = self.accounting.shortage(
                        self.active_jobs.resource_map, attempt, changes.config
                    )
                    if bool(shortage) != bool(attempt.walltime_seconds) and not attempt.stop_cause:
                        self._set_last_day(changes, attempt, shortage)

    def _set_last_day(self, changes: JobChangeSet, attempt: Attempt, shortage: str) -> None:
        job, text = attempt.job, "There are hours for it again, so it may run on"
        attempt.walltime_seconds = None
        if shortage:
            elapsed = attempt.elapsed_seconds(changes.now, attempt.task.state == State.SUSPENDED)
            attempt.walltime_seconds = int(elapsed) + OPEN_ENDED_SECONDS
            end = timezone.localtime(changes.now + timedelta(seconds=OPEN_ENDED_SECONDS))
            text = f"It has no walltime, and {shortage} cannot cover another day. It will be"
            text += f" stopped at {end:%F %R %Z}, unless there are more hours by then"
            if attempt.task is next(
                task for task in job.live_tasks if task.attempt
            ):  # Once for a job.
                subject = f"Job {job.id} will be stopped in a day"
                mail.post(letters([job.owner], subject, f"Job {job.id}, {job.name}: {text}."))
        changes.mark_dirty(job, attempt)
        changes.add_event(attempt.task, "altered", text)
        self.active_jobs.book(attempt, changes.now)
        self.node_manager.send_to_job_nodes(
            attempt, *launch_requests.desired_state_messages(attempt)
        )


def _run_by(attempt: Attempt, midnight: datetime) -> int | None:
    """Its whole seconds until then, or None until its node has reported since."""
    if not (attempt.started_at and attempt.measured_at):
        return None
    is_stopped = attempt.task.state == State.SUSPENDED and not attempt.is_suspended_by_choice
    if attempt.measured_at < midnight and not is_stopped:
        return None
    since = max((attempt.measured_at - midnight).total_seconds(), 0)
    seconds = min(attempt.running_seconds - since, attempt.walltime_seconds or math.inf)
    return max(int(seconds), attempt.charged_so_far)
