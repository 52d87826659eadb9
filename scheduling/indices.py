"""Sets of array indices, held as ranges so that a million tasks cost no more than ten."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

MAX_INDEX = 2**31 - 1
MAX_TASKS = 1_000_000
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18})(?::(\d{1,18}))?)?", re.A)


class IndexSet:
    """An immutable set of array indices, stored as ranges.

    The ranges ascend, none is empty, and each ends before the next begins. Migrations import this
    module, so it cannot move.
    """

    __slots__ = ("ranges",)

    def __init__(self, ranges: Iterable[range] = ()) -> None:
        ordered = sorted(filter(None, ranges), key=lambda span: span.start)
        if any(a[-1] >= b.start for a, b in pairwise(ordered)):
            if sum(map(len, ordered)) > 2 * MAX_TASKS:
                raise ValueError(f"overlapping ranges may hold {MAX_TASKS:,} indices at most")
            ordered = [range(i, i + 1) for i in sorted(set(chain(*ordered)))]
        self.ranges = tuple(_join_adjacent(ordered))

    @classmethod
    def of(cls, *indices: int) -> "IndexSet":
        """Return the set of the given indices."""
        return cls(range(index, index + 1) for index in indices)

    @classmethod
    def parse(cls, text: str) -> "IndexSet":
        """Parse a text such as `1,5-9,10-20:2`. The empty text is the empty set."""
        ranges = []
        for part in text.split(",") if text else ():
            if not (match := _RANGE.fullmatch(part.strip())):
                raise ValueError("expected indices such as 1-10, 1-9:2 or 1,4,7")
            first = int(match[1])
            last = int(match[2] or first)
            step = int(match[3] or 1)
            if last < first or step < 1:
                raise ValueError("a range must ascend, in steps of 1 or more")
            ranges.append(range(first, last + 1, step))
        return cls(ranges)

    def __str__(self) -> str:
        return ",".join(map(_format_range, self.ranges))

    def __repr__(self) -> str:
        return f"IndexSet({self})"

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __iter__(self) -> Iterator[int]:
        return chain(*self.ranges)

    def __contains__(self, index: int) -> bool:
        position = bisect_right(self.ranges, index, key=lambda span: span.start)
        return position > 0 and index in self.ranges[position - 1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndexSet) and len(self) == len(other) and not self - other

    def __hash__(self) -> int:
        return hash(len(self))

    @property
    def first(self) -> int:
        return self.ranges[0].start

    @property
    def last(self) -> int:
        return self.ranges[-1][-1]

    @property
    def step(self) -> int:
        """The distance between indices if it is always the same, else 1."""
        if len(self) < 2:
            return 1
        step = (self.last - self.first) // (len(self) - 1)
        return step if self == IndexSet([range(self.first, self.last + 1, step)]) else 1

    def __or__(self, other: "IndexSet") -> "IndexSet":
        return IndexSet(self.ranges + (other - self).ranges)

    def __and__(self, other: "IndexSet") -> "IndexSet":
        return self - (self - other)

    def __sub__(self, other: "IndexSet") -> "IndexSet":
        kept: list[range] = []
        for span in self.ranges:
            position = bisect_left(other.ranges, span.start, key=lambda cut: cut[-1])
            while span and position < len(other.ranges):
                cut = other.ranges[position]
                position += 1
                low, high = bisect_left(span, cut.start), bisect_right(span, cut[-1])
                kept.append(span[:low])
                middle = span[low:high]  # The part that lies between the ends of `cut`.
                span = span[high:]
                if middle and not (middle.step % cut.step == 0 and middle.start in cut):
                    kept += (range(i, i + 1) for i in middle if i not in cut)
            kept.append(span)
        return IndexSet(kept)


def _join_adjacent(ranges: list[range]) -> list[range]:
    """Join ascending ranges where one continues the one before it with the same step."""
    joined: list[range] = []
    for span in ranges:
        if joined:
            last = joined[-1]
            gap = span.start - last[-1]
            steps = {gap, *(part.step for part in (last, span) if len(part) > 1)}
            # Two lone indices make a range only if they are neighbours: `1,9` stays as written.
            if len(steps) == 1 and (gap == 1 or len(last) + len(span) > 2):
                joined[-1] = range(last.start, span[-1] + 1, gap)
                continue
        joined.append(span)
    return joined


def _format_range(span: range) -> str:
    if len(span) == 1:
        return str(span.start)
    return f"{span.start}-{span[-1]}" + (f":{span.step}" if span.step > 1 else "")
