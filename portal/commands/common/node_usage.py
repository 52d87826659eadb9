"""Loads nodes with what is running on them, for sinfo, pbsnodes, qhost and `qstat -f`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from django.db.models import QuerySet

from nodes.models import Node
from portal.commands.common import chunks
from portal.server import served_request
from scheduling.cluster import occupancy
from scheduling.core import gpu_types
from scheduling.core.errors import printable
from scheduling.core.states import ACTIVE
from scheduling.models import Attempt

MAX_NAMES_PER_QUERY = 10_000
# All that the node listings show of an attempt. Any other column would cost a query per attempt.
_ATTEMPT_COLUMNS = (
    *("placement", "queue", "ncpus", "dispatched_at"),
    *("task__indices", "task__state", "task__holds", "task__blocked"),
    *("job__array", "job__name", "job__account"),
)


class _Summary(NamedTuple):
    """What runs on one node."""

    attempt_ids: list[int]
    slots_by_queue: Counter[str]


class _AttemptLoader:
    """Reads the nodes' open attempts when they are first needed, a chunk of them at a time.

    A chunk is for consecutive nodes of `node_ids`, so a listing should go through them in order.
    """

    def __init__(self, attempts: QuerySet[Attempt], node_ids: list[int]) -> None:
        self._attempts = attempts
        self._node_ids = node_ids
        self._chunk: dict[int, list[Attempt]] = {}

    @cached_property
    def summaries(self) -> defaultdict[int, _Summary]:
        by_node = defaultdict[int, _Summary](lambda: _Summary([], Counter()))
        rows = self._attempts.values_list("id", "placement", "queue", "ncpus")
        for attempt_id, placement, queue, ncpus in rows.iterator():
            for part in placement:
                by_node[part["node"]].attempt_ids.append(attempt_id)
                by_node[part["node"]].slots_by_queue[queue] += ncpus
        return by_node

    def of_node(self, node_id: int) -> list[Attempt]:
        if node_id not in self._chunk:
            self._read_chunk(self._node_ids[self._node_ids.index(node_id) :])
        return self._chunk[node_id]

    def _read_chunk(self, node_ids: list[int]) -> None:
        wanted: set[int] = set()
        covered = []
        for node_id in node_ids:
            wanted.update(self.summaries[node_id].attempt_ids)
            covered.append(node_id)
            if len(wanted) >= chunks.ROWS:
                break
        if self._chunk:
            served_request.between_chunks()
        attempts = Attempt.objects.select_related("task", "job").only(*_ATTEMPT_COLUMNS)
        by_id = {attempt.pk: attempt for attempt in attempts.filter(id__in=wanted)}
        for attempt in by_id.values():
            attempt.task.job = attempt.job
            attempt.task.attempt = attempt
        self._chunk = {}
        for node_id in covered:
            ids = sorted(self.summaries[node_id].attempt_ids)
            # An attempt may have ended since the summaries were read.
            found = (by_id[attempt_id] for attempt_id in ids if attempt_id in by_id)
            self._chunk[node_id] = [attempt for attempt in found if attempt.task.state in ACTIVE]


@dataclass
class NodeUsage:
    """A node, and how much of it jobs are using."""

    node: Node
    used: Counter[str]  # By resource: "cpus", "mem", "gpus".
    _loader: _AttemptLoader

    @property
    def attempts(self) -> list[Attempt]:
        """The node's open attempts."""
        return self._loader.of_node(self.node.pk)

    def slots(self, queue: str) -> int:
        """Return the cores of the jobs that run on this node and in this queue."""
        return self._loader.summaries[self.node.pk].slots_by_queue[queue]

    @property
    def cpus(self) -> int:
        return self.node.schedulable_cpus

    @property
    def topology(self) -> tuple[int, int, int]:
        """Its sockets, the cores of each and their threads. Until it reports, a CPU is a socket."""
        return self.node.topology or (self.cpus, 1, 1)

    @property
    def gpus_by_type(self) -> dict[str, tuple[int, int]]:
        """For each type of GPU, how many the node has and how many of those jobs hold."""
        counts = self.node.gpus_by_type
        return {
            name: (count, self.used[gpu_types.PREFIX + name if len(counts) > 1 else "gpus"])
            for name, count in counts.items()
        }

    @property
    def mem_bytes(self) -> int:
        return self.node.total_mem_bytes or 0

    @property
    def load(self) -> float | None:
        return self.node.facts.get("load") if self.node.connected else None


def load_nodes(names: Sequence[str] = ()) -> dict[int, NodeUsage]:
    """Return the named nodes by id. With no names, or too many for one query, return all."""
    nodes = Node.objects.exclude(cpus=0)
    attempts = occupancy.open_attempts()
    if 0 < len(names) <= MAX_NAMES_PER_QUERY:
        names = [*map(printable, names)]
        nodes = nodes.filter(name__in=names)
        attempts = occupancy.open_attempts(names)
    position = {name: number for number, name in enumerate(dict.fromkeys(names))}
    in_order = sorted(nodes, key=lambda node: position.get(node.name, len(position)))
    loader = _AttemptLoader(attempts, [node.pk for node in in_order])
    used = occupancy.used_by_node(attempts)
    return {node.pk: NodeUsage(node, used[node.pk], loader) for node in nodes}
