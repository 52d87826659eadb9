"""The reasons for which a job can be waiting.

To add one, add a member here, return it where the condition is found, and give it Slurm's name in
portal/commands/slurm/records.py. A task's own reasons come from lifecycle/task_reasons.py, those of
limits from planner/limits.py, and the rest from planner/pending_reasons.py. If time alone does not
end it, add it to `WITHOUT_ESTIMATE`.
"""

import enum
from typing import NamedTuple


class WaitReason(enum.StrEnum):
    """The values are stored in `Job.wait_code`, so they must not change."""

    # The task itself is not eligible to start.
    USER_HOLD = "user_hold"
    ADMIN_HOLD = "admin_hold"
    DEPENDENCY = "dependency"
    DEPENDENCY_FAILED = "dependency_failed"
    START_TIME = "start_time"
    ARRAY_LIMIT = "array_limit"

    # A limit or a budget keeps it back.
    JOB_LIMIT = "job_limit"
    CORE_LIMIT = "core_limit"
    GPU_LIMIT = "gpu_limit"
    MEMORY_LIMIT = "memory_limit"
    NODE_LIMIT = "node_limit"
    RESOURCE_LIMIT = "resource_limit"
    ALLOCATION = "allocation"
    NOT_A_MEMBER = "membership"

    # The cluster cannot take it now.
    RESOURCES = "resources"
    PRIORITY = "priority"
    RESERVATION = "reservation"
    QUEUE_STOPPED = "queue"
    NODES_UNAVAILABLE = "unavailable"
    NEVER_FITS = "never"


# Time alone does not end these, so a job that waits for one of them gets no start estimate.
WITHOUT_ESTIMATE = frozenset(
    {
        # A queued job has these only from another component of its heterogeneous job.
        WaitReason.USER_HOLD,
        WaitReason.ADMIN_HOLD,
        WaitReason.DEPENDENCY,
        WaitReason.DEPENDENCY_FAILED,
        WaitReason.START_TIME,
        WaitReason.ALLOCATION,
        WaitReason.NOT_A_MEMBER,
        WaitReason.QUEUE_STOPPED,
        WaitReason.NODES_UNAVAILABLE,
        WaitReason.NEVER_FITS,
    }
)


def limit_code(reason: WaitReason, per: str, *, is_of_qos: bool) -> str:
    """Return the code for a wait at a limit, such as `core_limit` or `qos_user_core_limit`."""
    words = ["qos" if is_of_qos else "", per if is_of_qos or per == "job" else "", reason]
    return "_".join(filter(None, words))


class Reason(NamedTuple):
    """Why a task is in its state, as a code for programs and a sentence for users."""

    code: str  # A `WaitReason` or `limit_code` while the task waits, and otherwise its `cause`.
    text: str
    until: str = ""  # What someone must do first, if no other job's end would let it start.
