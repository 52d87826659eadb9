"""The live rows of the database and their changes, read in plain SQL and not by Fairway's code."""

import json
from collections import defaultdict, namedtuple
from functools import lru_cache

from django.db import connection

from scheduling.indices import IndexSet

JobRow = namedtuple(
    "JobRow",
    "is_live id owner_id project_id state task_count completed_count failed_count cancelled_count"
    " core_seconds exit_status array_limit walltime_seconds ncpus het_size het_offset qos",
)
TaskRow = namedtuple("TaskRow", "is_live id job_id indices state holds blocked cause")
AttemptRow = namedtuple(
    "AttemptRow",
    "is_live id job_id task_id queue placement ncpus ngpus walltime_seconds reservation preempted"
    " stop_cause cause exit_code signal unconfirmed lost_by_site running_seconds charged_so_far"
    " charge_factor"
    " billing",
)


def query(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.cursor.fetchall()


@lru_cache(maxsize=4096)
def indices_of(task_indices):
    return tuple(IndexSet.parse(task_indices))


@lru_cache(maxsize=4096)
def parts_of(placement):
    """Return an attempt's part on each of its nodes."""
    return json.loads(placement)


def _read(row_type, table, *conditions):
    """Return the rows that meet any of the conditions, by id and in order."""
    columns = ", ".join(row_type._fields[1:]).replace("placement", "CAST(placement AS text)")
    select = f"SELECT ended_at IS NULL, {columns} FROM scheduling_{table} WHERE "
    rows = query(" UNION ALL ".join(select + condition for condition in conditions))
    return dict(sorted({row[1]: row_type._make(row) for row in rows}.items()))


def _among(ids, column="id"):
    return f"{column} IN ({', '.join(map(str, ids)) or 'NULL'})"


class Snapshot:
    """The unfinished jobs, tasks and attempts by id, and what has changed since the last one."""

    def __init__(self):
        self.jobs = {}
        self.tasks = {}
        self.attempts = {}
        self.changed_jobs = {}  # By id. A job has also changed if one of its rows has.
        self.changed_tasks = []
        self.changed_attempts = []
        self.new_attempts = []
        self.resumed_attempts = []  # Those that have their cores back after a preemption.
        self.all_tasks = defaultdict(list)  # For each changed job, even its finished tasks.
        self._last_ids = {"job": 0, "task": 0, "attempt": 0}

    def read_next(self):
        new = Snapshot()
        jobs = new._read_table(JobRow, "job", self.jobs, self._last_ids)
        tasks = new._read_table(TaskRow, "task", self.tasks, self._last_ids)
        attempts = new._read_table(AttemptRow, "attempt", self.attempts, self._last_ids)
        new.jobs, new.tasks, new.attempts = map(_live, (jobs, tasks, attempts))
        new.changed_tasks = _changed(tasks, self.tasks)
        new.changed_attempts = _changed(attempts, self.attempts)
        for attempt in new.changed_attempts:
            if attempt.id not in self.attempts:
                new.new_attempts.append(attempt)
            elif attempt.is_live and self.attempts[attempt.id].preempted and not attempt.preempted:
                new.resumed_attempts.append(attempt)

        job_ids = {job.id for job in _changed(jobs, self.jobs)}
        job_ids.update(row.job_id for row in (*new.changed_tasks, *new.changed_attempts))
        if unread := job_ids - jobs.keys():
            jobs |= _read(JobRow, "job", _among(unread))
        new.changed_jobs = {job_id: jobs[job_id] for job_id in sorted(job_ids)}
        for task in _read(TaskRow, "task", _among(job_ids, "job_id")).values():
            new.all_tasks[task.job_id].append(task)
        return new

    def _read_table(self, row_type, table, live_before, last_ids):
        """Read the rows that are live, that were live in the last snapshot, or that are new."""
        rows = _read(row_type, table, "ended_at IS NULL")
        ended = _among(live_before.keys() - rows.keys())
        rows |= _read(row_type, table, ended, f"id > {last_ids[table]} AND ended_at IS NOT NULL")
        if lost := live_before.keys() - rows.keys():
            raise AssertionError(f"these rows have gone from the table of {table}s: {lost}")
        self._last_ids[table] = max(last_ids[table], *rows, 0)
        return rows


def _live(rows):
    return {pk: row for pk, row in rows.items() if row.is_live}


def _changed(rows, before):
    return [row for pk, row in rows.items() if row != before.get(pk)]
