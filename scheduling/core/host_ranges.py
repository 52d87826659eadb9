"""A range of node names, such as `n{001..500}`, as one entry in a job's list of nodes.

A few characters on a command line can name 100,000 nodes, so a long range is stored and matched
without being written out. It has braces because brackets in such a list belong to a pattern.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_ENTRY = re.compile(r"([\w.-]*)\{(\d{1,18})\.\.(\d{1,18})\}([\w.-]*)", re.A)
_DIGITS = re.compile(r"\d{0,18}", re.A)
_MAX_NAMES = 100_000


class HostRange(NamedTuple):
    """The names that differ only in a number, which is padded with zeros to `width` digits."""

    prefix: str
    numbers: range
    width: int
    suffix: str

    @classmethod
    def parse(cls, entry: str) -> "HostRange | None":
        """Return the range that an entry stands for, or None if it is a name or a pattern."""
        if not (match := "{" in entry and _ENTRY.fullmatch(entry)):
            return None
        prefix, first, last, suffix = match.groups()
        numbers = range(int(first), int(last) + 1)
        return cls(prefix, numbers, len(first), suffix) if 0 < len(numbers) <= _MAX_NAMES else None

    def __str__(self) -> str:
        first, last = self.ends
        return f"{self.prefix}{{{first}..{last}}}{self.suffix}"

    @property
    def ends(self) -> tuple[str, str]:
        """The first and the last number, as they are written."""
        return f"{self.numbers[0]:0{self.width}}", f"{self.numbers[-1]:0{self.width}}"

    def name(self, number: int) -> str:
        return f"{self.prefix}{str(number).zfill(self.width)}{self.suffix}"

    def names(self) -> Iterator[str]:
        return map(self.name, self.numbers)

    def names_like(self, known: Iterable[str]) -> Iterator[str]:
        """Yield a few of its names, among which is any that is one of `known` or adds a domain."""
        yield self.name(self.numbers[0])  # The prefix alone may be a name and a dot.
        for name in known:
            if name.startswith(self.prefix) and (match := _DIGITS.match(name, len(self.prefix))):
                digits = match.group()
                # The suffix may begin with digits too.
                numbers = (int(digits[:length]) for length in range(1, len(digits) + 1))
                yield from (self.name(number) for number in numbers if number in self.numbers)


def count(entries: Iterable[str]) -> int:
    """Return how many names and patterns a list has, with its ranges written out."""
    return sum(len(found.numbers) if (found := HostRange.parse(e)) else 1 for e in entries)


def written_out(entries: Iterable[str]) -> list[str]:
    """Return a list with each range replaced by its names."""
    names: list[str] = []
    for entry in entries:
        found = HostRange.parse(entry)
        names += found.names() if found else [entry]
    return names
