"""Sets of array indices, held as ranges so that a million tasks cost no more than ten."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from operator import attrgetter, itemgetter

MAX_INDEX = 2**31 - 1
MAX_TASKS = 1_000_000
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18})(?::([0-9]{1,18}))?)?\s*")
_LONG_TEXT = 20_000  # In characters. The last few such texts are parsed only once.
_first = attrgetter("start")
_last = itemgetter(-1)


class IndexSet:
    """An immutable set of array indices, stored as ranges.

    The ranges ascend, none is empty, and each ends before the next begins. An operation between a
    large set and a small one searches the large one, and does not walk through it. Migrations
    import this module, so it cannot move.
    """

    __slots__ = ("_length", "_step", "ranges")

    def __init__(self, ranges: Iterable[range] = ()) -> None:
        ordered = sorted(filter(None, ranges), key=_first)
        if len(ordered) > 1:
            ordered = _join_adjacent(_without_overlaps(ordered))
        self.ranges = tuple(ordered)
        self._length: int | None = None
        self._step: int | None = None

    @classmethod
    def _from_ordered(cls, ranges: Iterable[range]) -> "IndexSet":
        """Return the set of ranges that are already in the order and form of `ranges`."""
        indices = cls()
        indices.ranges = tuple(ranges)
        return indices

    @classmethod
    def of(cls, *indices: int) -> "IndexSet":
        """Return the set of the given indices."""
        return cls(range(index, index + 1) for index in indices)

    @classmethod
    def union(cls, sets: Iterable["IndexSet"]) -> "IndexSet":
        """Return the union of many sets. A chain of `|` would take quadratic time."""
        return cls(chain.from_iterable(each.ranges for each in sets))

    @staticmethod
    def parse(text: str) -> "IndexSet":
        """Parse a text such as `1,5-9,10-20:2`. The empty text is the empty set."""
        return _parse_long(text) if len(text) > _LONG_TEXT else _parse(text)

    def __str__(self) -> str:
        return ",".join(map(_format_range, self.ranges))

    def __repr__(self) -> str:
        return f"IndexSet({self})"

    def __len__(self) -> int:
        if self._length is None:
            self._length = sum(map(len, self.ranges))
        return self._length

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges)

    def __contains__(self, index: int) -> bool:
        position = bisect_right(self.ranges, index, key=_first)
        return position > 0 and index in self.ranges[position - 1]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, IndexSet) or len(self) != len(other):
            return False
        return self.ranges == other.ranges or len(self & other) == len(self)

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
        if self._step is None:
            step = (self.last - self.first) // (len(self) - 1) if len(self) > 1 else 1
            is_even = step > 1 and self == IndexSet([range(self.first, self.last + 1, step)])
            self._step = step if is_even else 1
        return self._step

    def in_parts(self, max_ranges: int) -> list["IndexSet"]:
        """Cut the set into ascending parts of at most so many ranges."""
        starts = range(0, len(self.ranges), max_ranges)
        return [self._from_ordered(self.ranges[start : start + max_ranges]) for start in starts]

    def __or__(self, other: "IndexSet") -> "IndexSet":
        if len(self.ranges) < len(other.ranges):
            return other | self
        if not (new := other - self):
            return self
        start, stop = self._near(new)
        return self._replace(start, stop, IndexSet(self.ranges[start:stop] + new.ranges).ranges)

    def __and__(self, other: "IndexSet") -> "IndexSet":
        fewer, more = sorted((self, other), key=lambda each: len(each.ranges))
        common = (
            _intersection(span, overlapping)
            for span in fewer.ranges
            for overlapping in more._overlapping(span)
        )
        return self._from_ordered(_join_adjacent(filter(None, common)))

    def __sub__(self, other: "IndexSet") -> "IndexSet":
        if not (self and other):
            return self
        start, stop = self._near(other)
        kept: list[range] = []
        for span in self.ranges[start:stop]:
            for cut in other._overlapping(span):
                if common := _intersection(span, cut):
                    kept.append(span[: span.index(common.start)])
                    kept += _gaps(common, span.step)
                    span = span[span.index(common[-1]) + 1 :]
            kept.append(span)
        return self._replace(start, stop, _join_adjacent(filter(None, kept)))

    def _overlapping(self, span: range) -> tuple[range, ...]:
        """Return the ranges that reach between the ends of `span`."""
        start = bisect_left(self.ranges, span.start, key=_last)
        return self.ranges[start : bisect_right(self.ranges, span[-1], key=_first)]

    def _near(self, other: "IndexSet") -> tuple[int, int]:
        """Return the slice of `ranges` between the ends of `other`, with one more on each side."""
        start = bisect_left(self.ranges, other.first, key=_last)
        return max(start - 1, 0), bisect_right(self.ranges, other.last, key=_first) + 1

    def _replace(self, start: int, stop: int, ranges: Iterable[range]) -> "IndexSet":
        return self._from_ordered((*self.ranges[:start], *ranges, *self.ranges[stop:]))


def _parse(text: str) -> IndexSet:
    ranges = []
    for part in text.split(",") if text else ():
        if not (match := _RANGE.fullmatch(part)):
            raise ValueError("expected indices such as 1-10, 1-9:2 or 1,4,7")
        first, last, step = match.groups("")
        start, end, stride = int(first), int(last or first), int(step or 1)
        if end < start or stride < 1:
            raise ValueError("a range must ascend, in steps of 1 or more")
        ranges.append(range(start, end + 1, stride))
    return IndexSet(ranges)


_parse_long = lru_cache(maxsize=4)(_parse)


def _intersection(one: range, other: range) -> range:
    """Return the indices that two ranges share, which always make a range."""
    sparse, dense = (one, other) if one.step >= other.step else (other, one)
    if not dense:
        return dense
    within = sparse[bisect_left(sparse, dense.start) : bisect_right(sparse, dense[-1])]
    period = dense.step // math.gcd(sparse.step, dense.step)
    for offset, index in enumerate(within[:period]):
        if index in dense:
            return within[offset::period]
    return range(0)


def _gaps(removed: range, step: int) -> Iterable[range]:
    """Return what is left between the ends of `removed`, of a range with this step."""
    if removed.step == step:
        return ()
    if removed.step == 2 * step:
        return (range(removed.start + step, removed[-1], removed.step),)
    return (range(index + step, index + removed.step, step) for index in removed[:-1])


def _without_overlaps(ordered: list[range]) -> Iterator[range]:
    """Merge the ranges, which are in order of their starts, wherever they overlap."""
    expanded = 0
    for group in _overlapping_groups(ordered):
        if len(group) == 1:
            yield group[0]
        elif all(span.step == 1 or len(span) == 1 for span in group):
            yield range(group[0].start, max(map(_last, group)) + 1)
        else:
            expanded += sum(map(len, group))
            if expanded > 2 * MAX_TASKS:
                raise ValueError(f"overlapping ranges may hold {MAX_TASKS:,} indices at most")
            yield from (range(index, index + 1) for index in sorted(set(chain(*group))))


def _overlapping_groups(ordered: list[range]) -> Iterator[list[range]]:
    group = [ordered[0]]
    end = ordered[0][-1]
    for span in ordered[1:]:
        if span.start > end:
            yield group
            group = [span]
            end = span[-1]
        else:
            group.append(span)
            end = max(end, span[-1])
    yield group


def _join_adjacent(ranges: Iterable[range]) -> list[range]:
    """Join ascending ranges where one continues the one before it with the same step."""
    joined: list[range] = []
    for span in ranges:
        if joined:
            last = joined[-1]
            gap = span.start - last[-1]
            continues = (last.step == gap or len(last) == 1) and (
                span.step == gap or len(span) == 1
            )
            # Two lone indices make a range only if they are neighbours: `1,9` stays as written.
            if continues and (gap == 1 or len(last) + len(span) > 2):
                joined[-1] = range(last.start, span[-1] + 1, gap)
                continue
        joined.append(span)
    return joined


def _format_range(span: range) -> str:
    if len(span) == 1:
        return str(span.start)
    return f"{span.start}-{span[-1]}" + (f":{span.step}" if span.step > 1 else "")
