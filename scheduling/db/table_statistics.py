"""Telling PostgreSQL when the queue has grown.

It samples a table anew only after a tenth of the rows have changed, which a long history puts off.
While it believes that few jobs wait, it joins them pair by pair: minutes for one `squeue`.
"""

from django.db import connection

from scheduling.models import Job, Task

TASK = "scheduling.db.table_statistics.analyse"
GROWTH, FEW_JOBS = 4, 500


def analyse() -> None:
    with connection.cursor() as cursor:
        cursor.execute(f"ANALYZE {Job._meta.db_table}, {Task._meta.db_table}")


class GrowthWatcher:
    def __init__(self) -> None:
        self._least = 0  # Since the last sample, of ours or of the database's own.

    def poll(self, unfinished: int) -> None:
        self._least = min(self._least, unfinished)
        if unfinished > max(FEW_JOBS, GROWTH * self._least) and connection.vendor == "postgresql":
            from django_q.tasks import async_task  # It reads the settings as it is imported.

            self._least = unfinished
            async_task(TASK)
