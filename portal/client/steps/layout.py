"""Where a step's tasks are, in the short forms that messages, Slurm's variables and PMI use.

A step's *places* are its parts in all of its jobs, in order. Slurm calls their index the node id.
"""

from __future__ import annotations

from itertools import groupby

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

MAX_PMI_VALUE = 1023


def to_ranges(numbers: Iterable[int]) -> list[list[int]]:
    """Return rising numbers as the arguments of `range`, which keeps a large layout small."""
    ranges: list[list[int]] = []
    for number in numbers:
        start, stop, step = ranges[-1] if ranges else (0, 0, 0)
        if ranges and stop == start + 1:
            ranges[-1] = [start, number + 1, number - start]
        elif ranges and number == stop - 1 + step:
            ranges[-1][1] = number + 1
        else:
            ranges.append([number, number + 1, 1])
    return ranges


def from_ranges(ranges: Iterable[Sequence[int]]) -> list[int]:
    return [number for arguments in ranges for number in range(*arguments)]


def number_list(numbers: Iterable[int]) -> str:
    """Write numbers as Slurm does: `0-3,6`."""
    runs = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    members = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in members)


def name_tasks(ranks: Sequence[int]) -> str:
    return f"task{'s' if len(ranks) > 1 else ''} {number_list(ranks)}"


def counts_text(counts: Iterable[int]) -> str:
    """Write a count for each node as Slurm does: [4, 4, 1] becomes `4(x2),1`."""
    runs = [(count, len(list(run))) for count, run in groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def process_mapping(place_of_rank: list[int]) -> str:
    """Return PMI's `PMI_process_mapping`, or "" if it is too long and MPI must do without.

    Each triple is a first node, a number of nodes, and the ranks on each. A reader repeats the
    triples until every rank has a node, so a layout that is regular needs only its first round.
    """
    returns = (r for r, place in enumerate(place_of_rank) if r and place < place_of_rank[r - 1])
    period = next(returns, 0)
    if period and place_of_rank[period:] == place_of_rank[:-period]:
        place_of_rank = place_of_rank[:period]
    triples: list[list[int]] = []
    for place, run in groupby(place_of_rank):
        count = len(list(run))
        if triples and (sum(triples[-1][:2]), triples[-1][2]) == (place, count):
            triples[-1][1] += 1
        else:
            triples.append([place, 1, count])
    text = "".join(",({},{},{})".format(*triple) for triple in triples)
    mapping = f"(vector{text})"
    return mapping if len(mapping) <= MAX_PMI_VALUE else ""
