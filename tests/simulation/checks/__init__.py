"""The checks that run after every step. Their cost follows the live jobs, and not the history.

snapshot   Reads what is live or has changed in the database.
jobs       No job is lost, and each task's state is one that the records explain.
starts     Each new attempt was allowed to start, and fits its nodes, limits and budgets.
components The components of a heterogeneous job start together, and none runs or waits alone.
ledger     The charges match the attempts, and the attempts match what the nodes ran.
history    A finished job shows the runs that ended its tasks, as they were asked for.
idle       When the loop has nothing to do, no work has been left behind.
memory     The loop's memory agrees with the database.
"""

from tests.simulation.checks import components, memory
from tests.simulation.checks.history import HistoryChecks
from tests.simulation.checks.jobs import JobChecks
from tests.simulation.checks.ledger import LedgerChecks
from tests.simulation.checks.snapshot import Snapshot
from tests.simulation.checks.starts import StartChecks
from tests.simulation.records import Violation


class Checks:
    def __init__(self, world):
        self.world = world
        self.snapshot = Snapshot()
        self.attempt_count = 0
        self.logged_errors = []
        self.jobs = JobChecks(world)
        self._history = HistoryChecks()
        self._ledger = LedgerChecks(world.records)
        self._starts = StartChecks(world.records, self._ledger)
        self._commits = 0
        self._passes = 0

    def run(self):
        world = self.world
        for record in self.logged_errors:
            cause = record.exc_info[1] if record.exc_info else None
            raise Violation(f"Fairway logged the error: {record.getMessage()}") from cause
        if world.processes.commits != self._commits:
            self._commits = world.processes.commits
            self._check_database()
        self.jobs.check_cancels(self.snapshot)
        self._starts.check_launches()
        if world.passes != self._passes:
            self._passes = world.passes
            memory.check(world.leader.scheduler, self.snapshot, self._ledger.spent, world.passes)

    def _check_database(self):
        snapshot = self.snapshot = self.snapshot.read_next()
        self.attempt_count += len(snapshot.new_attempts)
        self.world.trace.update(repr((snapshot.changed_tasks, snapshot.new_attempts)).encode())
        self.jobs.check(snapshot)
        self._ledger.check(snapshot)
        self._starts.check(snapshot)
        components.check_starts(self.world.records, snapshot)
        self._history.check(snapshot)

    def audit_history(self):
        """Check once, at the end of a seed, that no step has changed the finished jobs."""
        everything = Snapshot().read_next()
        self.jobs.audit(everything)
        self._ledger.audit(everything)
        self._history.audit()
