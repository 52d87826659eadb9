"""The priority formula, and the order of waiting jobs that follows from it.

To change how jobs are ranked, change `priority`, adding a field to `Priority` for any new term. The
order of the backlog, in the loop and in the simulator, and the total that `sprio` shows all come
from it. The fair-share factor is computed in fair_tree.py.

Every job gains points for its age at the same rate, so the order changes only when fair share does.
The backlog therefore sorts by *rank*, which does not change with time: the moment at which a job
would have had to be submitted to have its priority from age alone. The lowest rank goes first.
Under a ceiling on age, the ranks of the jobs that have reached it move on: see `capped_arrival`.

The rank is put together from three calls of `priority`, each with only some of the inputs: the
owner's, the request's and the job's own. So the formula must remain a sum of terms that each use
one of those groups, are 0 when their inputs are, and are linear in age. An input that is not here
yet must also be passed by backlog.py and reports/estimates.py.
"""

import math
from typing import NamedTuple

from scheduling.core.size import Size
from scheduling.planner.cluster import INFINITE_SECONDS, WEEK, Policy

_NO_SIZE = Size(cores=0)


class Priority(NamedTuple):
    """A job's priority in points, term by term. Higher tiers go first whatever the points."""

    age: float
    fair_share: float
    queue: int
    own: int
    qos: int = 0
    size: float = 0
    admin: int = 0  # See admin_points.py.

    @property
    def total(self) -> int:
        return round(sum(self))


def priority(
    policy: Policy,
    *,
    age_seconds: float = 0,
    fair_share_factor: float = 0,
    queue_priority: int = 0,
    qos_priority: int = 0,
    size: Size = _NO_SIZE,
    own_priority: int = 0,
) -> Priority:
    """Compute a job's priority.

    A user can lower the priority, but can raise it only among their own jobs.
    """
    return Priority(
        age=min(age_seconds, policy.max_age_seconds or age_seconds) / WEEK * policy.age_points,
        fair_share=fair_share_factor * policy.fair_share_points,
        queue=queue_priority,
        qos=qos_priority,
        own=min(own_priority, 0),
        size=size.cores * policy.points_per_core,
    )


def _as_seconds_of_age(policy: Policy, points: Priority) -> float:
    """Return how long a job must wait to gain that many points."""
    return sum(points) * WEEK / policy.age_points


def owner_head_start(policy: Policy, fair_share_factor: float) -> float:
    """Return the seconds by which all of one owner's jobs are ranked before their arrival."""
    return _as_seconds_of_age(policy, priority(policy, fair_share_factor=fair_share_factor))


def request_head_start(
    policy: Policy, queue_priority: int, size: Size, tier: int, qos_priority: int
) -> float:
    """Return the seconds by which all jobs with one request are ranked before their arrival."""
    seconds = _as_seconds_of_age(
        policy,
        priority(policy, queue_priority=queue_priority, qos_priority=qos_priority, size=size),
    )
    return seconds + tier * INFINITE_SECONDS


def effective_arrival(policy: Policy, eligible_since: float, own_priority: int) -> float:
    """Return a job's rank before its two head starts are taken off, as a Unix time."""
    if not own_priority:
        return eligible_since
    return eligible_since - _as_seconds_of_age(policy, priority(policy, own_priority=own_priority))


def earliest_counted(policy: Policy, now: float) -> float:
    """Return the time before which waiting gains a job nothing."""
    return now - policy.max_age_seconds if policy.max_age_seconds else -math.inf


def capped_arrival(policy: Policy, arrival: float, own_priority: int, earliest: float) -> float:
    """Apply the ceiling on age to an `effective_arrival`, given the `earliest_counted` time.

    Jobs at the ceiling keep their order of arrival, by a margin that is worth next to no points.
    """
    excess = effective_arrival(policy, earliest, own_priority) - arrival
    if excess <= 0:
        return arrival
    return arrival + excess - (excess + (own_priority > 0)) * 1e-6


def ahead_of_lesser_jobs(arrival: float, first_lesser_arrival: float) -> float:
    """Move a job just ahead of the first of its owner's jobs that it is meant to overtake.

    Only a job with a positive priority overtakes, and then those that have a lower one.
    """
    return first_lesser_arrival - 0.001 if first_lesser_arrival <= arrival else arrival
