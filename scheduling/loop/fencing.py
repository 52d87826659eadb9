"""Keeps a new attempt from starting while an earlier one may still be writing to the same files.

An attempt is *unconfirmed* if it was ended without a report from one of its nodes, so it may still
be running there. A new attempt's *predecessors* are the unconfirmed attempts of its own task, and
of the jobs that it depends on. The new attempt's first node stops them through the shared file
system (nodes/agent/job/fencing.py). If their own nodes report their ends first, the scheduler sends
`proceed`. The site's `fence` command, which shuts off a whole node, is run by node_failure.py.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from nodes.agent.protocol import CUT_OFF_SECONDS, Predecessor
from scheduling.config.cluster_config import ClusterConfig
from scheduling.db.prepared_queries import prepared
from scheduling.execution import launch_requests
from scheduling.lifecycle import dependency_graph
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt, Dependency, Job

MAX_CACHED_QUERIES = 1024
MAX_EARLIER_ATTEMPTS = 100  # How far back a task's own attempts are searched.
MANY_DEPENDENCIES = 1000  # From here on, it is quicker to start from the unconfirmed attempts.


class _WaitingAttempt(NamedTuple):
    """A launched attempt that is waiting for its predecessors to stop."""

    first_node_id: int
    predecessors: list[Attempt]


class Fencing:
    """Finds each new attempt's predecessors, and releases the attempt once they have ended."""

    def __init__(self, node_manager: NodeManager) -> None:
        self.node_manager = node_manager
        self._waiting: dict[int, _WaitingAttempt] = {}  # By attempt id.
        self._stopped_ids: set[int] = set()  # The predecessors of attempts that have since started.
        # Each task of an array would otherwise read all the attempts of the array before it.
        self._unconfirmed_of_job = lru_cache(MAX_CACHED_QUERIES)(_unconfirmed_of_job)
        self._unconfirmed_of_name = lru_cache(MAX_CACHED_QUERIES)(_unconfirmed_of_name)
        self._unconfirmed_behind = lru_cache(MAX_CACHED_QUERIES)(_unconfirmed_behind)
        # For each job, the targets that may lead to predecessors. None stands for `singleton`.
        self._doubtful_targets: dict[int, set[int | None]] = {}

    def load_dependencies(self, jobs: Iterable[Job], config: ClusterConfig) -> None:
        """Search the dependencies of the jobs for which `predecessors` is about to be called."""
        self._doubtful_targets = {}
        counts = {job.id: job.dependency_count for job in jobs if job.dependency_count}
        if sum(counts.values()) >= MANY_DEPENDENCIES and not self._may_any_be_running(config):
            rows = _singletons([*counts])
        else:
            rows = _doubtful_dependencies([*counts])
        for job_id, target_id in rows:
            self._doubtful_targets.setdefault(job_id, set()).add(target_id)

    def _may_any_be_running(self, config: ClusterConfig) -> bool:
        """Return whether any job that has dependents may have an attempt that is still running."""
        has_dependents = Exists(Dependency.objects.filter(target=OuterRef("job")))
        attempts = Attempt.objects.filter(has_dependents, unconfirmed=True).only("placement")
        return any(self._unsafe_positions(old, config) for old in attempts)

    def predecessors(
        self, attempt: Attempt, node_id: int, config: ClusterConfig
    ) -> list[Predecessor]:
        """Return the predecessors for an attempt's launch request. Only its first node gets any."""
        if node_id != attempt.node_ids[0]:
            return []
        unconfirmed = {old.pk: old for old in self._unconfirmed_of_targets(attempt.job)}
        if attempt.task.runs > 1:
            unconfirmed.update((old.pk, old) for old in _unconfirmed_of_same_task(attempt))
        predecessors = [old for old in unconfirmed.values() if self._unsafe_positions(old, config)]
        if predecessors and config.nodes[node_id].shared_files:
            self._waiting[attempt.pk] = _WaitingAttempt(node_id, predecessors)
        return [
            Predecessor(
                account=old.job.account,
                allow_system_account=old.job.owner_id == config.site.operator_id,
                paths=launch_requests.launch_paths(old, config),
                token=launch_requests.stop_token(old, config),
                positions=self._unsafe_positions(old, config),
                quiet_seconds_left=_seconds_until_cut_off(old, config),
            )
            for old in predecessors
        ]

    def on_unconfirmed_end(self) -> None:
        """Clear the caches, because an attempt has been ended without a report from some node."""
        self._unconfirmed_of_job.cache_clear()
        self._unconfirmed_of_name.cache_clear()
        self._unconfirmed_behind.cache_clear()

    def on_started(self, attempt_id: int) -> None:
        """Record that an attempt's predecessors have stopped, so other dependents need not wait."""
        if waiting := self._waiting.pop(attempt_id, None):
            self._stopped_ids.update(old.pk for old in waiting.predecessors)

    def release_waiting_attempts(self, config: ClusterConfig) -> None:
        """Send `proceed` to the attempts whose predecessors are all gone from their nodes."""
        for attempt_id, (node_id, predecessors) in list(self._waiting.items()):
            if not any(self._unsafe_positions(old, config) for old in predecessors):
                self.node_manager.send_to_node(node_id, {"type": "proceed", "attempt": attempt_id})
                self.forget(attempt_id)

    def forget(self, attempt_id: int) -> None:
        """Stop tracking an attempt that no longer waits."""
        self._waiting.pop(attempt_id, None)

    def _unconfirmed_of_targets(self, job: Job) -> list[Attempt]:
        """Return the unconfirmed attempts of the jobs whose ends this job has waited for."""
        attempts: list[Attempt] = []
        if job.spec.array_in_order:
            attempts += self._unconfirmed_of_job(job.id)
        targets = self._doubtful_targets.get(job.id, ())
        if None in targets:
            attempts += self._unconfirmed_of_name(job.owner_id, job.name)
        if target_ids := frozenset(filter(None, targets)):
            attempts += self._unconfirmed_behind(target_ids)
        return [old for old in attempts if old.pk not in self._stopped_ids]

    def _unsafe_positions(self, old: Attempt, config: ClusterConfig) -> list[int]:
        """Return the positions of the nodes on which an attempt may still write to users' files."""
        positions = []
        for position, node_id in enumerate(old.node_ids):
            node = config.nodes.get(node_id)
            connection = self.node_manager.connections.get(node_id)
            may_run = not connection or not connection.incarnation or old.pk in connection.strays
            if may_run and (not node or node.shared_files):
                positions.append(position)
        return positions


