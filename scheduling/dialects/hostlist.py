"""Slurm's short form for a list of nodes: `n[01-03],m7`, or `r[1-2]n[01-16]`."""

import math
import re
from collections.abc import Iterable
from itertools import groupby

from scheduling.core import host_ranges
from scheduling.core.host_ranges import HostRange
from scheduling.indices import IndexSet

MAX_HOSTS = 100_000
_MIN_KEPT_RANGE = 10  # A range of fewer names is written out.
_MAX_NAME_LENGTH = 255  # In an item with several brackets, whose names are partly written out.
_ITEM = r"[\w.-]*(?:\[[\d,-]+\][\w.-]*)*"


def expand(text: str) -> list[str]:
    """Return the names in a host list. Raises ValueError if the list is malformed or too long."""
    return host_ranges.written_out(parse(text))


def parse(text: str) -> list[str]:
    """Return the names in a host list as `expand` does, but each long `HostRange` as one entry."""
    items = re.split(r",(?![\d,-]{0,1000}\])", text)
    hosts: list[str] = []
    count = 0
    for item in items:
        if not item or not re.fullmatch(_ITEM, item, re.A):
            raise ValueError("expected nodes such as n01,n02 or n[01-04]")
        if "[" not in item:
            hosts.append(item)
            count += 1
            continue
        pieces = re.split(r"[][]", item)
        texts, brackets = pieces[::2], [_parse_bracket(each) for each in pieces[1::2]]
        if len(brackets) > 1:
            digits = sum(max(width for _, width in bracket) for bracket in brackets)
            if sum(map(len, texts)) + digits > _MAX_NAME_LENGTH:
                raise ValueError(f"a name may have {_MAX_NAME_LENGTH} characters at most")
        count += math.prod(sum(len(run) for run, _ in bracket) for bracket in brackets)
        if count > MAX_HOSTS:
            raise ValueError(f"a list may name {MAX_HOSTS:,} nodes at most")
        prefixes = [texts[0]]
        for bracket, after in zip(brackets[:-1], texts[1:], strict=False):
            spans = (HostRange(start, *each, after) for start in prefixes for each in bracket)
            prefixes = [name for span in spans for name in span.names()]
        for prefix in prefixes:
            for run, width in brackets[-1]:
                found = HostRange(prefix, run, width, texts[-1])
                is_kept = len(run) >= _MIN_KEPT_RANGE and HostRange.parse(str(found)) == found
                hosts += [str(found)] if is_kept else found.names()
    return hosts


def _parse_bracket(text: str) -> list[tuple[range, int]]:
    """Return each run of numbers in one pair of brackets, with the width of its numbers."""
    runs: list[tuple[range, int]] = []
    count = 0
    for part in text.split(","):
        numbers = IndexSet.parse(part or "?")  # The "?" makes an empty range an error.
        count += len(numbers)
        if count > MAX_HOSTS:
            raise ValueError(f"a list may name {MAX_HOSTS:,} nodes at most")
        runs += [(run, len(part.partition("-")[0])) for run in numbers.ranges]
    return runs


def fold(hosts: Iterable[str]) -> str:
    """Return the host list for these names, or for the entries that `parse` returns.

    It keeps their order, which is that of a job's ranks.
    """
    parts: list[str] = []
    for is_range, entries in groupby(hosts, lambda entry: "{" in entry):
        parts += (_fold_ranges if is_range else _fold_names)(entries)
    return ",".join(parts)


def sort_key(name: str) -> list[str]:
    """Order names as Slurm does, with n9 before n10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _fold_ranges(entries: Iterable[str]) -> list[str]:
    parts = []
    for entry in entries:
        found = HostRange.parse(entry)
        parts.append(f"{found.prefix}[{'-'.join(found.ends)}]{found.suffix}" if found else entry)
    return parts


def _fold_names(hosts: Iterable[str]) -> list[str]:
    def stem_and_width(host: str) -> tuple[str, int]:
        stem = host.rstrip("0123456789")
        return stem, len(host) - len(stem)

    parts = []
    for (stem, width), group in groupby(hosts, stem_and_width):
        members = list(group)
        if len(members) == 1 or not width:
            parts += members
            continue
        runs = []
        numbers = enumerate(host[len(stem) :] for host in members)
        for _, run in groupby(numbers, lambda item: int(item[1]) - item[0]):
            first, *others = (digits for _, digits in run)
            runs.append("-".join([first, *others[-1:]]))
        parts.append(f"{stem}[{','.join(runs)}]")
    return parts
