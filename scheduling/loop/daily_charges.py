"""Charges running jobs after each midnight, and limits those with no walltime to their budgets."""

import math
import time
from datetime import UTC, datetime, timedelta

from django.utils import timezone

from scheduling import mail, planner_input
from scheduling.accounting import days, ledger
from scheduling.core.charging import OPEN_ENDED_SECONDS
from scheduling.core.states import State
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop.accounting_cache import AccountingCache
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeManager
from scheduling.mail.people import mails_to
from scheduling.models import Attempt
from scheduling.planner.errors import handling

POLL_SECONDS = 2  # Between searches for attempts whose nodes had not reported since midnight.
MAX_CHARGES_PER_PASS = 500


class DailyCharger:
    """Enters running jobs' use in the ledger day by day, without waiting for the jobs to end."""

    def __init__(
        self, active_jobs: ActiveJobs, node_manager: NodeManager, accounting: AccountingCache
    ) -> None:
        self.active_jobs = active_jobs
        self.node_manager = node_manager
        self.accounting = accounting
        self._charged_until = -math.inf  # The midnight up to which every attempt has been charged.
        self._uncharged_ids: list[int] = []  # The attempts that are left from the last search.
        self._next_search_at = 0.0

    def charge_past_days(self, changes: JobChangeSet) -> bool:
        """Charge attempts up to the last midnight, and return whether any was charged.

        An attempt is charged only once its node's reports show how long it had run by then.
        """
        midnight = days.midnight(days.day_at(changes.now.timestamp()))
        if midnight == self._charged_until:
            return False
        if not self._uncharged_ids and time.monotonic() >= self._next_search_at:
            self._find_uncharged_attempts(midnight)
        until = datetime.fromtimestamp(midnight, UTC)
        charges: list[tuple[Attempt, int]] = []
        while self._uncharged_ids and len(charges) < MAX_CHARGES_PER_PASS:
            attempt = self.active_jobs.attempts.get(self._uncharged_ids.pop())
            if not attempt:
                continue
            seconds = _seconds_run_by(attempt, until)
            if seconds is not None:
                self.accounting.charge(attempt, seconds, changes.config)
                changes.mark_attempt_dirty(attempt)
                charges.append((attempt, seconds))
        ledger.charge_so_far(charges, until)
        for attempt, _ in charges:
            self.active_jobs.put_attempt(attempt, changes.now)
        return bool(charges)

    def _find_uncharged_attempts(self, midnight: float) -> None:
        self._next_search_at = time.monotonic() + POLL_SECONDS
        self._uncharged_ids = [
            attempt_id
            for attempt_id, attempt in self.active_jobs.attempts.items()
            if ledger.uncharged_since(attempt) < midnight
        ]
        if not self._uncharged_ids:
            self._charged_until = midnight

    def limit_open_ended_jobs(self, changes: JobChangeSet) -> None:
        """Give each job with no walltime one last day, if its budget cannot cover another.

        The limit is lifted if the budget grows before that day is over.
        """
        resource_map = self.active_jobs.resource_map
        for attempt in list(self.active_jobs.attempts.values()):
            if attempt.job.walltime_seconds or attempt.job.shape.reservation or attempt.stop_cause:
                continue
            with handling(attempt.job_id, planner_input.run_key(attempt)):
                shortage = self.accounting.shortage(resource_map, attempt, changes.config)
                if shortage and not attempt.walltime_seconds:
                    self._limit_to_one_more_day(changes, attempt, shortage)
                elif attempt.walltime_seconds and not shortage:
                    text = "There are hours for it again, so it may run on"
                    self._set_walltime(changes, attempt, None, text)

    def _limit_to_one_more_day(
        self, changes: JobChangeSet, attempt: Attempt, shortage: str
    ) -> None:
        job = attempt.job
        end = timezone.localtime(changes.now + timedelta(seconds=OPEN_ENDED_SECONDS))
        text = (
            f"It has no walltime, and {shortage} cannot cover another day. It will be"
            f" stopped at {end:%F %R %Z}, unless there are more hours by then"
        )
        first_running_task = next(task for task in job.live_tasks if task.attempt)
        if attempt.task is first_running_task:  # An array gets one mail for all its tasks.
            subject = f"Job {job.id} will be stopped in a day"
            mail.enqueue(mails_to([job.owner], subject, f"Job {job.id}, {job.name}: {text}."))
        elapsed = attempt.elapsed_seconds(changes.now, attempt.task.state == State.SUSPENDED)
        self._set_walltime(changes, attempt, int(elapsed) + OPEN_ENDED_SECONDS, text)

    def _set_walltime(
        self, changes: JobChangeSet, attempt: Attempt, seconds: int | None, event_text: str
    ) -> None:
        attempt.walltime_seconds = seconds
        changes.mark_dirty(attempt.job, attempt)
        changes.add_event(attempt.task, "altered", event_text)
        self.active_jobs.put_attempt(attempt, changes.now)
        self.node_manager.send_desired_state(attempt)


def _seconds_run_by(attempt: Attempt, midnight: datetime) -> int | None:
    """Return the whole seconds that an attempt had run by midnight, or None if not yet known."""
    if not (attempt.started_at and attempt.measured_at):
        return None
    is_paused = attempt.task.state == State.SUSPENDED and not attempt.is_suspended_by_choice
    if attempt.measured_at < midnight and not is_paused:
        return None
    after_midnight = max((attempt.measured_at - midnight).total_seconds(), 0)
    seconds = min(attempt.running_seconds - after_midnight, attempt.walltime_seconds or math.inf)
    return max(int(seconds), attempt.charged_so_far)
