"""An attempt's use of CPU and memory over time.

An attempt has one row of packed points, and none until its first report, two seconds in. The
longer it runs the more rarely a point is stored, and the older ones are merged. Memory is the most
since the point before and CPU time is a running total, so merging loses no peak and no work.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scheduling.db.bulk_upsert import write
from scheduling.models import Attempt, Samples

MAX_POINTS = 400
_THINNED_POINTS = 300  # At most; and at least half as many.
_PACKED = struct.Struct("<ddf")
_AT_ONCE = 10_000  # Ids in one query.


class Point(NamedTuple):
    running_seconds: float
    cpu_seconds: float
    mem_bytes: float


class Sampler:
    """Says which of an attempt's reports to store."""

    def __init__(self, peak_mem_bytes: int = 0) -> None:
        self._stored_at, self._most, self._peak = 0.0, 0.0, peak_mem_bytes

    def take(self, now: Point, peak_mem_bytes: int) -> Point | None:
        # A new peak was reached between two reports, whatever is in use now.
        self._most = max(self._most, now.mem_bytes, peak_mem_bytes * (peak_mem_bytes > self._peak))
        self._peak = peak_mem_bytes
        if now.running_seconds - self._stored_at <= now.running_seconds / MAX_POINTS:
            return None
        point = now._replace(mem_bytes=self._most)
        self._stored_at, self._most = now.running_seconds, 0
        return point


def _unpacked(packed: bytes) -> list[Point]:
    return [Point(*values) for values in _PACKED.iter_unpack(packed)]


def _thinned(points: Sequence[Point]) -> Iterable[Point]:
    """One for each span of time. A span is a power of two, so it holds whole older ones."""
    longest = max(point.running_seconds for point in points)
    span = 2 ** math.ceil(math.log2(max(longest / _THINNED_POINTS, 1)))
    kept: dict[float, Point] = {}
    for point in points:
        most = max(point.mem_bytes, kept.get(key := point.running_seconds // span, point).mem_bytes)
        kept[key] = point._replace(mem_bytes=most)
    return kept.values()


def store(taken: Sequence[tuple[int, Point]]) -> None:
    """Add points, each to the attempt with that id."""
    for start in range(0, len(taken), _AT_ONCE):
        some = taken[start : start + _AT_ONCE]
        stored = Samples.objects.filter(attempt__in={attempt for attempt, _ in some})
        rows = {key: bytes(packed) for key, packed in stored.values_list("attempt", "points")}
        for attempt, point in some:
            packed = rows.get(attempt, b"") + _PACKED.pack(*point)
            if len(packed) > MAX_POINTS * _PACKED.size:
                packed = b"".join(_PACKED.pack(*kept) for kept in _thinned(_unpacked(packed)))
            rows[attempt] = packed
        write(Samples(attempt_id=attempt, points=packed) for attempt, packed in rows.items())


class Use(NamedTuple):
    """Over the time that ends at `running_seconds`: the mean of cores, and the most memory."""

    running_seconds: float
    cores: float
    mem_bytes: int


def of(attempt: Attempt) -> list[Use]:
    packed = Samples.objects.filter(attempt=attempt).values_list("points", flat=True).first()
    points = _unpacked(bytes(packed or b""))
    if points and attempt.ended_at and attempt.running_seconds >= points[-1].running_seconds + 1:
        is_new_peak = attempt.peak_mem_bytes > 1.001 * max(point.mem_bytes for point in points)
        memory = attempt.peak_mem_bytes if is_new_peak else points[-1].mem_bytes
        points.append(Point(attempt.running_seconds, attempt.cpu_seconds, memory))
    uses, before = [], Point(0, 0, 0)
    for point in points:
        if (seconds := point.running_seconds - before.running_seconds) > 0:
            cores = max(point.cpu_seconds - before.cpu_seconds, 0) / seconds
            uses.append(Use(point.running_seconds, round(cores, 3), round(point.mem_bytes)))
            before = point
    return uses
