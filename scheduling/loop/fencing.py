"""Which attempts that were given up may still be running, so that a new one must wait for them.

They are the earlier attempts of its own task, and those of the jobs that it depends on. The new
attempt's first node stops them through the shared files (nodes/agent/job/fencing.py). If their own
nodes report their end first, it is told to proceed.
"""

from collections.abc import Iterable
from functools import lru_cache

from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from nodes.agent.protocol import QUIET_SECONDS, Predecessor
from scheduling.config.cluster_config import ClusterConfig
from scheduling.db.prepared_queries import prepared
from scheduling.execution import launch_requests
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt, Dependency, Job

MAX_CACHED = 1024


class Fencing:
    def __init__(self, node_manager: NodeManager) -> None:
        self.node_manager = node_manager
        self._waiting: dict[int, tuple[int, list[Attempt]]] = {}  # By attempt, with its first node.
        self._stopped: set[int] = set()  # Those that an attempt has waited for, and then started.
        # Each task of an array would otherwise read all the attempts of the array before it.
        self._left_by_job = lru_cache(MAX_CACHED)(_left_by_job)
        self._left_by_name = lru_cache(MAX_CACHED)(_left_by_name)
        self._awaited: dict[int, list[tuple[str, int | None]]] = {}

    def read_dependencies(self, job_ids: Iterable[int]) -> None:
        """Call with the jobs whose orders are about to be written."""
        self._awaited = {}
        for job_id, kind, target in _dependencies(list(job_ids)):
            self._awaited.setdefault(job_id, []).append((kind, target))

    def predecessors(
        self, attempt: Attempt, node_id: int, config: ClusterConfig
    ) -> list[Predecessor]:
        """For the order that starts the attempt on that node."""
        if node_id != attempt.node_ids[0]:
            return []
        found = {old.pk: old for old in self._left_before(attempt.job)}
        if attempt.task.runs > 1:
            found.update((old.pk, old) for old in _unconfirmed_before(attempt))
        earlier = [old for old in found.values() if self._positions(old, config)]
        if earlier and config.nodes[node_id].shared_files:
            self._waiting[attempt.pk] = node_id, earlier
        return [
            Predecessor(
                account=old.job.account,
                allow_system_account=old.job.owner_id == config.site.operator_id,
                paths=launch_requests.paths_of(old, config),
                token=launch_requests.stop_token(old, config),
                positions=self._positions(old, config),
                quiet_seconds_left=_quiet_seconds_left(old, config),
            )
            for old in earlier
        ]

    def _left_before(self, job: Job) -> list[Attempt]:
        """The unconfirmed attempts of the jobs whose end it has waited for."""
        found = [*self._left_by_job(job.id)] if job.spec.array_in_order else []
        for kind, target in self._awaited.get(job.id, ()):
            if kind == "singleton":
                found += self._left_by_name(job.owner_id, job.name)
            elif target and kind != "after":
                found += self._left_by_job(target)
        return [old for old in found if old.pk not in self._stopped]

    def note_unconfirmed(self) -> None:
        """Call when an attempt has been ended without word from one of its nodes."""
        self._left_by_job.cache_clear()
        self._left_by_name.cache_clear()

    def note_start(self, attempt_id: int) -> None:
        """Its predecessors have been stopped, so their other dependants need not wait."""
        if waiting := self._waiting.pop(attempt_id, None):
            self._stopped.update(old.pk for old in waiting[1])

    def release(self, config: ClusterConfig) -> None:
        """Call when a node has said which attempts it no longer has."""
        for pk, (node_id, earlier) in list(self._waiting.items()):
            if not any(self._positions(old, config) for old in earlier):
                self.node_manager.send_to_node(node_id, {"type": "proceed", "attempt": pk})
                self.forget(pk)

    def forget(self, attempt_id: int) -> None:
        self._waiting.pop(attempt_id, None)

    def _positions(self, old: Attempt, config: ClusterConfig) -> list[int]:
        """Those of its nodes on which it may still be writing to users' files."""
        found = []
        for position, pk in enumerate(old.node_ids):
            node, contact = config.nodes.get(pk), self.node_manager.contacts.get(pk)
            may_run = not contact or not contact.incarnation or old.pk in contact.strays
            if may_run and (not node or node.shared_files):
                found.append(position)
        return found


@prepared
def _dependencies(job_ids: list[int]) -> QuerySet[Dependency, tuple[int, str, int | None]]:
    return Dependency.objects.filter(job__in=job_ids).values_list("job", "kind", "target")


@prepared
def _unconfirmed_of(job_ids: list[int]) -> QuerySet[Attempt, tuple[int]]:
    return Attempt.objects.filter(job__in=job_ids, unconfirmed=True).values_list("pk")


@prepared
def _awaited_by_unstarted(job_ids: list[int]) -> QuerySet[Dependency, tuple[int | None]]:
    return Dependency.objects.filter(job__in=job_ids, job__started_at=None).values_list("target")


def _left_by_job(job_id: int) -> list[Attempt]:
    """A job that never started has stopped nothing, so those that it depended on count too."""
    jobs, latest = {job_id}, {job_id}
    while latest := {target for (target,) in _awaited_by_unstarted([*latest]) if target} - jobs:
        jobs |= latest
    ids = [pk for (pk,) in _unconfirmed_of([*jobs])]
    return _not_run_again(Attempt.objects.filter(pk__in=ids)) if ids else []


def _left_by_name(owner_id: int, name: str) -> list[Attempt]:
    found = Attempt.objects.filter(job__owner=owner_id, job__name=name, unconfirmed=True)
    return _not_run_again(found)


def _not_run_again(attempts: QuerySet[Attempt]) -> list[Attempt]:
    later = Attempt.objects.filter(task=OuterRef("task"), pk__gt=OuterRef("pk"))
    found = attempts.exclude(Exists(later.exclude(started_at=None)))
    return list(found.select_related("job", "task__job").order_by("pk"))


def _unconfirmed_before(attempt: Attempt) -> list[Attempt]:
    """Back to the last that started, since that one has waited for those before it."""
    found = []
    for old in Attempt.objects.filter(task=attempt.task, pk__lt=attempt.pk).order_by("-pk")[:100]:
        found += [old] * old.unconfirmed
        if old.started_at:
            break
    return found


def _quiet_seconds_left(old: Attempt, config: ClusterConfig) -> float:
    """Until its nodes have been without word for so long that they look for an order to stop."""
    silent = (timezone.now() - (old.ended_at or timezone.now())).total_seconds()
    silent += config.site.node_grace_seconds * (old.cause == "lost")
    return max(QUIET_SECONDS - silent, 0)
