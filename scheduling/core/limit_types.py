"""The types of limit that an admin can set, such as the most cores that a user may have at once.

To add one, add a row here, with a `WaitReason` if it limits running jobs. Then add a field of the
same name to each of these:

    models/limits.py                  `Limit`, which needs a migration
    sitefile/schema.py                `LimitTable`, with its key in docs/site-file.md
    portal/cluster_guide/queues.py    `UserLimit`
    portal/api/cluster_guide.py       `CapSerializer`

planner/limits.py then enforces a limit on running jobs. A limit on queued jobs also needs its
query, in lifecycle/queued_limits.py. Caps on types of GPU and on a site's own resources need no
row: see `parse_resource_caps`.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from scheduling.core import gpu_types, units
from scheduling.core.size import Size
from scheduling.core.wait_reasons import WaitReason


class NamedAmounts(dict[str, int]):
    """Amounts by name, which add up as numbers do. Never change one."""

    def __add__(self, other: Mapping[str, int]) -> "NamedAmounts":
        if not other:
            return self
        sums = {name: self.get(name, 0) + other.get(name, 0) for name in {*self, *other}}
        return NamedAmounts({name: amount for name, amount in sums.items() if amount})

    def __neg__(self) -> "NamedAmounts":
        return NamedAmounts({name: -amount for name, amount in self.items()}) if self else self


NO_AMOUNTS = NamedAmounts()


class LimitUsage(NamedTuple):
    """What some running jobs hold together. A limit on running jobs caps one of these fields."""

    jobs: int = 0
    cores: int = 0
    mem_bytes: int = 0
    gpus: int = 0
    # Nodes, types of GPU and the site's resources, as far as any limit caps them.
    named: NamedAmounts = NO_AMOUNTS

    @classmethod
    def of_job(cls, size: Size, named: NamedAmounts = NO_AMOUNTS) -> "LimitUsage":
        return cls(1, size.cores, size.mem_bytes, size.gpus, named)

    def negated(self) -> "LimitUsage":
        return LimitUsage(-self.jobs, -self.cores, -self.mem_bytes, -self.gpus, -self.named)


NO_USAGE = LimitUsage()


class LimitType(NamedTuple):
    name: str  # The field of `Limit`, and the key in the site file.
    noun: str  # As in "the limit of 8 cores".
    resource: str = ""  # The field of `LimitUsage` that it caps, if it limits running jobs.
    wait_reason: WaitReason = WaitReason.JOB_LIMIT
    holds_back_others: bool = False  # A job that has long waited at it keeps later jobs waiting.
    is_named: bool = False  # `resource` is a key of `LimitUsage.named`.
    is_size: bool = False

    @property
    def counts_jobs(self) -> bool:
        return not self.is_named and self.resource in ("", "jobs")

    def amount_in(self, usage: LimitUsage) -> int:
        """Return how much of the limited resource the jobs hold."""
        if self.is_named:
            return usage.named.get(self.resource, 0)
        amount: int = getattr(usage, self.resource)
        return amount

    def describe(self, amount: int) -> str:
        """Return a phrase such as '8 cores'. The noun of a size is what it is of, as 'memory'."""
        if self.is_size or self.resource.endswith("_bytes"):
            return f"{units.format_size(amount)} of {self.noun}"
        if self.is_named and self.noun == self.resource:
            return f"{amount:,} of {self.noun}"
        return units.format_count(amount, self.noun)


RUNNING_JOBS = LimitType("running_jobs", "running job", "jobs", WaitReason.JOB_LIMIT)
CORES = LimitType("cores", "core", "cores", WaitReason.CORE_LIMIT, holds_back_others=True)
GPUS = LimitType("gpus", "GPU", "gpus", WaitReason.GPU_LIMIT)
MEMORY = LimitType(
    "mem_bytes", "memory", "mem_bytes", WaitReason.MEMORY_LIMIT, holds_back_others=True
)
# No resource of a site can have this key, since their names have no blanks.
NODES = LimitType(
    "nodes",
    "node",
    "whole job's nodes",
    WaitReason.NODE_LIMIT,
    holds_back_others=True,
    is_named=True,
)
QUEUED_JOBS = LimitType("queued_jobs", "queued job")
QUEUED_TASKS = LimitType("queued_tasks", "queued task")

LIMIT_TYPES = (RUNNING_JOBS, CORES, GPUS, MEMORY, NODES, QUEUED_JOBS, QUEUED_TASKS)


def parse_resource_caps(given: object) -> dict[LimitType, int]:
    """Parse caps such as `{"gpu:a100": 2, "scratch": "1TB"}`. Raises ValueError."""
    if not isinstance(given, dict):
        raise ValueError('give names and amounts, such as {"gpu:a100": 2}')
    caps = {}
    for name, value in given.items():
        is_size = isinstance(value, str)
        amount = units.parse_size_with_unit(value) if is_size else value
        if type(amount) is not int or amount < 0:
            raise ValueError(f"{name} needs a whole number, or a size such as 2TB")
        noun, reason = name, WaitReason.RESOURCE_LIMIT
        if name.startswith(gpu_types.PREFIX):
            if is_size or not re.fullmatch(r"[a-z0-9_.+-]+", kind := name.partition(":")[2]):
                raise ValueError(f"{name}: give one type in lower case, and a number")
            noun, reason = f"{kind} GPU", WaitReason.GPU_LIMIT
        caps[LimitType(name, noun, name, reason, is_named=True, is_size=is_size)] = amount
    return caps
