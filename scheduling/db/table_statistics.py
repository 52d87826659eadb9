"""Refreshing PostgreSQL's table statistics when the number of unfinished jobs has grown.

PostgreSQL samples a table again only after a tenth of its rows have changed, which a long history
delays. While its statistics show few waiting jobs it joins them in nested loops, and one `squeue`
can take minutes.
"""

from django.db import connection

from scheduling.models import Dependency, Job, Task

TASK = "scheduling.db.table_statistics.analyse"
GROWTH_FACTOR = 4
MIN_JOBS = 500  # With no more unfinished jobs than this, any query plan is fast enough.


def analyse() -> None:
    """Have PostgreSQL sample the tables that grow with the backlog. This is a django-q2 task."""
    with connection.cursor() as cursor:
        tables = ", ".join(model._meta.db_table for model in (Job, Task, Dependency))
        cursor.execute(f"ANALYZE {tables}")


class GrowthWatcher:
    """Queues `analyse` whenever the unfinished jobs and dependencies grow by `GROWTH_FACTOR`."""

    def __init__(self) -> None:
        # The lowest count since the last `analyse`. PostgreSQL may have taken its own sample then.
        self._min_unfinished = 0

    def poll(self, unfinished: int) -> None:
        self._min_unfinished = min(self._min_unfinished, unfinished)
        has_grown = unfinished > max(MIN_JOBS, GROWTH_FACTOR * self._min_unfinished)
        if has_grown and connection.vendor == "postgresql":
            from django_q.tasks import async_task  # It reads the settings as it is imported.

            self._min_unfinished = unfinished
            async_task(TASK)
