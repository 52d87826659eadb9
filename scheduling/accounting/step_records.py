"""Checking and storing the records of steps, and reading them for many attempts at once.

A record comes from a process of the job's owner, so one that is malformed is simply left out.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, NamedTuple

import pydantic
from django.db.models import Count, QuerySet, Sum

from nodes.agent.protocol import Message
from scheduling.core.errors import printable
from scheduling.indices import IndexSet
from scheduling.models import Attempt, Step

STEPS_PER_QUERY = 1000
_FEW_STEPS = 5  # The steps of attempts with no more than this are read in one query.
_Small = Annotated[int, pydantic.Field(ge=0, lt=2**8)]
_Count = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
_Large = Annotated[int, pydantic.Field(ge=0, lt=2**62)]
_Seconds = Annotated[float, pydantic.Field(ge=0, lt=2**36)]


class _Record(pydantic.BaseModel, defer_build=True):
    """What portal/client/steps sends of a step, with the times that the shepherd adds."""

    number: _Count
    nodes: Annotated[str, pydantic.Field(pattern=r"^[0-9,-]+$")]
    ntasks: Annotated[_Count, pydantic.Field(gt=0)]
    ncpus: _Count
    ngpus: _Count
    mem_bytes: _Large
    time_limit_seconds: _Count | None
    started_at: _Seconds
    ended_at: _Seconds | None
    cause: Annotated[str, pydantic.Field(pattern=r"^[a-z]{0,16}$")] = ""
    exit_code: _Small = 0
    signal: _Small = 0
    cpu_seconds: _Seconds = 0
    min_cpu_seconds: _Seconds = 0
    max_rss_bytes: _Large = 0
    max_rss_rank: _Count = 0
    max_rss_node: _Count = 0
    total_rss_bytes: _Large = 0
    max_vmem_bytes: _Large = 0
    total_vmem_bytes: _Large = 0


def read(attempt: Attempt, record: Message, now: datetime) -> Step | None:
    """Return the unsaved step that a record describes, or None if it is malformed."""
    try:
        fields = _Record.model_validate(record).model_dump()
        nodes = IndexSet.parse(fields["nodes"])
    except ValueError:
        return None
    if not nodes or max(nodes.last, fields["max_rss_node"]) >= len(attempt.placement):
        return None
    earliest = attempt.dispatched_at  # The node's clock may be wrong.
    for name in ("started_at", "ended_at"):
        if fields[name] is not None:
            moment = min(datetime.fromtimestamp(fields[name], UTC), now)
            fields[name] = earliest = max(earliest, moment)
    return Step(attempt_id=attempt.pk, name=printable(str(record.get("name")))[:64], **fields)


@cache
def _changing_fields() -> list[str]:
    return sorted(_Record.model_fields.keys() - {"number"})


def store(steps: Sequence[Step]) -> None:
    """Save steps. Reports may be repeated and overtake each other, but an end is never undone."""
    latest: dict[tuple[int, int], Step] = {}
    for step in steps:
        key = (step.attempt_id, step.number)
        if step.ended_at or key not in latest or not latest[key].ended_at:
            latest[key] = step
    if running := [key for key, step in latest.items() if not step.ended_at]:
        attempt_ids, numbers = map(set, zip(*running, strict=True))
        stored = Step.objects.filter(attempt__in=attempt_ids, number__in=numbers)
        ended = stored.exclude(ended_at=None).values_list("attempt", "number")
        for key in set(running).intersection(ended):
            del latest[key]
    if latest:
        Step.objects.bulk_create(
            latest.values(),
            update_conflicts=True,
            unique_fields=["attempt", "number"],
            update_fields=_changing_fields(),
        )


class Totals(NamedTuple):
    """The number of an attempt's steps, and their CPU time."""

    steps: int = 0
    cpu_seconds: float = 0


class StepsOfAttempts:
    """The steps of some attempts, which may have thousands each."""

    def __init__(self, attempts: Sequence[Attempt], *, only_running: bool = False) -> None:
        steps = Step.objects.filter(attempt__in=[attempt.pk for attempt in attempts])
        sums = steps.values_list("attempt").annotate(Count("id"), Sum("cpu_seconds"))
        self._totals = {attempt_id: Totals(*figures) for attempt_id, *figures in sums}
        self._steps: QuerySet[Step] = Step.objects.order_by("number")
        if only_running:
            self._steps = self._steps.filter(ended_at=None)
        self._few = defaultdict[int, list[Step]](list)
        few = [pk for pk, totals in self._totals.items() if totals.steps <= _FEW_STEPS]
        for step in self._steps.filter(attempt__in=few):
            self._few[step.attempt_id].append(step)

    def totals(self, attempt: Attempt) -> Totals:
        return self._totals.get(attempt.pk, Totals())

    def of(self, attempt: Attempt) -> Iterator[Step]:
        """Yield an attempt's steps in order. No cursor is left open meanwhile."""
        is_few = self.totals(attempt).steps <= _FEW_STEPS
        own = self._steps.filter(attempt=attempt.pk)
        steps = self._few.get(attempt.pk, []) if is_few else list(own[:STEPS_PER_QUERY])
        while steps:
            for step in steps:
                step.attempt = attempt
                yield step
            has_more = len(steps) == STEPS_PER_QUERY
            steps = list(own.filter(number__gt=step.number)[:STEPS_PER_QUERY]) if has_more else []
