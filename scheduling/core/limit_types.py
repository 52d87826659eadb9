"""The types of limit that an admin can set, such as the most cores that a user may have at once.

To add one, add a row here and a field of the same name to `Limit` (models/limits.py), `LimitTable`
(sitefile/schema.py) and the cluster guide's `UserLimit`. A limit on running jobs is then enforced by
planner/limits.py. One on queued jobs also needs its query, in lifecycle/queued_limits.py.
"""

from typing import NamedTuple

from scheduling.core.size import Size
from scheduling.core.wait_reasons import WaitReason


class Usage(NamedTuple):
    """What some running jobs hold together. A limit on running jobs caps one of these fields."""

    jobs: int = 0
    cores: int = 0
    mem_bytes: int = 0
    gpus: int = 0

    @classmethod
    def of_job(cls, size: Size) -> "Usage":
        return cls(1, *size)


NO_USAGE = Usage()


class LimitType(NamedTuple):
    name: str  # The field of `Limit`, and the key in the site file.
    noun: str  # As in "the limit of 8 cores".
    resource: str = ""  # The field of `Usage` that it caps. Empty for a limit on queued jobs.
    wait_reason: WaitReason = WaitReason.JOB_LIMIT

    def amount_in(self, usage: Usage) -> int:
        """Return how much of the limited resource the jobs hold."""
        amount: int = getattr(usage, self.resource)
        return amount


RUNNING_JOBS = LimitType("running_jobs", "running job", "jobs", WaitReason.JOB_LIMIT)
CORES = LimitType("cores", "core", "cores", WaitReason.CORE_LIMIT)
GPUS = LimitType("gpus", "GPU", "gpus", WaitReason.GPU_LIMIT)
QUEUED_JOBS = LimitType("queued_jobs", "queued job")
QUEUED_TASKS = LimitType("queued_tasks", "queued task")

LIMIT_TYPES = (RUNNING_JOBS, CORES, GPUS, QUEUED_JOBS, QUEUED_TASKS)
