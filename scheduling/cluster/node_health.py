"""The nodes that an admin should look at, and why."""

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
_BLAMED = re.compile(r"(?:Lost on the node|Could not start on) (\S+): ")


@dataclass
class FailingNode:
    id: int
    name: str
    down: bool
    drained_by_fairway: bool
    note: str
    lost: int
    faults: int
    runs: int
    failures: int
    usual_failure_rate: float  # Of all other nodes.
    unusual: bool


def failing(since: date, until: date) -> list[FailingNode]:
    """Those that are out of service now come first. The tallies must have caught up."""
    tallies = (
        DailyRollup.objects.filter(day__range=(since, until)).exclude(node="").values_list("node")
    )
    ends = {name: counts for name, *counts in tallies.annotate(Sum("runs"), Sum("failures"))}
    all_runs, all_failures = (sum(counts[n] for counts in ends.values()) for n in (0, 1))
    nodes = Node.objects.in_bulk()
    mishaps, found = _mishaps(since, until, nodes), []
    for node in nodes.values():
        runs, failures = ends.get(node.name, (0, 0))
        others = (all_runs - runs, all_failures - failures)
        # An admin who has drained a node knows that it may be off.
        down = not node.connected and (not node.drained or node.is_drained_by_fairway)
        row = FailingNode(
            id=node.pk,
            name=node.name,
            down=down,
            drained_by_fairway=node.is_drained_by_fairway,
            note=node.comment if node.drained else node.last_error if down else "",
            lost=mishaps[node.name, "lost"],
            faults=mishaps[node.name, "node"],
            runs=runs,
            failures=failures,
            usual_failure_rate=others[1] / (others[0] or 1),
            unusual=_is_unusual(runs, failures, *others),
        )
        if down or row.drained_by_fairway or row.lost or row.faults or row.unusual:
            found.append(row)
    return sorted(found, key=lambda n: (not (n.down or n.drained_by_fairway), -n.lost - n.faults))


def _is_unusual(runs: int, failures: int, other_runs: int, other_failures: int) -> bool:
    """Twice the others' rate, and three standard errors above it."""
    if failures < MIN_FAILURES or not other_runs:
        return False
    own, usual = failures / runs, other_failures / other_runs
    pooled = (failures + other_failures) / (runs + other_runs)
    error = math.sqrt(pooled * (1 - pooled) * (1 / runs + 1 / other_runs))
    return own >= 2 * usual and own - usual >= 3 * error


def _mishaps(since: date, until: date, nodes: dict[int, Node]) -> Counter[tuple[str, str]]:
    """By node and cause. Of a parallel job's nodes, only its history says which was at fault."""
    first, last = (datetime.fromtimestamp(midnight(d), UTC) for d in (since, until + timedelta(1)))
    attempts = Attempt.objects.filter(
        Q(cause="lost") | Q(cause="node"), ended_at__gte=first, ended_at__lt=last
    )
    parallel = attempts.filter(placement__1__isnull=False)
    told = Event.objects.filter(job__in=parallel.values("job"), attempt__in=parallel, kind="ended")
    texts, counts = dict(told.values_list("attempt", "text")), Counter[tuple[str, str]]()
    for pk, node, cause in attempts.values_list("pk", "node", "cause"):
        blamed = _BLAMED.match(texts.get(pk, ""))
        counts[blamed[1] if blamed else str(nodes.get(node, "")), cause] += 1
    return counts
