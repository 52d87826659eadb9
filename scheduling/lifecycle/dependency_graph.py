"""Following dependencies from job to job.

The database does the walking, in one recursive query, since a chain may be 100,000 jobs long.
"""

from collections.abc import Collection

from django.db.models import QuerySet
from django.db.models.expressions import RawSQL

from scheduling.models import Dependency, Job


def awaited_by_unfinished(job_ids: Collection[int]) -> QuerySet[Job]:
    """Return these jobs and all that they wait for, directly or through other unfinished jobs."""
    return _reachable(job_ids, "ended_at")


def awaited_by_unstarted(job_ids: Collection[int]) -> QuerySet[Job]:
    """Return these jobs and the targets of those that never started, and so on for the targets."""
    return _reachable(job_ids, "started_at")


def _reachable(job_ids: Collection[int], empty_column: str) -> QuerySet[Job]:
    """Follow the dependencies of each job that has no value in the column."""
    if not job_ids:
        return Job.objects.none()
    jobs, dependencies = Job._meta.db_table, Dependency._meta.db_table
    # With a subquery and no join, neither database can choose to scan the jobs at every step.
    sql = f"""
        WITH RECURSIVE reached(id) AS (
            SELECT id FROM {jobs} WHERE id IN ({", ".join(map("{:d}".format, job_ids))})
            UNION
            SELECT link.target_id FROM reached JOIN {dependencies} link ON link.job_id = reached.id
            WHERE link.target_id IS NOT NULL
            AND (SELECT {empty_column} FROM {jobs} job WHERE job.id = reached.id) IS NULL
        ) SELECT id FROM reached"""
    return Job.objects.filter(id__in=RawSQL(sql, []))
