"""One host's free resources over time. Running jobs, reservations and protected starts are all
bookings on it, and backfilling is finding a gap.

    free cores   8 |              +-------+           +------
                 4 |      +-------+       |           |
                 2 |------+               +-----------+
                   now    a job ends      a protected start

A timeline never changes, so what has been worked out from one is kept with it: a pass does new work
only for the hosts where something has happened.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from operator import add, itemgetter, neg, sub
from typing import Any

from scheduling.planner.cluster import UNLIMITED, Host, Vector
from scheduling.planner.matching import ResolvedRequest

# When, whether it takes, and the change to what is free. At one time, giving back sorts first.
Event = tuple[int, bool, Vector]
Step = tuple[int, int, int]  # From when, on which host, how many cores.
_REMEMBERED = 48


def booking(start: int, end: int, amounts: Vector) -> list[Event]:
    return [(start, True, tuple(map(neg, amounts))), (end, False, amounts)]


def span(seconds: int) -> int:
    """How long a job needs its resources free: it must end strictly before the next booking."""
    return seconds + 1


class Timeline:
    __slots__ = ("_columns", "_memo", "_times", "events", "free", "host", "size", "takes")

    def __init__(self, host: Host, size: Vector, free: Vector, events: list[Event], takes: int):
        self.host, self.size, self.events, self.takes = host, size, events, takes
        self.free = free  # At this moment, whatever is booked and whoever is overdue.
        self._times: list[int] | None = None
        self._columns: dict[int, list[int]] = {}
        self._memo: dict[Any, Any] = {}

    @classmethod
    def idle(cls, host: Host, size: Vector, events: Iterable[Event] = ()) -> "Timeline":
        ordered = sorted(events)
        return cls(host, size, size, ordered, sum(event[1] for event in ordered))

    def plus(self, held: Vector | None, events: Sequence[Event]) -> "Timeline":
        merged, takes = self.events.copy(), self.takes
        for event in events:
            insort(merged, event)
            takes += event[1]
        free = tuple(map(sub, self.free, held)) if held else self.free
        return Timeline(self.host, self.size, free, merged, takes)

    def minus(self, held: Vector | None, events: Sequence[Event]) -> "Timeline":
        rest, takes = self.events.copy(), self.takes
        for event in events:
            del rest[bisect_left(rest, event)]
            takes -= event[1]
        free = tuple(map(add, self.free, held)) if held else self.free
        return Timeline(self.host, self.size, free, rest, takes)

    def booked(self, start: int, end: int, amounts: Vector) -> "Timeline":
        if not (found := self._memo.get(key := (start, end, amounts))):
            found = self._remember(key, self.plus(None, booking(start, end, amounts)))
        return found  # type: ignore[no-any-return]

    def _remember(self, key: object, value: Any) -> Any:
        if len(self._memo) > _REMEMBERED:
            self._memo.clear()
        self._memo[key] = value
        return value

    @property
    def times(self) -> list[int]:
        if self._times is None:
            self._times = [-UNLIMITED, *map(itemgetter(0), self.events)]
        return self._times

    def _column(self, dimension: int) -> list[int]:
        """What is free of one resource from each of `times` on."""
        if not (column := self._columns.get(dimension)):
            changes = [event[2][dimension] for event in self.events]
            column = self._columns[dimension] = [*accumulate(changes, initial=self.free[dimension])]
        return column

    def window(self, start: int, end: int) -> Vector:
        """What is free all the time from `start` to `end`."""
        first = bisect_right(self.times, start) - 1
        last = max(bisect_left(self.times, end), first + 1) if self.takes else first + 1
        return tuple([min(self._column(n)[first:last]) for n in range(len(self.free))])

    def from_now(self, now: int, end: int) -> Vector:
        return tuple(map(min, self.free, self.window(now, end))) if self.takes else self.free

    def steps(self, resolved: ResolvedRequest, whole: bool, length: int) -> list[Step]:
        """For each start time, how many of the need's cores could be here for `length` seconds.

        If `whole`, all or none. The count may be too high, but is never too low.
        """
        if (found := self._memo.get(key := (resolved, whole, length if self.takes else 0))) is None:
            found = self._remember(key, self._steps(resolved, whole, length))
        return found  # type: ignore[no-any-return]

    def _steps(self, resolved: ResolvedRequest, whole: bool, length: int) -> list[Step]:
        levels, position = [], 0
        for cores, run in groupby(self._usable(resolved, whole)):
            levels.append((self.times[position], cores))
            position += len(list(run))
        if self.takes and len(levels) > 1:  # A fall is felt as soon as the job would reach it.
            starts = [time for time, _ in levels]
            counts = [cores for _, cores in levels]
            levels = []
            for time in sorted({*starts, *(start - length + 1 for start in starts[1:])}):
                first = bisect_right(starts, time) - 1
                cores = min(counts[first : max(bisect_left(starts, time + length), first + 1)])
                if not levels or levels[-1][1] != cores:
                    levels.append((time, cores))
        skipped = levels[0][1] == 0
        return [(time, self.host.id, cores) for time, cores in levels[skipped:]]

    def _usable(self, resolved: ResolvedRequest, whole: bool) -> list[int]:
        request, least = resolved.request, list(resolved.total if whole else resolved.least)
        if least[0] > self.host.cores:
            return [0]
        for dimension in [0] * request.exclusive + [1] * request.all_memory:
            least[dimension] = max(least[dimension], self.size[dimension])
        most = min(resolved.cpus, self.host.cores)
        usable = [most] * len(self.times)
        chunk = resolved.chunks[0] if len(resolved.chunks) == 1 and not whole else None
        if chunk:
            usable = [min(most // chunk[0], request.chunks_per_node) * chunk[0]] * len(usable)
        for n, want in enumerate(least):
            if want and chunk and chunk[n]:
                each, size, cores = resolved.each[n], chunk[n], chunk[0]
                usable = [
                    min(has, (free - each) // size * cores) if free >= want else 0
                    for has, free in zip(usable, self._column(n), strict=True)
                ]
            elif want:
                usable = [
                    has if free >= want else 0
                    for has, free in zip(usable, self._column(n), strict=True)
                ]
        return (
            usable
            if chunk or whole
            else list(map(min, usable, (max(c, 0) for c in self._column(0))))
        )
