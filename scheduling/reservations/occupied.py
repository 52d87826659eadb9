"""What running jobs and reservations hold, read before the scheduler lock is taken.

On a large site the reading takes seconds. Under the lock, only the runs that have started since are
added. One that has ended since still counts, which at worst gives a conflict of a moment ago.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db.models import Max
from django.utils import timezone

from scheduling import planner_input
from scheduling.config import cluster_config
from scheduling.db.locking import scheduler_lock
from scheduling.models import Attempt
from scheduling.planner.resource_map import ResourceMap, RunningJob

MAX_TRIES = 3  # If the settings change this often in a row, all is read under the lock.


class Occupied:
    """The resource map, with the cluster config that it was made for."""

    def __init__(self) -> None:
        self.config = cluster_config.current()
        self.resource_map = ResourceMap(self.config.cluster)
        self.taken_off: list[RunningJob] = []  # The runs of a reservation that is being changed.
        self._last_attempt_id = 0
        self.add_new_runs()

    def add_new_runs(self) -> bool:
        """Add the runs that have started since the last call, and return whether there were any."""
        newest_id = Attempt.objects.aggregate(id=Max("id"))["id"] or 0
        # Attempts are made under the lock, so their ids come in order.
        attempts = planner_input.open_attempts(after_id=self._last_attempt_id)
        self._last_attempt_id = newest_id
        now = timezone.now()
        has_new_runs = False
        for attempt in attempts:
            self.resource_map.put(planner_input.to_running_job(attempt, self.config, now))
            has_new_runs = True
        return has_new_runs


@contextmanager
def locked_after(place: Callable[[Occupied], None]) -> Iterator[None]:
    """Call `place`, and run the block under the scheduler lock, with its choice still valid.

    `place` is called again if what it saw has changed. If it refuses at once, no lock is taken.
    """
    for _ in range(MAX_TRIES):
        occupied = Occupied()
        place(occupied)
        with scheduler_lock() as scheduler_state:
            if scheduler_state.settings_version == occupied.config.version:
                if occupied.add_new_runs():
                    place(occupied)
                yield
                return
    with scheduler_lock():
        place(Occupied())
        yield
