"""The check that a change of settings passes, whichever way it comes: it brings no contradiction.

Each value's own rules are in its model. This compares the contradictions before and after, so a
site that already has one can still change other things.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db.models import Model

from scheduling.config import validation
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.db.locking import scheduler_lock
from scheduling.models import Limit, ParallelEnvironment, Queue, Resource, Route, Site

MAX_WARNINGS = 10
Row = tuple[type[Model], int]


class Contradiction(RequestError):
    """What the change would have brought about."""

    def __init__(self, *reasons: str) -> None:
        super().__init__(ErrorCode.VALUE, " ".join(reasons).removesuffix("."))
        self.reasons = list(reasons)


def _snapshot() -> dict[Row, list[Any]]:
    """The rows for whose changes a contradiction can be refused, each with its lists."""
    rows: dict[Row, list[Any]] = defaultdict(list)
    for model in (Site, Queue, Limit, ParallelEnvironment, Resource):
        for pk, *values in model._default_manager.values_list():
            rows[model, pk] += values
        for field in model._meta.many_to_many:
            links = model._default_manager.values_list("pk", field.name).order_by(
                f"{field.name}__pk"
            )
            for pk, other in links:
                rows[model, pk].append((field.name, other))
    for pk, *route in Route.objects.order_by("pk").values_list("queue", "destination", "position"):
        rows[Queue, pk].append(route)
    return rows


class Check:
    """Make it before the change and finish it after, all in one turn.

    A site file sets up a whole site, and may be kept and applied for years. With `is_site_file`,
    only a contradiction that leaves jobs no way to run is refused.
    """

    def __init__(self, *, is_site_file: bool = False) -> None:
        self._known = {finding.text for finding in validation.find()}
        self._rows, self._is_site_file = _snapshot(), is_site_file

    def finish(self) -> list[str]:
        """Raises Contradiction, or returns warnings of those that follow from other changes."""
        new = [finding for finding in validation.find() if finding.text not in self._known]
        if not new:
            return []
        changed = {row for row, values in _snapshot().items() if self._rows.get(row) != values}
        kinds = {model for model, _ in changed}

        def is_changed(cause: Model | type[Model]) -> bool:
            return (
                (type(cause), cause.pk) in changed if isinstance(cause, Model) else cause in kinds
            )

        refusable = [finding for finding in new if finding.stops_jobs or not self._is_site_file]
        if reasons := [f.text for f in refusable if any(map(is_changed, f.refuses))]:
            raise Contradiction(*reasons)
        return [finding.text for finding in new[:MAX_WARNINGS]]


@contextmanager
def checked_change(*, is_site_file: bool = False) -> Iterator[list[str]]:
    """The block has the turn, and is undone if it is refused. The list gets the warnings."""
    with scheduler_lock():
        check, warnings = Check(is_site_file=is_site_file), list[str]()
        yield warnings
        warnings += check.finish()
