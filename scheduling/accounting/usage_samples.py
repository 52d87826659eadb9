"""An attempt's use of CPU and memory over time, for the charts on its job's page.

An attempt has one row of packed points, and none until its first report, two seconds in. The longer
it runs, the more rarely a point is stored, and older points are merged. A point's memory is the
peak since the previous point, and its CPU time is a running total, so merging loses neither.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scheduling.db.bulk_upsert import write
from scheduling.models import Attempt, Samples

MAX_POINTS = 400
_MAX_POINTS_AFTER_MERGE = 300  # At least half as many are kept.
_POINT_FORMAT = struct.Struct("<ddf")  # The fields of `Point`, as they are stored.
_IDS_PER_QUERY = 10_000


class Point(NamedTuple):
    """One stored sample."""

    running_seconds: float
    cpu_seconds: float
    mem_bytes: float


class Sampler:
    """Chooses which of an attempt's usage reports are stored as points."""

    def __init__(self, peak_mem_bytes: int = 0) -> None:
        self._last_stored_seconds = 0.0
        self._max_mem_bytes = 0.0  # Since the last stored point.
        self._peak_mem_bytes = peak_mem_bytes  # Of the whole attempt, at its last report.

    def take(self, current: Point, peak_mem_bytes: int) -> Point | None:
        """Take in a report, and return the point to store if one is due."""
        self._max_mem_bytes = max(self._max_mem_bytes, current.mem_bytes)
        if peak_mem_bytes > self._peak_mem_bytes:  # The peak was reached between two reports.
            self._max_mem_bytes = max(self._max_mem_bytes, peak_mem_bytes)
        self._peak_mem_bytes = peak_mem_bytes
        min_interval = current.running_seconds / MAX_POINTS
        if current.running_seconds - self._last_stored_seconds <= min_interval:
            return None
        point = current._replace(mem_bytes=self._max_mem_bytes)
        self._last_stored_seconds = current.running_seconds
        self._max_mem_bytes = 0
        return point


def _unpack(packed: bytes) -> list[Point]:
    return [Point(*values) for values in _POINT_FORMAT.iter_unpack(packed)]


def _merge(points: Sequence[Point]) -> Iterable[Point]:
    """Keep the last point of each span of time, with the span's peak memory.

    A span's length is a power of two, so that it holds whole spans of earlier merges.
    """
    total_seconds = max(point.running_seconds for point in points)
    span_seconds = 2 ** math.ceil(math.log2(max(total_seconds / _MAX_POINTS_AFTER_MERGE, 1)))
    by_span: dict[float, Point] = {}
    for point in points:
        span = point.running_seconds // span_seconds
        previous = by_span.get(span, point)
        by_span[span] = point._replace(mem_bytes=max(point.mem_bytes, previous.mem_bytes))
    return by_span.values()


def store(samples: Sequence[tuple[int, Point]]) -> None:
    """Append points to their attempts' rows. Each point comes with its attempt's id."""
    for start in range(0, len(samples), _IDS_PER_QUERY):
        chunk = samples[start : start + _IDS_PER_QUERY]
        stored = Samples.objects.filter(attempt__in={attempt_id for attempt_id, _ in chunk})
        rows = {pk: bytes(packed) for pk, packed in stored.values_list("attempt", "points")}
        for attempt_id, point in chunk:
            packed = rows.get(attempt_id, b"") + _POINT_FORMAT.pack(*point)
            if len(packed) > MAX_POINTS * _POINT_FORMAT.size:
                packed = b"".join(_POINT_FORMAT.pack(*kept) for kept in _merge(_unpack(packed)))
            rows[attempt_id] = packed
        write(Samples(attempt_id=pk, points=packed) for pk, packed in rows.items())


class UsageInterval(NamedTuple):
    """The mean busy cores and the peak memory in the interval that ends at `running_seconds`."""

    running_seconds: float
    cores: float
    mem_bytes: int


def intervals_of(attempt: Attempt) -> list[UsageInterval]:
    """Return the attempt's usage in each interval between its points, and up to its end."""
    packed = Samples.objects.filter(attempt=attempt).values_list("points", flat=True).first()
    points = _unpack(bytes(packed or b""))
    if points and attempt.ended_at and attempt.running_seconds >= points[-1].running_seconds + 1:
        # The margin allows for memory being stored in single precision.
        is_new_peak = attempt.peak_mem_bytes > 1.001 * max(point.mem_bytes for point in points)
        mem_bytes = attempt.peak_mem_bytes if is_new_peak else points[-1].mem_bytes
        points.append(Point(attempt.running_seconds, attempt.cpu_seconds, mem_bytes))
    intervals = []
    previous = Point(0, 0, 0)
    for point in points:
        seconds = point.running_seconds - previous.running_seconds
        if seconds > 0:
            cores = max(point.cpu_seconds - previous.cpu_seconds, 0) / seconds
            intervals.append(
                UsageInterval(point.running_seconds, round(cores, 3), round(point.mem_bytes))
            )
            previous = point
    return intervals
