"""Reads and writes the dependencies that are about to change.

A dependency on a large array whose tasks end out of order can have tens of thousands of ranges,
which are too many to parse and format again at each end. Such a row stays in memory, and is written
only when its status changes. Nothing is lost with it, since a new leader reads the array's tasks.
"""

from collections.abc import Iterable

from django.db.models import QuerySet

from scheduling.db.bulk_upsert import write
from scheduling.db.prepared_queries import prepared
from scheduling.lifecycle import dependency_rules as rules
from scheduling.loop.dependencies.index import count_ranges
from scheduling.models import Dependency

KEEP_FROM_RANGES = 200
MAX_KEPT_ROWS = 20  # For each user.


class RowStore:
    """The rows of one user's dependencies."""

    def __init__(self) -> None:
        self._kept: dict[int, Dependency] = {}  # By id. They are newer than the stored rows.

    def read(self, ids: list[int]) -> list[Dependency]:
        kept = [self._kept[pk] for pk in ids if pk in self._kept]
        return kept + with_ids([pk for pk in ids if pk not in self._kept])

    def save(self, changed: Iterable[tuple[Dependency, str]]) -> None:
        """Write or keep dependencies that have changed. Each comes with its former status."""
        just_read = []
        for dependency, old_status in changed:
            was_kept = self._kept.pop(dependency.pk, None) is not None
            is_large = was_kept or count_ranges(dependency) >= KEEP_FROM_RANGES
            if is_large and dependency.unsettled and len(self._kept) < MAX_KEPT_ROWS:
                self._kept[dependency.pk] = dependency
                if rules.status(dependency) == old_status:
                    continue
            if was_kept:  # A user may have deleted its row since, which `write` would bring back.
                row = Dependency.objects.filter(pk=dependency.pk)
                row.update(unsettled=dependency.unsettled, contrary=dependency.contrary)
            else:
                just_read.append(dependency)
        write(just_read)

    def forget(self, job_id: int) -> None:
        """Drop what is kept of a job's dependencies."""
        self._kept = {pk: each for pk, each in self._kept.items() if each.job_id != job_id}


@prepared
def with_ids(ids: list[int]) -> QuerySet[Dependency]:
    return Dependency.objects.filter(id__in=ids).order_by("id")
