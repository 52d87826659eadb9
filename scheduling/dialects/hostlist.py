"""Slurm's short form for a list of nodes: `n[01-03],m7`."""

import re
from collections.abc import Iterable
from itertools import groupby

from scheduling.indices import IndexSet

MAX_HOSTS = 100_000
_ITEM = r"[\w.-]*(?:\[[\d,-]+\][\w.-]*)?"


def expand(text: str) -> list[str]:
    """Return the names in a host list. Raises ValueError if the list is malformed or too long."""
    items = re.split(r",(?![\d,-]{0,1000}\])", text)
    hosts: list[str] = []
    for item in items:
        if not item or not re.fullmatch(_ITEM, item, re.A):
            raise ValueError("expected nodes such as n01,n02 or n[01-04]")
        prefix, bracket, rest = item.partition("[")
        ranges, _, suffix = rest.partition("]")
        if not bracket:
            hosts.append(item)
            continue
        for part in ranges.split(","):
            numbers = IndexSet.parse(part or "?")  # The "?" makes an empty range an error.
            width = len(part.partition("-")[0])
            if len(hosts) + len(numbers) > MAX_HOSTS:
                raise ValueError(f"a list may name {MAX_HOSTS:,} nodes at most")
            hosts += (f"{prefix}{number:0{width}}{suffix}" for number in numbers)
    return hosts


def fold(hosts: Iterable[str]) -> str:
    """Return the host list for these names. Only names that are next to each other are merged."""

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
        for run in IndexSet.of(*(int(host[len(stem) :]) for host in members)).ranges:
            ends = (run.start, run[-1]) if len(run) > 1 else (run.start,)
            runs.append("-".join(f"{number:0{width}}" for number in ends))
        parts.append(f"{stem}[{','.join(runs)}]")
    return ",".join(parts)
