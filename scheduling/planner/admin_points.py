"""How the points that an admin has given a job, as with `scontrol top`, enter its rank."""

from scheduling.planner.cluster import INFINITE_SECONDS, WEEK, Policy
from scheduling.planner.prefix_minimum import MAX_KEY

_MAX_SECONDS = INFINITE_SECONDS / 2  # Less than the head start of an urgent queue.


def head_start(policy: Policy, points: int) -> float:
    """Return the seconds that the points are worth.

    Ordinary amounts count as any others do. Huge ones approach a bound, and keep their order.
    """
    seconds = points * WEEK / policy.age_points
    return seconds * _MAX_SECONDS / (_MAX_SECONDS + abs(seconds))


def own_priority(users_priority: int, points: int) -> int:
    """Return a job's standing among its owner's jobs, which cannot undo what an admin has done.

    Otherwise a user could put any number of jobs just ahead of the one that was put first.
    """
    if not points:
        return users_priority
    return MAX_KEY if points > 0 else min(users_priority, -1)
