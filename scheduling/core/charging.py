"""The charge formula: what a job, or a lead's reservation, costs its project.

To change what is charged, change `rate`. The ledger, allocations, leads' caps, fair share, the
New job preview, imports and the simulator all take their figures from it. Entries that are in the
ledger already stay as they are. A lead's reservation is given to it as the cores that go with its
memory, if that is more than its own: see reservations/leads.py.

Users are told the rule in words, in docs/accounting.md, docs/scheduling.md,
templates/projects/charging_rules.html and templates/cluster_guide/projects.html.
"""

from collections.abc import Iterable
from typing import NamedTuple

from scheduling.core.size import Size

# A job with no walltime must have this much running time covered by its project's allocation.
OPEN_ENDED_SECONDS = 86400


class Rate(NamedTuple):
    """The charge for one second of running time, in core-seconds and GPU-seconds."""

    cores: float
    gpus: float


def rate(size: Size) -> Rate:
    """Return what it costs to hold these resources for a second, whether or not they are used."""
    return Rate(cores=size.cores, gpus=size.gpus)


class Cost(NamedTuple):
    """An amount of the two things that an allocation grants: a charge, or a balance."""

    core_seconds: int = 0
    gpu_seconds: int = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.core_seconds + other.core_seconds, self.gpu_seconds + other.gpu_seconds)

    def minus(self, other: "Cost") -> "Cost":
        return Cost(self.core_seconds - other.core_seconds, self.gpu_seconds - other.gpu_seconds)


NO_COST = Cost()
COST_UNITS = ("core", "GPU")  # The fields of `Cost`, as messages name them.


def cost(size: Size, seconds: float) -> Cost:
    """Return the charge for holding these resources for that long."""
    cores, gpus = rate(size)
    return Cost(round(cores * seconds), round(gpus * seconds))


def total_cost(periods: Iterable[tuple[Size, float]]) -> Cost:
    """Return the sum of `cost` over sizes and seconds, rounded once. Negative seconds subtract."""
    core_seconds = gpu_seconds = 0.0
    for size, seconds in periods:
        cores, gpus = rate(size)
        core_seconds += cores * seconds
        gpu_seconds += gpus * seconds
    return Cost(round(core_seconds), round(gpu_seconds))
