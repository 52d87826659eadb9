"""The limits on how many jobs and tasks may be queued, which are checked at submission.

Counting 100,000 jobs takes too long to do for each submission, or under the scheduler lock. So each
count is kept with the site's total of the tasks that have ever entered a queue. It cannot have
grown by more than that total has, and is taken again only when this bound would pass the limit.

planner/limits.py has the limits on running jobs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from django.contrib.auth.models import User
from django.db.models import Count, F, Q, QuerySet, Sum

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.limit_types import QUEUED_JOBS, QUEUED_TASKS, LimitType
from scheduling.db.prepared_queries import prepared
from scheduling.lifecycle import lookup
from scheduling.models import Job, SchedulerState
from scheduling.planner.cluster import Owner, Scope

# If no more jobs than this have come since a count, they are looked at before it is taken again.
MAX_RECENT_JOBS = 1000
_TASKS_LEFT = F("task_count") - F("completed_count") - F("failed_count") - F("cancelled_count")


class Arrival(NamedTuple):
    """A job that is about to enter a queue."""

    project: str
    queue: str
    tasks: int
    jobs: int = 1  # It is 0 for more tasks of a job that is counted already.
    qos: str = ""


class _Counted(NamedTuple):
    """What a limit counts. An empty name stands for all."""

    limit_type: LimitType
    user: str | None
    project: str | None = None
    queue: str | None = None
    qos: str | None = None

    @property
    def condition(self) -> Q:
        names = {
            "owner__username": self.user,
            "project__name": self.project,
            "queue__name": self.queue,
            "qos": self.qos,
        }
        return Q(ended_at=None, **{field: name for field, name in names.items() if name})


class _Count(NamedTuple):
    """At most so much was queued when the site's counters had these values."""

    amount: int
    submitted_tasks: int
    next_number: int


Counts = Mapping[_Counted, _Count]
# This process's latest counts. A change to the settings discards them, since names may change.
_latest_counts = WeakKeyDictionary[ClusterConfig, dict[_Counted, _Count]]()


def check(
    owner: User,
    arrivals: Sequence[Arrival],
    config: ClusterConfig,
    state: SchedulerState | None = None,
    *,
    moved: Job | None = None,
    counts: Counts | None = None,
) -> Counts:
    """Refuse the jobs if together they would pass a limit on queued jobs or tasks.

    Call it first without the lock and without `state`. Then give the result as `counts` to a call
    under the lock, which seldom has to count again. Whoever queues the tasks must add their number
    to `state.submitted_tasks`.

    `moved` is an existing job that changes its queue, QOS or project. It is checked only against
    the limits that it is not under already.
    """
    state = state or _stored_state()[0]
    latest = _latest_counts.setdefault(config, {})
    used = {}
    for counted, cap, arriving, scope in _limits(owner, arrivals, config, moved):
        count = (counts or {}).get(counted) or latest.get(counted)
        if not (count and _is_surely_at_most(cap - arriving, counted, count, state)):
            count, latest[counted] = _count(counted)
            if count.amount + arriving > cap:
                limit = units.format_count(cap, counted.limit_type.noun)
                applies_to = scope or f"for each user; you have {count.amount:,}"
                message = f"that would pass the limit of {limit} {applies_to}"
                raise RequestError(ErrorCode.LIMIT, message)
        used[counted] = count
    return used


def _limits(
    owner: User, arrivals: Sequence[Arrival], config: ClusterConfig, moved: Job | None
) -> Iterator[tuple[_Counted, int, int, Scope | None]]:
    """Yield what each limit counts, its cap, how much would arrive under it, and its scope."""
    cluster = config.cluster
    arriving = defaultdict[Scope, Counter[LimitType]](Counter)
    for (project, queue, tasks, jobs, qos), times in Counter(arrivals).items():
        for scope in cluster.scopes(Owner(owner.username, project), queue, qos):
            arriving[scope].update({QUEUED_JOBS: jobs * times, QUEUED_TASKS: tasks * times})
    if moved:
        old_owner = config.owner(moved.owner_id, moved.project_id)
        for scope in cluster.scopes(old_owner, config.queue_names[moved.queue_id], moved.qos):
            arriving.pop(scope, None)
    for scope, amounts in arriving.items():
        for limit_type in (QUEUED_JOBS, QUEUED_TASKS):
            if (cap := scope.rule.caps.get(limit_type)) is not None:
                counted = _Counted(
                    limit_type, scope.user, scope.project, scope.rule.queue, scope.rule.qos
                )
                yield counted, cap, amounts[limit_type], scope
    if not moved:  # The site's own limit on each user.
        tasks = sum(arrival.tasks for arrival in arrivals)
        yield _Counted(QUEUED_TASKS, owner.username), config.site.max_queued_tasks, tasks, None


def _is_surely_at_most(room: int, counted: _Counted, count: _Count, state: SchedulerState) -> bool:
    bound = count.amount + state.submitted_tasks - count.submitted_tasks
    if count.amount <= room < bound and state.next_number - count.next_number <= MAX_RECENT_JOBS:
        recent = lookup.unfinished_jobs().filter(
            id__range=(count.next_number, state.next_number - 1)
        )
        elsewhere = recent.exclude(counted.condition)
        bound -= elsewhere.aggregate(tasks=Sum("task_count", default=0))["tasks"]
    return bound <= room


def _count(counted: _Counted) -> tuple[_Count, _Count]:
    """Return the exact count, and one that stays an upper bound if running jobs are requeued."""
    [state] = _stored_state()  # It is read first, so that nothing can come unseen in between.
    jobs = Job.objects.filter(counted.condition)
    if counted.limit_type == QUEUED_TASKS:
        exact = bound = jobs.aggregate(tasks=Sum(_TASKS_LEFT, default=0))["tasks"]
    else:
        queued = Count("id", filter=Q(state__in=("queued", "held")))
        exact, bound = jobs.aggregate(queued=queued, unfinished=Count("id")).values()
    counters = (state.submitted_tasks, state.next_number)
    return _Count(int(exact), *counters), _Count(int(bound), *counters)


@prepared
def _stored_state() -> QuerySet[SchedulerState]:
    return SchedulerState.objects.all()
