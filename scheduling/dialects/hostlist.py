"""Slurm's short form for a list of nodes: `n[01-03],m7`."""

import re
from collections.abc import Iterable
from itertools import groupby

from scheduling.core import host_ranges
from scheduling.core.host_ranges import HostRange
from scheduling.indices import IndexSet

MAX_HOSTS = 100_000
_MIN_KEPT_RANGE = 10  # A range of fewer names is written out.
_ITEM = r"[\w.-]*(?:\[[\d,-]+\][\w.-]*)?"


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
        prefix, bracket, rest = item.partition("[")
        ranges, _, suffix = rest.partition("]")
        if not bracket:
            hosts.append(item)
            count += 1
            continue
        for part in ranges.split(","):
            numbers = IndexSet.parse(part or "?")  # The "?" makes an empty range an error.
            width = len(part.partition("-")[0])
            count += len(numbers)
            if count > MAX_HOSTS:
                raise ValueError(f"a list may name {MAX_HOSTS:,} nodes at most")
            for run in numbers.ranges:
                found = HostRange(prefix, run, width, suffix)
                is_kept = len(run) >= _MIN_KEPT_RANGE and HostRange.parse(str(found)) == found
                hosts += [str(found)] if is_kept else found.names()
    return hosts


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
