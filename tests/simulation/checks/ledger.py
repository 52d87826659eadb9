"""The ledger and the jobs' totals match the attempts, and those match what the nodes really ran."""

from collections import Counter, namedtuple

from scheduling.core import charging
from tests.simulation.checks.snapshot import parts_of, query
from tests.simulation.records import Launch, Violation

Entry = namedtuple(
    "Entry", "id project_id user_id job_id attempt_id is_last core_seconds gpu_seconds"
)
TOLERANCE_SECONDS = 0.01


class LedgerChecks:
    def __init__(self, records):
        self.spent = Counter()  # Core-seconds by project and user. The user None is all of them.
        self._records = records
        self._last_entry_id = 0
        self._core_seconds = Counter()  # By attempt, as are the next two.
        self._gpu_seconds = Counter()
        self._last_entries = Counter()
        self._refunded = Counter()  # Core-seconds by job, as are the next two.
        self._refundable = Counter()
        self._used = Counter()

    def check(self, snapshot):
        entries = self._read_new_entries()
        attempts = {attempt.id: attempt for attempt in snapshot.changed_attempts}
        for entry in entries:
            if entry.attempt_id and entry.attempt_id not in attempts:
                if entry.core_seconds or entry.attempt_id not in snapshot.attempts:
                    raise Violation(f"{entry} charges an attempt that has not changed")
        for attempt in attempts.values():
            self._check_charge(attempt)
            if not attempt.is_live:
                self._check_running_time(attempt)
        for job in snapshot.changed_jobs.values():
            self._check_job(job)
        if entries:
            self._check_daily_sums()

    def audit(self, everything):
        [(total,)] = query("SELECT COALESCE(SUM(core_seconds), 0) FROM scheduling_charge")
        if total != sum(seconds for (_, user), seconds in self.spent.items() if not user):
            raise Violation("an entry of the ledger has been changed")
        for job in everything.changed_jobs.values():
            self._check_job(job)

    def _read_new_entries(self):
        columns = ", ".join(Entry._fields)
        rows = query(f"SELECT {columns} FROM scheduling_charge WHERE id > {self._last_entry_id}")
        entries = list(map(Entry._make, rows))
        for entry in entries:
            self._last_entry_id = max(self._last_entry_id, entry.id)
            self.spent[entry.project_id, None] += entry.core_seconds
            self.spent[entry.project_id, entry.user_id] += entry.core_seconds
            if entry.attempt_id:
                self._core_seconds[entry.attempt_id] += entry.core_seconds
                self._gpu_seconds[entry.attempt_id] += entry.gpu_seconds
                self._last_entries[entry.attempt_id] += entry.is_last
            elif entry.job_id:
                self._refunded[entry.job_id] -= entry.core_seconds
        return entries

    def _check_charge(self, attempt):
        seconds = attempt.charged_so_far if attempt.is_live else int(attempt.running_seconds)
        cost = charging.cost(
            charging.Rate(attempt.billing, attempt.ngpus).times(attempt.charge_factor), seconds
        )
        charged = (self._core_seconds[attempt.id], self._gpu_seconds[attempt.id])
        if charged != cost or self._last_entries[attempt.id] > (not attempt.is_live):
            raise Violation(f"{attempt} costs {cost}, and has been charged {charged}")
        if not attempt.is_live:
            self._used[attempt.job_id] += cost.core_seconds
            if attempt.lost_by_site:
                self._refundable[attempt.job_id] += cost.core_seconds

    def _check_running_time(self, attempt):
        """An attempt whose end its nodes have reported is charged for what its script ran."""
        if attempt.unconfirmed:
            return
        first_node = parts_of(attempt.placement)[0]["node"]
        run = self._records.launches.get(Launch(attempt.id, first_node))
        seconds = run.result.get("running_seconds", 0) if run else 0
        seconds = min(seconds, attempt.walltime_seconds or seconds)
        if abs(attempt.running_seconds - seconds) > TOLERANCE_SECONDS:
            raise Violation(f"{attempt} really ran for {seconds} seconds")

    def _check_job(self, job):
        if job.core_seconds != self._used[job.id]:
            raise Violation(f"the attempts of {job} have used {self._used[job.id]} core-seconds")
        if (refunded := self._refunded[job.id]) != self._refundable[job.id]:
            lost = self._refundable[job.id]
            raise Violation(f"the site lost {lost} core-seconds of {job}, and refunded {refunded}")

    def _check_daily_sums(self):
        sums = "SELECT project_id, user_id, SUM(core_seconds) FROM scheduling_usage GROUP BY 1, 2"
        stored = {(project, user): seconds for project, user, seconds in query(sums) if seconds}
        expected = {key: seconds for key, seconds in self.spent.items() if key[1] and seconds}
        if stored != expected:
            raise Violation(f"the daily sums are {stored}, and the ledger's are {expected}")