@prepared
def _doubtful_dependencies(job_ids: list[int]) -> QuerySet[Dependency, tuple[int, int | None]]:
    """Leave out the usual dependency, whose target has run and has had all its ends reported."""
    unconfirmed = Attempt.objects.filter(job=OuterRef("target"), unconfirmed=True)
    unstarted = Job.objects.filter(id=OuterRef("target"), started_at=None)
    is_doubtful = Q(kind="singleton") | Exists(unconfirmed) | Exists(unstarted)
    dependencies = Dependency.objects.filter(is_doubtful, job__in=job_ids).exclude(kind="after")
    return dependencies.values_list("job", "target")


@prepared
def _singletons(job_ids: list[int]) -> QuerySet[Dependency, tuple[int, int | None]]:
    return Dependency.objects.filter(job__in=job_ids, target=None, kind="singleton").values_list(
        "job", "target"
    )


def _unconfirmed_of_job(job_id: int) -> list[Attempt]:
    return _without_restarted(Attempt.objects.filter(job=job_id, unconfirmed=True))


def _unconfirmed_behind(target_ids: frozenset[int]) -> list[Attempt]:
    """Return the targets' unconfirmed attempts.

    A job that never started has stopped no predecessors, so its own targets' attempts count too.
    """
    unconfirmed = Attempt.objects.filter(unconfirmed=True)
    if not unconfirmed.exists():
        return []
    jobs = dependency_graph.awaited_by_unstarted(target_ids)
    return _without_restarted(unconfirmed.filter(job__in=jobs))


def _unconfirmed_of_name(owner_id: int, name: str) -> list[Attempt]:
    """Return the unconfirmed attempts of a user's jobs of one name, for `singleton`."""
    attempts = Attempt.objects.filter(job__owner=owner_id, job__name=name, unconfirmed=True)
    return _without_restarted(attempts)


def _without_restarted(attempts: QuerySet[Attempt]) -> list[Attempt]:
    """Leave out the attempts whose tasks have started again, since those have been stopped."""
    later = Attempt.objects.filter(task=OuterRef("task"), pk__gt=OuterRef("pk"))
    remaining = attempts.exclude(Exists(later.exclude(started_at=None)))
    return list(remaining.select_related("job", "task__job").order_by("pk"))


def _unconfirmed_of_same_task(attempt: Attempt) -> list[Attempt]:
    """Return the task's earlier unconfirmed attempts.

    The search ends at the last attempt that started, since that one waited for those before it.
    """
    earlier = Attempt.objects.filter(task=attempt.task, pk__lt=attempt.pk).order_by("-pk")
    unconfirmed = []
    for old in earlier[:MAX_EARLIER_ATTEMPTS]:
        if old.unconfirmed:
            unconfirmed.append(old)
        if old.started_at:
            break
    return unconfirmed


def _seconds_until_cut_off(old: Attempt, config: ClusterConfig) -> float:
    """Return the time until an attempt's nodes count as cut off, and so check for a stop file."""
    now = timezone.now()
    silent_seconds = (now - (old.ended_at or now)).total_seconds()
    if old.cause == "lost":  # Its node had been silent for the grace time before that end.
        silent_seconds += config.site.node_grace_seconds
    return max(CUT_OFF_SECONDS - silent_seconds, 0)
