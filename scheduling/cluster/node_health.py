"""Finding the nodes that need an admin's attention: down, losing jobs or failing many."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from django.db.models import Q, Sum

from nodes.models import Node
from scheduling.accounting.days import midnight
from scheduling.models import Attempt, DailyRollup, Event

MIN_FAILURES = 5
_NODE_AT_FAULT = re.compile(r"(?:Lost on the node|Could not start on) (\S+): ")


@dataclass
class FailingNode:
    """A node that needs attention, with its figures for the period."""

    id: int
    name: str
    down: bool
    drained_by_fairway: bool
    note: str
    lost: int  # Attempts that were lost on it.
    faults: int  # Attempts that could not start because of it.
    runs: int
    failures: int
    usual_failure_rate: float  # Of all other nodes.
    unusual: bool  # Its failure rate is far above the usual one.


def failing_nodes(since: date, until: date) -> list[FailingNode]:
    """Return the nodes that need attention, starting with those that are out of service now.

    The caller must first bring the daily rollups up to date.
    """
    rollups = DailyRollup.objects.filter(day__range=(since, until)).exclude(node="")
    totals = rollups.values_list("node").annotate(Sum("runs"), Sum("failures"))
    counts = {name: (runs, failures) for name, runs, failures in totals}
    all_runs = sum(runs for runs, _ in counts.values())
    all_failures = sum(failures for _, failures in counts.values())
    nodes = Node.objects.in_bulk()
    node_failures = _count_node_failures(since, until, nodes)
    rows = []
    for node in nodes.values():
        runs, failures = counts.get(node.name, (0, 0))
        other_runs = all_runs - runs
        other_failures = all_failures - failures
        # An admin who has drained a node knows that it may be off.
        down = not node.connected and (not node.drained or node.is_drained_by_fairway)
        row = FailingNode(
            id=node.pk,
            name=node.name,
            down=down,
            drained_by_fairway=node.is_drained_by_fairway,
            note=node.comment if node.drained else node.last_error if down else "",
            lost=node_failures[node.name, "lost"],
            faults=node_failures[node.name, "node"],
            runs=runs,
            failures=failures,
            usual_failure_rate=other_failures / (other_runs or 1),
            unusual=_fails_unusually_often(runs, failures, other_runs, other_failures),
        )
        if down or row.drained_by_fairway or row.lost or row.faults or row.unusual:
            rows.append(row)
    return sorted(rows, key=lambda n: (not (n.down or n.drained_by_fairway), -n.lost - n.faults))


def _fails_unusually_often(runs: int, failures: int, other_runs: int, other_failures: int) -> bool:
    """Return whether a failure rate is twice the other nodes', and three standard errors above."""
    if failures < MIN_FAILURES or not other_runs:
        return False
    own, usual = failures / runs, other_failures / other_runs
    pooled = (failures + other_failures) / (runs + other_runs)
    error = math.sqrt(pooled * (1 - pooled) * (1 / runs + 1 / other_runs))
    return own >= 2 * usual and own - usual >= 3 * error


def _count_node_failures(
    since: date, until: date, nodes: dict[int, Node]
) -> Counter[tuple[str, str]]:
    """Count the attempts that a node lost or could not start, by node name and cause.

    For a job on several nodes, only the text of its event names the node at fault.
    """
    start = datetime.fromtimestamp(midnight(since), UTC)
    end = datetime.fromtimestamp(midnight(until + timedelta(days=1)), UTC)
    attempts = Attempt.objects.filter(
        Q(cause="lost") | Q(cause="node"), ended_at__gte=start, ended_at__lt=end
    )
    parallel = attempts.filter(placement__1__isnull=False)
    ends = Event.objects.filter(job__in=parallel.values("job"), attempt__in=parallel, kind="ended")
    texts = dict(ends.values_list("attempt", "text"))
    counts = Counter[tuple[str, str]]()
    for attempt_id, node_id, cause in attempts.values_list("pk", "node", "cause"):
        named = _NODE_AT_FAULT.match(texts.get(attempt_id, ""))
        node_name = named[1] if named else str(nodes.get(node_id, ""))
        counts[node_name, cause] += 1
    return counts
