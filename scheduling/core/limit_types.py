"""The types of limit that an admin can set, such as the most cores that a user may have at once.

To add one, add a row here, with a `WaitReason` if it limits running jobs. Then add a field of the
same name to each of these:

    models/limits.py                  `Limit`, which needs a migration
    sitefile/schema.py                `LimitTable`, with its key in docs/site-file.md
    portal/cluster_guide/queues.py    `UserLimit`
    portal/api/cluster_guide.py       `CapSerializer`

planner/limits.py then enforces a limit on running jobs. A limit on queued jobs also needs its
query, in lifecycle/queued_limits.py.
"""

from typing import NamedTuple

from scheduling.core import units
from scheduling.core.size import Size
from scheduling.core.wait_reasons import WaitReason


class LimitUsage(NamedTuple):
    """What some running jobs hold together. A limit on running jobs caps one of these fields."""

    jobs: int = 0
    cores: int = 0
    mem_bytes: int = 0
    gpus: int = 0

    @classmethod
    def of_job(cls, size: Size) -> "LimitUsage":
        return cls(1, *size)


NO_USAGE = LimitUsage()


class LimitType(NamedTuple):
    name: str  # The field of `Limit`, and the key in the site file.
    noun: str  # As in "the limit of 8 cores".
    resource: str = ""  # The field of `LimitUsage` that it caps, if it limits running jobs.
    wait_reason: WaitReason = WaitReason.JOB_LIMIT
    holds_back_others: bool = False  # A job that has long waited at it keeps later jobs waiting.

    def amount_in(self, usage: LimitUsage) -> int:
        """Return how much of the limited resource the jobs hold."""
        amount: int = getattr(usage, self.resource)
        return amount

    def describe(self, amount: int) -> str:
        """Return a phrase such as '8 cores'. The noun of a size is what it is of, as 'memory'."""
        if self.resource.endswith("_bytes"):
            return f"{units.format_size(amount)} of {self.noun}"
        return units.format_count(amount, self.noun)


RUNNING_JOBS = LimitType("running_jobs", "running job", "jobs", WaitReason.JOB_LIMIT)
CORES = LimitType("cores", "core", "cores", WaitReason.CORE_LIMIT, holds_back_others=True)
GPUS = LimitType("gpus", "GPU", "gpus", WaitReason.GPU_LIMIT)
QUEUED_JOBS = LimitType("queued_jobs", "queued job")
QUEUED_TASKS = LimitType("queued_tasks", "queued task")

LIMIT_TYPES = (RUNNING_JOBS, CORES, GPUS, QUEUED_JOBS, QUEUED_TASKS)
