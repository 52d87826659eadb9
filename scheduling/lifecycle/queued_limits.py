"""The limits on how many jobs and tasks may be in the queue."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from django.contrib.auth.models import User
from django.db.models import F, QuerySet, Sum

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.limit_types import QUEUED_JOBS, QUEUED_TASKS, LimitType
from scheduling.models import Job
from scheduling.planner.cluster import Owner, Scope

# For each user whom this process has counted: their tasks, and all that the site had taken by then.
_counted = WeakKeyDictionary[ClusterConfig, dict[int, tuple[int, int]]]()


class Arrival(NamedTuple):
    project: str
    queue: str
    tasks: int


def check(
    owner: User, arrivals: Sequence[Arrival], config: ClusterConfig, *, moved: Job | None = None
) -> None:
    """A job that is `moved` to another queue or project is tried only against its new limits."""
    cluster = config.cluster
    arriving = defaultdict[Scope, Counter[LimitType]](Counter)
    for project, queue, tasks in arrivals:
        for scope in cluster.scopes(Owner(owner.username, project), queue):
            arriving[scope].update({QUEUED_JOBS: 1, QUEUED_TASKS: tasks})
    if moved:
        old_owner = config.owner(moved.owner_id, moved.project_id)
        for scope in cluster.scopes(old_owner, config.queue_names[moved.queue_id]):
            arriving.pop(scope, None)
    for scope, amounts in arriving.items():
        for limit_type, count in _COUNTERS.items():
            cap = scope.rule.caps.get(limit_type)
            if cap is not None and amounts[limit_type] + count(_under(scope)) > cap:
                raise _refusal(cap, limit_type.noun, str(scope))


def check_site_limit(
    owner: User, new_tasks: int, submitted_tasks: int, config: ClusterConfig
) -> None:
    """`submitted_tasks` is the site's count of all that it ever took.

    Every submission comes here, so a user's tasks are counted only when they would pass the limit
    if all that the site has taken since their last count were theirs.
    """
    most, counted = config.site.max_queued_tasks, _counted.setdefault(config, {})
    had, at = counted.get(owner.pk, (most, 0))
    if had + submitted_tasks - at + new_tasks > most:
        had = _unfinished_tasks(Job.objects.filter(ended_at=None, owner=owner))
        counted[owner.pk] = had, submitted_tasks
        if had + new_tasks > most:
            raise _refusal(most, "queued task", f"for each user; you have {had:,}")


def _under(scope: Scope) -> QuerySet[Job]:
    names = {"owner__username": scope.user, "project__name": scope.project}
    names["queue__name"] = scope.rule.queue
    return Job.objects.filter(ended_at=None, **{key: name for key, name in names.items() if name})


def _unfinished_tasks(jobs: QuerySet[Job]) -> int:
    left = F("task_count") - F("completed_count") - F("failed_count") - F("cancelled_count")
    return int(jobs.aggregate(tasks=Sum(left, default=0))["tasks"])


def _queued_jobs(jobs: QuerySet[Job]) -> int:
    return jobs.filter(state__in=("queued", "held")).count()


# For each type of limit on queued jobs, the query that counts what is there already.
_COUNTERS = {QUEUED_JOBS: _queued_jobs, QUEUED_TASKS: _unfinished_tasks}


def _refusal(most: int, noun: str, whose: str) -> RequestError:
    return RequestError(
        ErrorCode.LIMIT, f"that would pass the limit of {units.counted(most, noun)} {whose}"
    )
