"""Loads nodes with what is running on them, for sinfo, pbsnodes, qhost and `qstat -f`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from nodes.models import Node
from portal.commands.common.listing import MAX_IDS_PER_QUERY
from scheduling.cluster import occupancy
from scheduling.core.errors import printable
from scheduling.models import Attempt

# All that the node listings show of an attempt. Any other column would cost a query per attempt.
_ATTEMPT_COLUMNS = (
    *("placement", "queue", "ncpus", "dispatched_at"),
    *("task__indices", "task__state", "task__holds", "task__blocked"),
    *("job__array", "job__name", "job__account"),
)


@dataclass
class NodeUsage:
    """A node, and how much of it jobs are using."""

    node: Node
    used: Counter[str]  # By resource: "cpus", "mem", "gpus".
    _attempts_by_node: Callable[[], dict[int, list[Attempt]]]

    @property
    def attempts(self) -> list[Attempt]:
        """The node's open attempts. They are read when first needed, for all nodes at once."""
        return self._attempts_by_node()[self.node.pk]

    @property
    def cpus(self) -> int:
        return self.node.schedulable_cpus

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
    if 0 < len(names) <= MAX_IDS_PER_QUERY:
        names = [*map(printable, names)]
        nodes = nodes.filter(name__in=names)
        attempts = occupancy.open_attempts(names)

    @cache
    def attempts_by_node() -> dict[int, list[Attempt]]:
        by_node = defaultdict(list)
        # This is true of every open attempt, but it lets the database use the index of live tasks.
        live = attempts.filter(task__ended_at=None)
        for attempt in live.select_related("task", "job").only(*_ATTEMPT_COLUMNS).order_by("id"):
            attempt.task.job = attempt.job
            attempt.task.attempt = attempt
            for node_id in attempt.node_ids:
                by_node[node_id].append(attempt)
        return by_node

    used = occupancy.used_by_node(attempts)
    return {node.pk: NodeUsage(node, used[node.pk], attempts_by_node) for node in nodes}
