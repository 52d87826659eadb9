"""The check that a change of settings brings no new contradiction, however it is made.

Each value's own rules are in its model, and config/validation.py finds the contradictions. This
module compares them before and after, so a site that already has one can still change other things.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db.models import Model

from scheduling.config import cluster_config, validation
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.db.locking import scheduler_lock
from scheduling.models import Limit, ParallelEnvironment, Queue, Resource, Route, Site

MAX_WARNINGS = 10
Row = tuple[type[Model], int]


class Contradiction(RequestError):
    """A refused change of settings, with the contradictions that it would have caused."""

    def __init__(self, *reasons: str) -> None:
        super().__init__(ErrorCode.VALUE, " ".join(reasons).removesuffix("."))
        self.reasons = list(reasons)


def _snapshot() -> dict[Row, list[Any]]:
    """Return the values and links of the rows whose changes can be refused."""
    rows: dict[Row, list[Any]] = defaultdict(list)
    for model in (Site, Queue, Limit, ParallelEnvironment, Resource):
        for pk, *values in model._default_manager.values_list():
            rows[model, pk] += values
        for field in model._meta.many_to_many:
            links = model._default_manager.values_list("pk", field.name)
            for pk, other in links.order_by(f"{field.name}__pk"):
                rows[model, pk].append((field.name, other))
    for pk, *route in Route.objects.order_by("pk").values_list("queue", "destination", "position"):
        rows[Queue, pk].append(route)
    return rows


class ChangeCheck:
    """Create this before a change and call `finish` after it, all under the scheduler lock.

    A site file sets up a whole site, and may be kept and applied for years. So with `is_site_file`,
    only a contradiction that leaves jobs no way to run is refused.
    """

    def __init__(self, *, is_site_file: bool = False) -> None:
        self._known = {finding.text for finding in validation.find_contradictions()}
        self._rows = _snapshot()
        self._is_site_file = is_site_file

    def finish(self) -> list[str]:
        """Raise `Contradiction` if a changed row caused one. Return other new ones as warnings."""
        new = [
            finding
            for finding in validation.find_contradictions()
            if finding.text not in self._known
        ]
        if not new:
            return []
        changed = {row for row, values in _snapshot().items() if self._rows.get(row) != values}
        changed_models = {model for model, _ in changed}

        def is_changed(cause: Model | type[Model]) -> bool:
            if isinstance(cause, Model):
                return (type(cause), cause.pk) in changed
            return cause in changed_models

        refusable = [finding for finding in new if finding.stops_jobs or not self._is_site_file]
        if reasons := [f.text for f in refusable if any(map(is_changed, f.refuses))]:
            raise Contradiction(*reasons)
        return [finding.text for finding in new[:MAX_WARNINGS]]


@contextmanager
def checked_change(*, is_site_file: bool = False) -> Iterator[list[str]]:
    """Run a change under the scheduler lock, and undo it if it brings a contradiction.

    The yielded list is filled with the warnings when the block ends.
    """
    cluster_config.current()  # A process that has no config yet reads it without the lock.
    with scheduler_lock():
        check = ChangeCheck(is_site_file=is_site_file)
        warnings: list[str] = []
        yield warnings
        warnings += check.finish()
