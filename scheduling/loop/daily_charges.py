"""Charges running jobs after each midnight, and limits those with no walltime to their budgets."""

import math
import time
from collections.abc import Iterator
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

POLL_SECONDS = 2  # Between tries for attempts whose nodes had not reported since midnight.
MAX_ATTEMPTS_PER_PASS = 2000  # That are looked at.
MAX_CHANGES_PER_PASS = 100  # Attempts that are charged, or get another walltime.


class DailyCharger:
    """Enters running jobs' use in the ledger day by day, without waiting for the jobs to end."""

    def __init__(
        self, active_jobs: ActiveJobs, node_manager: NodeManager, accounting: AccountingCache
    ) -> None:
        self.active_jobs = active_jobs
        self.node_manager = node_manager
        self.accounting = accounting
        self._midnight = -math.inf  # The midnight up to which attempts are being charged.
        self._uncharged_ids: list[int] = []  # The attempts that this round has yet to look at.
        self._unreported_ids: list[int] = []  # Those that wait for the next round.
        self._next_round_at = 0.0
        self._unchecked_ids: list[int] = []  # Those that `limit_open_ended_jobs` has yet to see.

    @property
    def has_unfinished_work(self) -> bool:
        return bool(self._uncharged_ids or self._unchecked_ids)

    def charge_past_days(self, changes: JobChangeSet) -> bool:
        """Charge some attempts up to midnight, and return whether `limit_open_ended_jobs` is due.

        An attempt is charged only once its node's reports show how long it had run by then.
        """
        midnight = days.midnight(days.day_at(changes.now.timestamp()))
        if midnight != self._midnight:
            self._midnight = midnight
            self._uncharged_ids, self._unreported_ids = list(self.active_jobs.attempts), []
        elif not self._uncharged_ids and time.monotonic() >= self._next_round_at:
            self._uncharged_ids, self._unreported_ids = self._unreported_ids, []
        if not self._uncharged_ids:
            return bool(self._unchecked_ids)
        self._next_round_at = time.monotonic() + POLL_SECONDS
        until = datetime.fromtimestamp(midnight, UTC)
        charges: list[tuple[Attempt, int]] = []
        for attempt in self._take_attempts(self._uncharged_ids):
            if ledger.uncharged_since(attempt) >= midnight:
                continue
            seconds = _seconds_run_by(attempt, until)
            if seconds is None:
                self._unreported_ids.append(attempt.pk)
                continue
            self.accounting.charge(attempt, seconds, changes.config)
            changes.mark_attempt_dirty(attempt)
            charges.append((attempt, seconds))
            if len(charges) == MAX_CHANGES_PER_PASS:
                break
        ledger.charge_so_far(charges, until)
        for attempt, _ in charges:
            self.active_jobs.put_attempt(attempt, changes.now)
        return bool(charges or self._unchecked_ids)

    def _take_attempts(self, ids: list[int]) -> Iterator[Attempt]:
        """Remove one pass's share of the ids, one at a time, and yield those that still run."""
        for _ in range(min(len(ids), MAX_ATTEMPTS_PER_PASS)):
            if attempt := self.active_jobs.attempts.get(ids.pop()):
                yield attempt

    def limit_open_ended_jobs(self, changes: JobChangeSet) -> None:
        """Give each job with no walltime one last day, if its budget cannot cover another.

        The limit is lifted if the budget grows before that day is over. Each call goes on from
        where the last one stopped.
        """
        resource_map = self.active_jobs.resource_map
        self._unchecked_ids = self._unchecked_ids or list(self.active_jobs.attempts)[::-1]
        changed = 0
        for attempt in self._take_attempts(self._unchecked_ids):
            if attempt.job.walltime_seconds or attempt.job.shape.reservation or attempt.stop_cause:
                continue
            with handling(attempt.job_id, planner_input.run_key(attempt)):
                shortage = self.accounting.shortage(resource_map, attempt, changes.config)
                if shortage and not attempt.walltime_seconds:
                    self._limit_to_one_more_day(changes, attempt, shortage)
                    changed += 1
                elif attempt.walltime_seconds and not shortage:
                    text = "There are hours for it again, so it may run on"
                    self._set_walltime(changes, attempt, None, text)
                    changed += 1
            if changed == MAX_CHANGES_PER_PASS:
                break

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
