"""One node's free resources over time.

Running jobs, advance reservations and backfill reservations are all bookings on a timeline, and
backfilling is finding a gap between them.

    free cores   8 |              +-------+           +------
                 4 |      +-------+       |           |
                 2 |------+               +-----------+
                   now    a job ends      a backfill reservation

A timeline is immutable, so it can cache what is computed from it. A pass then does new work only
for the nodes where something has changed.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from operator import add, itemgetter, neg, sub
from typing import Any, TypeVar

from scheduling.planner import gpu_choice
from scheduling.planner.cluster import CPU_DIM, GPU_DIM, MEM_DIM, UNLIMITED, Host, Vector
from scheduling.planner.matching import ResolvedRequest

# A time, whether resources are taken then, and the change to what is free. Of events at the same
# time, releases sort first. Events and steps are plain tuples, since a pass makes very many.
Event = tuple[int, bool, Vector]
# From a time on, a node could give a request so many cores: (time, node, cores).
Step = tuple[int, int, int]
_MAX_CACHE_ENTRIES = 48
_MAX_SINGLE_EDITS = 100  # More events than this are added or removed in one sweep.
_Cached = TypeVar("_Cached")


def take(time: int, amounts: Vector) -> Event:
    return time, True, tuple(map(neg, amounts))


def release(time: int, amounts: Vector) -> Event:
    return time, False, amounts


def booking(start: int, end: int, amounts: Vector) -> list[Event]:
    return [take(start, amounts), release(end, amounts)]


def gap_needed(walltime_seconds: int) -> int:
    """Return how long a job needs its resources free. It must end strictly before a booking."""
    return walltime_seconds + 1


def _count_takes(events: Iterable[Event]) -> int:
    return sum(map(itemgetter(1), events))


class Timeline:
    """What is free on a node now, and the events that will change that."""

    __slots__ = ("_cache", "_columns", "_times", "events", "free", "host", "size", "takes")

    def __init__(self, host: Host, size: Vector, free: Vector, events: list[Event], takes: int):
        self.host = host
        self.size = size
        self.free = free  # At this moment. A job that has overrun its walltime still counts.
        self.events = events
        self.takes = takes  # How many events take resources. With none, `free` only ever grows.
        self._times: list[int] | None = None
        self._columns: dict[int, list[int]] = {}
        self._cache: dict[Any, Any] = {}

    @classmethod
    def idle(cls, host: Host, size: Vector, events: Iterable[Event] = ()) -> "Timeline":
        ordered = sorted(events)
        return cls(host, size, size, ordered, _count_takes(ordered))

    def with_events(self, held: Vector | None, events: Sequence[Event]) -> "Timeline":
        """Return a timeline that has these events too, and on which `held` is in use now."""
        merged = self.events.copy()
        if len(events) > _MAX_SINGLE_EDITS:
            merged += events
            merged.sort()
        else:
            for event in events:
                insort(merged, event)
        free = tuple(map(sub, self.free, held)) if held else self.free
        return Timeline(self.host, self.size, free, merged, self.takes + _count_takes(events))

    def without_events(self, held: Vector | None, events: Sequence[Event]) -> "Timeline":
        """Undo `with_events`."""
        if len(events) > _MAX_SINGLE_EDITS:
            rest = list((Counter(self.events) - Counter(events)).elements())
        else:
            rest = self.events.copy()
            for event in events:
                del rest[bisect_left(rest, event)]
        free = tuple(map(add, self.free, held)) if held else self.free
        return Timeline(self.host, self.size, free, rest, self.takes - _count_takes(events))

    def with_booking(self, start: int, end: int, amounts: Vector) -> "Timeline":
        """Add a future booking. Each pass repeats most of the last one's, so they are cached."""
        key = (start, end, amounts)
        cached: Timeline | None = self._cache.get(key)
        return cached or self._store(key, self.with_events(None, booking(start, end, amounts)))

    def _store(self, key: object, value: _Cached) -> _Cached:
        if len(self._cache) > _MAX_CACHE_ENTRIES:
            self._cache.clear()
        self._cache[key] = value
        return value

    @property
    def times(self) -> list[int]:
        """The time of each event, after a first entry that stands for the present."""
        if self._times is None:
            self._times = [-UNLIMITED, *map(itemgetter(0), self.events)]
        return self._times

    def _column(self, dimension: int) -> list[int]:
        """Return what is free of one resource from each of `times` on."""
        column = self._columns.get(dimension)
        if not column:
            changes = [change[dimension] for _, _, change in self.events]
            column = self._columns[dimension] = [*accumulate(changes, initial=self.free[dimension])]
        return column

    def free_during(self, start: int, end: int) -> Vector:
        """Return what is free for the whole of a period."""
        first = bisect_right(self.times, start) - 1
        last = max(bisect_left(self.times, end), first + 1) if self.takes else first + 1
        return tuple([min(self._column(n)[first:last]) for n in range(len(self.free))])

    def free_from_now(self, now: int, end: int) -> Vector:
        """Return what a job could take at this moment and keep until `end`."""
        return tuple(map(min, self.free, self.free_during(now, end))) if self.takes else self.free

    def usable_cores(self, resolved: ResolvedRequest, whole: bool, length: int) -> list[Step]:
        """For each start time, count the request's cores that could be here for `length` seconds.

        If `whole`, the node must take all of the request or none. The counts are upper bounds:
        placement has the last word.
        """
        key = (resolved, whole, length if self.takes else 0)
        steps: list[Step] | None = self._cache.get(key)
        if steps is None:
            steps = self._store(key, self._find_steps(resolved, whole, length))
        return steps

    def _find_steps(self, resolved: ResolvedRequest, whole: bool, length: int) -> list[Step]:
        levels = []
        position = 0
        for cores, equal in groupby(self._usable_at_each_time(resolved, whole)):
            levels.append((self.times[position], cores))
            position += len(list(equal))
        if self.takes and len(levels) > 1:
            levels = _lowest_over(levels, length)
        if resolved.gpus and self.host.has_mixed_gpus:
            # A job keeps the same GPUs throughout, so it may come to fit while no count changes.
            levels = _repeated_at(levels, (time for time, takes, _ in self.events if not takes))
        _, first_count = levels[0]
        if not first_count:
            del levels[0]
        return [(time, self.host.id, cores) for time, cores in levels]

    def _usable_at_each_time(self, resolved: ResolvedRequest, whole: bool) -> list[int]:
        """Count the request's cores that would fit at each of `times`, for an instant."""
        request = resolved.request
        minimum = list(resolved.total if whole else resolved.min_on_node)
        if minimum[CPU_DIM] > self.host.cores:
            return [0]
        if request.exclusive:
            minimum[CPU_DIM] = max(minimum[CPU_DIM], self.size[CPU_DIM])
        if request.all_memory:
            minimum[MEM_DIM] = max(minimum[MEM_DIM], self.size[MEM_DIM])

        # If the request is copies of one chunk, only whole chunks are of use.
        chunk = resolved.chunks[0] if len(resolved.chunks) == 1 and not whole else None
        max_cores = min(resolved.cpus, self.host.cores)
        if chunk:
            max_cores = min(max_cores // chunk[CPU_DIM], resolved.max_chunks_on(self.host))
            max_cores *= chunk[CPU_DIM]
        usable = [max_cores] * len(self.times)
        for dimension, needed in enumerate(minimum):
            if needed <= 0:
                continue
            column = self._gpu_column(resolved) if dimension == GPU_DIM else self._column(dimension)
            pairs = zip(usable, column, strict=True)
            if chunk and chunk[dimension]:
                per_node, per_chunk = resolved.per_node[dimension], chunk[dimension]
                chunk_cores = chunk[CPU_DIM]
                usable = [
                    min(cores, (free - per_node) // per_chunk * chunk_cores)
                    if free >= needed
                    else 0
                    for cores, free in pairs
                ]
            else:
                usable = [cores if free >= needed else 0 for cores, free in pairs]
        if chunk or whole:
            return usable
        pairs = zip(usable, self._column(CPU_DIM), strict=True)
        return [min(cores, max(free, 0)) for cores, free in pairs]

    def _gpu_column(self, resolved: ResolvedRequest) -> list[int]:
        """Return, from each of `times` on, how many GPUs are free that the request could use."""
        if not resolved.gpus:
            return self._column(GPU_DIM)
        wanted = resolved.gpus.types
        types = {name for each in wanted for name in gpu_choice.suitable_types(self.host, each)}
        if not types:
            return [0] * len(self.times)
        if not self.host.has_mixed_gpus:
            return self._column(GPU_DIM)
        columns = [self._column(resolved.gpu_dimensions[name]) for name in types]
        return [
            min(total, sum(max(count, 0) for count in counts))
            for total, *counts in zip(self._column(GPU_DIM), *columns, strict=True)
        ]


def _repeated_at(levels: list[tuple[int, int]], times: Iterable[int]) -> list[tuple[int, int]]:
    """Give a step function a step at each of these times too, unless it is 0 then."""
    starts = [time for time, _ in levels]
    more = ((time, levels[bisect_right(starts, time) - 1][1]) for time in times)
    return sorted({*levels, *(step for step in more if step[1])})


def _lowest_over(levels: list[tuple[int, int]], length: int) -> list[tuple[int, int]]:
    """Replace each level of a step function by its minimum over the next `length` seconds."""
    starts = [time for time, _ in levels]
    counts = [cores for _, cores in levels]
    lowest: list[tuple[int, int]] = []
    previous = None
    for time in sorted({*starts, *(start - length + 1 for start in starts[1:])}):
        first = bisect_right(starts, time) - 1
        last = max(bisect_left(starts, time + length), first + 1)
        cores = min(counts[first:last])
        if cores != previous:
            lowest.append((time, cores))
            previous = cores
    return lowest
