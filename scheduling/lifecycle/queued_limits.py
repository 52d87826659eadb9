"""The limits on how many jobs and tasks may be queued, which are checked at submission.

planner/limits.py has the limits on running jobs.
"""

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


class _TaskCount(NamedTuple):
    """A user's unfinished tasks, and the site's total of submitted tasks when they were counted."""

    unfinished: int
    site_total: int


# This process's latest count for each user id. A change to the settings discards the counts.
_task_counts = WeakKeyDictionary[ClusterConfig, dict[int, _TaskCount]]()


class Arrival(NamedTuple):
    """A job that is about to enter a queue."""

    project: str
    queue: str
    tasks: int
    jobs: int = 1  # It is 0 for more tasks of a job that is counted already.


def check(
    owner: User, arrivals: Sequence[Arrival], config: ClusterConfig, *, moved: Job | None = None
) -> None:
    """Refuse the jobs if together they would pass a limit on queued jobs or tasks.

    `moved` is an existing job that changes its queue or project. It is checked only against the
    limits that it is not under already.
    """
    cluster = config.cluster
    arriving = defaultdict[Scope, Counter[LimitType]](Counter)
    for project, queue, tasks, jobs in arrivals:
        for scope in cluster.scopes(Owner(owner.username, project), queue):
            arriving[scope].update({QUEUED_JOBS: jobs, QUEUED_TASKS: tasks})
    if moved:
        old_owner = config.owner(moved.owner_id, moved.project_id)
        for scope in cluster.scopes(old_owner, config.queue_names[moved.queue_id]):
            arriving.pop(scope, None)
    for scope, amounts in arriving.items():
        for limit_type, count in _COUNTERS.items():
            cap = scope.rule.caps.get(limit_type)
            if cap is not None and amounts[limit_type] + count(_unfinished_jobs_in(scope)) > cap:
                raise _limit_error(cap, limit_type.noun, str(scope))


def check_site_limit(
    owner: User, new_tasks: int, submitted_tasks: int, config: ClusterConfig
) -> None:
    """Refuse new tasks that would pass the site's limit on each user's unfinished tasks.

    `submitted_tasks` is the number of tasks that the site has ever accepted. Every submission is
    checked, so the query is skipped while the user would be within the limit even if all tasks
    submitted since the user's last count were theirs.
    """
    limit = config.site.max_queued_tasks
    counts = _task_counts.setdefault(config, {})
    if last := counts.get(owner.pk):
        upper_bound = last.unfinished + submitted_tasks - last.site_total
        if upper_bound + new_tasks <= limit:
            return
    unfinished = _unfinished_tasks(Job.objects.filter(ended_at=None, owner=owner))
    counts[owner.pk] = _TaskCount(unfinished, submitted_tasks)
    if unfinished + new_tasks > limit:
        raise _limit_error(limit, "queued task", f"for each user; you have {unfinished:,}")


def _unfinished_jobs_in(scope: Scope) -> QuerySet[Job]:
    names = {
        "owner__username": scope.user,
        "project__name": scope.project,
        "queue__name": scope.rule.queue,
    }
    filters = {field: name for field, name in names.items() if name}
    return Job.objects.filter(ended_at=None, **filters)


def _unfinished_tasks(jobs: QuerySet[Job]) -> int:
    left = F("task_count") - F("completed_count") - F("failed_count") - F("cancelled_count")
    return int(jobs.aggregate(tasks=Sum(left, default=0))["tasks"])


def _queued_jobs(jobs: QuerySet[Job]) -> int:
    return jobs.filter(state__in=("queued", "held")).count()


# For each type of limit on queued jobs, the query that counts what is there already.
_COUNTERS = {QUEUED_JOBS: _queued_jobs, QUEUED_TASKS: _unfinished_tasks}


def _limit_error(limit: int, noun: str, applies_to: str) -> RequestError:
    message = f"that would pass the limit of {units.format_count(limit, noun)} {applies_to}"
    return RequestError(ErrorCode.LIMIT, message)
