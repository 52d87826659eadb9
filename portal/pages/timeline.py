"""The layout of the Cluster page's timeline: a row for each node, time across and cores down."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from django.utils import timezone

from scheduling.cluster.occupancy import Booking, NodeUsage

ROW_HEIGHT = 44
LABEL_HEIGHT = 13  # A lower box has no room for text.
MAX_BOXES = 40  # In a row. Beyond that, a job's tasks on the node are drawn as one.
MAX_DRAWN = 256  # In a row. Beyond that, the bookings that begin last are left out.
MIN_WIDTH = 0.3  # Of a box, in per cent.


class Box(NamedTuple):
    """One booking on one node."""

    booking: Booking
    cores: int
    left: float  # In per cent, as is the width.
    width: float
    top: float
    height: float

    @property
    def has_label(self) -> bool:
        return self.height >= LABEL_HEIGHT


class Timeline:
    """The span of time that is shown. An eighth of it lies in the past."""

    def __init__(self, hours: int) -> None:
        self.hours = hours
        self.now = timezone.now()
        self.start = self.now - timedelta(hours=hours / 7)
        self.end = self.now + timedelta(hours=hours)
        self.now_at = self.position(self.now)
        self.is_whole = True  # Until `rows` leaves a booking out.

    def position(self, moment: datetime | None) -> float:
        """Return how far across a moment lies, in per cent. None means the end."""
        part = ((moment or self.end) - self.start) / (self.end - self.start)
        return round(100 * min(max(part, 0), 1), 2)

    def ticks(self) -> Iterator[tuple[float, datetime]]:
        """Yield the position and time of each label on the time axis."""
        step = min(max(self.hours // 6, 1), 24) if self.hours <= 168 else 120
        moment = timezone.localtime(self.start).replace(hour=0, minute=0, second=0, microsecond=0)
        moment += timedelta(hours=step)
        while moment < self.end:
            if 2 < self.position(moment) < 97:
                yield self.position(moment), moment
            moment += timedelta(hours=step)

    def rows(
        self, nodes: list[NodeUsage], bookings: list[Booking]
    ) -> list[tuple[NodeUsage, list[Box]]]:
        """Return each node with its boxes."""
        bookings = self._merge_occurrences(bookings)
        rows = []
        for node in nodes:
            name = node.name
            parts = _merge_tasks([(b, b.cores[name]) for b in bookings if name in b.cores])
            if len(parts) > MAX_DRAWN:
                parts = sorted(parts, key=lambda part: part[0].starts_at)[:MAX_DRAWN]
                self.is_whole = False
            rows.append((node, self._stack(parts, node.total.cores)))
        return rows

    def _merge_occurrences(self, bookings: list[Booking]) -> list[Booking]:
        """Join the occurrences of a reservation between which no gap could be seen."""
        smallest_gap = (self.end - self.start) * MIN_WIDTH / 100
        merged: list[Booking] = []
        for booking in bookings:
            if merged and booking.kind == merged[-1].kind == "reservation":
                last = merged[-1]
                gap = booking.starts_at - (last.ends_at or self.end)
                if last.id == booking.id and gap < smallest_gap:
                    merged[-1] = replace(last, ends_at=booking.ends_at)
                    continue
            merged.append(booking)
        return merged

    def _drawing_order(self, part: tuple[Booking, int]) -> tuple[int, float]:
        booking, _ = part
        rank = ("reservation", "running", "protected").index(booking.kind)
        return rank, -(booking.ends_at or self.end).timestamp()

    def _stack(self, parts: list[tuple[Booking, int]], node_cores: int) -> list[Box]:
        """Place each box as high as it can go without covering another of the same time."""
        boxes: list[Box] = []
        for booking, cores in sorted(parts, key=self._drawing_order):
            left = self.position(booking.starts_at)
            right = self.position(booking.ends_at)
            height = ROW_HEIGHT * min(cores / max(node_cores, 1), 1)
            top = 0.0
            is_reservation = booking.kind == "reservation"
            for other in sorted(boxes, key=lambda box: box.top):
                overlaps_in_time = (
                    other.left < right - 0.1 and left < other.left + other.width - 0.1
                )
                # A reservation's own jobs lie inside it.
                if overlaps_in_time and is_reservation == (other.booking.kind == "reservation"):
                    if other.top < top + height - 0.01:
                        top = max(top, other.top + other.height)
            top = min(top, ROW_HEIGHT - height)
            boxes.append(Box(booking, cores, left, max(right - left, MIN_WIDTH), top, height))
        return boxes


def _merge_tasks(parts: list[tuple[Booking, int]]) -> list[tuple[Booking, int]]:
    """Merge the running tasks of each job into one box, if a row has too many."""
    if len(parts) <= MAX_BOXES:
        return parts
    jobs: dict[object, tuple[Booking, int]] = {}
    for booking, cores in parts:
        key = booking.id if booking.kind == "running" else id(booking)
        _, earlier_cores = jobs.get(key, (booking, 0))
        jobs[key] = booking, cores + earlier_cores
    return list(jobs.values())
