"""The charge formula: what a job, or a lead's reservation, costs its project.

To change what is charged, change `rate`. The ledger, allocations, leads' caps, fair share, the
New job preview and the simulator all take their figures from it, through planner/billing.py. An
attempt keeps the rate that it had at its start, so a change of settings affects only later ones.

Users are told the rule in words, by `Billing.describe` and in docs/accounting.md.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from scheduling.core.gpu_types import PREFIX
from scheduling.core.size import Size
from scheduling.core.units import GB

# A job with no walltime must have this much running time covered by its project's allocation.
OPEN_ENDED_SECONDS = 86400
NODE_SHARE, SUM, MAX = RULES = ("node_share", "sum", "max")
MAX_WEIGHT = 100_000
_ROUNDING_ERROR = 1e-9


class Billing(NamedTuple):
    """A rule and its weights, like Slurm's TRESBillingWeights. The default is cores alone."""

    rule: str = SUM
    cores: float = 1
    mem_gb: float = 0
    gpus: float = 0
    gpu_types: tuple[tuple[str, float], ...] = ()  # Weights that replace `gpus`, by type.

    @classmethod
    def parse(cls, rule: str, weights: object) -> "Billing":
        """Convert the settings `billing` and `billing_weights`. Raises ValueError."""
        if not isinstance(weights, dict):
            raise ValueError('Give a table, such as {"cores": 1, "mem_gb": 0.25}')
        if weights and rule not in (SUM, MAX):
            raise ValueError("Weights need billing to be sum or max; set that, or empty them")
        plain, typed = {}, {}
        for name, weight in weights.items():
            if type(weight) not in (int, float) or not 0 <= weight <= MAX_WEIGHT:
                raise ValueError(f"Each weight is a number from 0 to {MAX_WEIGHT:,}")
            if name in ("cores", "mem_gb", "gpus"):
                plain[name] = weight
            elif re.fullmatch(rf"{PREFIX}[\w.+-]{{1,200}}", name, re.A):
                typed[name.removeprefix(PREFIX).lower()] = weight
            else:
                raise ValueError("The weights are cores, mem_gb, gpus, and such as gpu:a100")
        return cls(rule, gpu_types=tuple(sorted(typed.items())), **plain)

    def gpu_weight(self, gpu_type: str) -> float:
        return dict(self.gpu_types).get(gpu_type, self.gpus)

    def describe(self) -> str:
        """Say what an hour costs in core-hours, to complete "A job pays for ..."."""
        if self.rule == NODE_SHARE:
            return (
                "its largest share of each node, counted in cores: of the node's cores, its GPUs,"
                " or the memory that the job asks for"
            )
        if self == CORES_ALONE:
            return "its cores"
        weights = [("core", self.cores), ("GB of memory", self.mem_gb)]
        weights += [(f"{name} GPU", weight) for name, weight in self.gpu_types]
        weights.append(("other GPU" if self.gpu_types else "GPU", self.gpus))
        terms = ", ".join(f"{weight:g} for each {noun}" for noun, weight in weights)
        return f"the {'sum' if self.rule == SUM else 'largest'} of: {terms}"


CORES_ALONE = Billing()


class Holding(NamedTuple):
    """What a job holds on one node."""

    size: Size
    node: Size = Size(0)  # All that the node has. What is not known is 0.
    gpus_by_type: Mapping[str, int] = {}


class Rate(NamedTuple):
    """The charge for one second of running time, in core-seconds and GPU-seconds."""

    cores: float  # What Slurm calls billing.
    gpus: float

    def times(self, charge_factor: float) -> "Rate":
        """Return the rate for a job whose QOS has that factor."""
        return Rate(self.cores * charge_factor, self.gpus * charge_factor)


def rate(billing: Billing, holdings: Sequence[Holding], *, mem_is_default: bool = False) -> Rate:
    """Return what it costs to hold these resources for a second, whether or not they are used.

    A share of nodes is rounded down to whole cores and leaves out memory that the job did not ask
    for, so an ordinary job costs its cores. GPU-seconds count the GPUs under every rule.
    """
    gpus = sum(each.size.gpus for each in holdings)
    if billing.rule == NODE_SHARE:
        shares = (share_of_node(each, mem_is_default=mem_is_default) for each in holdings)
        return Rate(whole_cores(sum(shares)), gpus)
    typed = [pair for each in holdings for pair in each.gpus_by_type.items()]
    for_gpus = (gpus - sum(count for _, count in typed)) * billing.gpus
    terms = (
        sum(each.size.cores for each in holdings) * billing.cores,
        sum(each.size.mem_bytes for each in holdings) / GB * billing.mem_gb,
        for_gpus + sum(count * billing.gpu_weight(name) for name, count in typed),
    )
    return Rate(round(max(terms) if billing.rule == MAX else sum(terms), 9), gpus)


def share_of_node(holding: Holding, *, mem_is_default: bool = False) -> float:
    """Return the largest share of a node's cores, memory or GPUs, as that share of its cores."""
    size, node, _ = holding
    of_memory = size.mem_bytes / node.mem_bytes if node.mem_bytes and not mem_is_default else 0
    of_gpus = size.gpus / node.gpus if node.gpus else 0
    return max(size.cores, node.cores * max(of_memory, of_gpus))


def whole_cores(share: float) -> int:
    return int(share + _ROUNDING_ERROR)


def unweighted(size: Size) -> Rate:
    """Return the rate at which nothing but cores counts towards core-seconds."""
    return Rate(size.cores, size.gpus)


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


def cost(rate: Rate, seconds: float, after: float = 0) -> Cost:
    """Return the charge for that long at a rate, `after` so many seconds have been charged.

    The parts of a run thus add up to the cost of the whole, however they are rounded.
    """
    cores, gpus = rate
    until = after + seconds
    return Cost(
        round(cores * until) - round(cores * after), round(gpus * until) - round(gpus * after)
    )


def total_cost(periods: Iterable[tuple[Rate, float]]) -> Cost:
    """Return the sum of `cost` over rates and seconds, rounded once. Negative seconds subtract."""
    core_seconds = gpu_seconds = 0.0
    for (cores, gpus), seconds in periods:
        core_seconds += cores * seconds
        gpu_seconds += gpus * seconds
    return Cost(round(core_seconds), round(gpu_seconds))
