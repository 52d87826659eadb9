"""The unsettled dependencies of the blocked jobs, by dependent and by target.

There may be millions, so each is only an id in two arrays. Its row is read when it may change.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain

from scheduling.indices import IndexSet
from scheduling.lifecycle import dependency_rules as rules
from scheduling.models import Dependency, Job


class Watch:
    """The dependencies of one user's jobs that wait for the same thing of one target."""

    __slots__ = ("for_start", "ids", "index", "outcomes", "owner_id", "ranges", "target_id")

    def __init__(self, owner_id: int, target_id: int, index: int | None, for_start: bool) -> None:
        self.owner_id = owner_id
        self.target_id = target_id
        self.index = index  # Set if they await only this task of an array.
        self.for_start = for_start
        self.ids = array("q")  # Ascending.
        self.ranges = 0  # The most that the indices of any of them have had, as a guide to cost.
        # The outcomes that they have yet to observe. None means that the target must be read.
        self.outcomes: list[rules.TaskOutcome] | None = []


class Dependent:
    """What is known of one blocked job's dependencies."""

    __slots__ = (
        "count", "ids", "ids_without_target", "job_id", "last_id", "mirrored_count", "owner_id",
        "tally", "version", "watches",
    )  # fmt: skip

    def __init__(self, job: Job) -> None:
        self.job_id = job.id
        self.owner_id = job.owner_id
        self.version = job.dependency_version
        # These describe all the dependencies that have been read.
        self.count = self.mirrored_count = self.last_id = 0
        self.tally = rules.Tally()
        # These have only the unsettled ones, in ascending order.
        self.ids = array("q")
        self.watches: list[Watch | None] = []  # The watch of each of `ids`.
        self.ids_without_target: tuple[int, ...] = ()

    def awaits(self, dependency_id: int) -> bool:
        position = bisect_left(self.ids, dependency_id)
        return position < len(self.ids) and self.ids[position] == dependency_id


class DependencyIndex:
    """The dependents, and the watches on their targets."""

    def __init__(self) -> None:
        self.dependents: dict[int, Dependent] = {}
        self.size = 0  # The number of unsettled dependencies.
        self._watches: dict[int, list[Watch]] = {}  # By target.
        self._task_watches: dict[int, dict[int, list[Watch]]] = {}  # By target, and then by index.

    def add(self, dependent: Dependent, dependency: Dependency) -> Watch | None:
        """Take in a job's next dependency. Return its watch, if it waits for a target."""
        dependent.count += 1
        dependent.mirrored_count += dependency.mirrored
        dependent.last_id = dependency.pk
        dependent.tally.add(dependency)
        if not dependency.unsettled:
            return None
        self.size += 1
        watch = None
        if dependency.target_id:
            watch = self._watch_for(dependent.owner_id, dependency.target_id, dependency)
            insort(watch.ids, dependency.pk)
            watch.ranges = max(watch.ranges, count_ranges(dependency))
        else:
            dependent.ids_without_target += (dependency.pk,)
        dependent.ids.append(dependency.pk)
        dependent.watches.append(watch)
        return watch

    def remove(self, dependent: Dependent, dependency_id: int) -> None:
        """Drop a dependency that is settled, or that no longer matters."""
        position = bisect_left(dependent.ids, dependency_id)
        self.size -= 1
        del dependent.ids[position]
        watch = dependent.watches.pop(position)
        if not watch:
            others = (each for each in dependent.ids_without_target if each != dependency_id)
            dependent.ids_without_target = tuple(others)
            return
        del watch.ids[bisect_left(watch.ids, dependency_id)]
        if watch.ids:
            return
        if watch.index is None:
            _remove_watch(self._watches, watch.target_id, watch)
        else:
            _remove_watch(self._task_watches[watch.target_id], watch.index, watch)
            if not self._task_watches[watch.target_id]:
                del self._task_watches[watch.target_id]

    def all_watches_on(self, target_id: int) -> list[Watch]:
        by_index = self._task_watches.get(target_id, {})
        return [*self._watches.get(target_id, ()), *chain.from_iterable(by_index.values())]

    def watches_on(self, target_id: int, indices: IndexSet) -> Iterator[Watch]:
        """Yield the watches that may be about any of these tasks of a target."""
        yield from self._watches.get(target_id, ())
        if by_index := self._task_watches.get(target_id):
            for index in indices if len(indices) < len(by_index) else by_index:
                if index in by_index and index in indices:
                    yield from by_index[index]

    def _watch_for(self, owner_id: int, target_id: int, dependency: Dependency) -> Watch:
        index = dependency.unsettled.first
        if index and len(dependency.unsettled) == 1:  # Task 0 is nearly always a plain job's.
            watches = self._task_watches.setdefault(target_id, {}).setdefault(index, [])
        else:
            index = None
            watches = self._watches.setdefault(target_id, [])
        for_start = rules.waits_for_start(dependency)
        for watch in watches:
            if watch.owner_id == owner_id and watch.for_start == for_start:
                return watch
        watches.append(Watch(owner_id, target_id, index, for_start))
        return watches[-1]


def count_ranges(dependency: Dependency) -> int:
    """Return how many ranges the dependency's row has. Reading and writing it cost as much."""
    parts = (dependency.awaited, dependency.unsettled, dependency.contrary)
    return sum(len(indices.ranges) for indices in parts)


def _remove_watch(watches: dict[int, list[Watch]], key: int, watch: Watch) -> None:
    watches[key].remove(watch)
    if not watches[key]:
        del watches[key]
