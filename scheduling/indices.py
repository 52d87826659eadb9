"""Sets of array indices, held as ranges so that a million tasks cost no more than ten."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

MAX_INDEX = 2**31 - 1
MAX_TASKS = 1_000_000
_PIECE = re.compile(r"(\d{1,18})(?:-(\d{1,18})(?::(\d{1,18}))?)?", re.A)


class IndexSet:
    """Immutable. Its pieces ascend, none is empty, and each ends before the next begins."""

    __slots__ = ("pieces",)

    def __init__(self, pieces: Iterable[range] = ()) -> None:
        ordered = sorted(filter(None, pieces), key=lambda piece: piece.start)
        if any(a[-1] >= b.start for a, b in pairwise(ordered)):
            if sum(map(len, ordered)) > 2 * MAX_TASKS:
                raise ValueError(f"overlapping ranges may hold {MAX_TASKS:,} indices at most")
            ordered = [range(i, i + 1) for i in sorted(set(chain(*ordered)))]
        self.pieces = tuple(_joined(ordered))

    @classmethod
    def of(cls, *indices: int) -> "IndexSet":
        return cls(range(index, index + 1) for index in indices)

    @classmethod
    def parse(cls, text: str) -> "IndexSet":
        """Read `1,5-9,10-20:2`. The empty text is the empty set."""
        pieces = []
        for part in text.split(",") if text else ():
            if not (match := _PIECE.fullmatch(part.strip())):
                raise ValueError("expected indices such as 1-10, 1-9:2 or 1,4,7")
            first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
            if last < first or step < 1:
                raise ValueError("a range must ascend, in steps of 1 or more")
            pieces.append(range(first, last + 1, step))
        return cls(pieces)

    def __str__(self) -> str:
        return ",".join(map(_piece_text, self.pieces))

    def __repr__(self) -> str:
        return f"IndexSet({self})"

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __bool__(self) -> bool:
        return bool(self.pieces)

    def __iter__(self) -> Iterator[int]:
        return chain(*self.pieces)

    def __contains__(self, index: int) -> bool:
        position = bisect_right(self.pieces, index, key=lambda piece: piece.start)
        return position > 0 and index in self.pieces[position - 1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndexSet) and len(self) == len(other) and not self - other

    def __hash__(self) -> int:
        return hash(len(self))

    @property
    def first(self) -> int:
        return self.pieces[0].start

    @property
    def last(self) -> int:
        return self.pieces[-1][-1]

    @property
    def step(self) -> int:
        """The distance between indices if it is always the same, else 1."""
        if len(self) < 2:
            return 1
        step = (self.last - self.first) // (len(self) - 1)
        return step if self == IndexSet([range(self.first, self.last + 1, step)]) else 1

    def __or__(self, other: "IndexSet") -> "IndexSet":
        return IndexSet(self.pieces + (other - self).pieces)

    def __and__(self, other: "IndexSet") -> "IndexSet":
        return self - (self - other)

    def __sub__(self, other: "IndexSet") -> "IndexSet":
        kept: list[range] = []
        for piece in self.pieces:
            position = bisect_left(other.pieces, piece.start, key=lambda cut: cut[-1])
            while piece and position < len(other.pieces):
                cut, position = other.pieces[position], position + 1
                low, high = bisect_left(piece, cut.start), bisect_right(piece, cut[-1])
                kept.append(piece[:low])
                middle, piece = piece[low:high], piece[high:]
                if middle and not (middle.step % cut.step == 0 and middle.start in cut):
                    kept += (range(i, i + 1) for i in middle if i not in cut)
            kept.append(piece)
        return IndexSet(kept)


def _joined(pieces: list[range]) -> list[range]:
    joined: list[range] = []
    for piece in pieces:
        if joined:
            last = joined[-1]
            gap = piece.start - last[-1]
            steps = {gap, *(part.step for part in (last, piece) if len(part) > 1)}
            # Two lone indices make a range only if they are neighbours: `1,9` stays as written.
            if len(steps) == 1 and (gap == 1 or len(last) + len(piece) > 2):
                joined[-1] = range(last.start, piece[-1] + 1, gap)
                continue
        joined.append(piece)
    return joined


def _piece_text(piece: range) -> str:
    if len(piece) == 1:
        return str(piece.start)
    return f"{piece.start}-{piece[-1]}" + (f":{piece.step}" if piece.step > 1 else "")
