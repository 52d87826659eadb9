"""The transaction in which a request changes jobs, and the inbox that passes that to the loop."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from nodes.agent.protocol import Message
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.db import lock_holds, notify, prepared_queries
from scheduling.db.bulk_upsert import write
from scheduling.db.locking import scheduler_lock
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.models import Inbox


@contextmanager
def job_transaction(actor: Actor) -> Iterator[JobChangeSet]:
    """Yield a change set under the scheduler lock, for a change made outside the loop.

    At the end of the block the changes are saved and the loop is woken. An exception saves nothing.
    """
    with scheduler_lock() as scheduler_state:
        config = cluster_config.current(scheduler_state.settings_version)
        if actor.user and actor.user.pk in config.disabled:  # Since their request began.
            raise RequestError(ErrorCode.PERMISSION, f"{actor.user} is disabled; ask an admin")
        changes = JobChangeSet(scheduler_state, config, actor)
        lock_holds.name_jobs(changes.jobs)
        yield changes
        if changes.jobs:
            changes.save()
            write(_inbox_rows(changes))
            notify.wake_scheduler()


def _inbox_rows(changes: JobChangeSet) -> list[Inbox]:
    task_ids: dict[int, list[int]] = {
        job.id: [] for job in changes.jobs.values() if job.is_partly_loaded
    }
    for task in changes.changed_tasks() if task_ids else ():
        if task.job_id in task_ids:
            task_ids[task.job_id].append(task.pk)
    rows = [Inbox(job_id=job_id, task_ids=task_ids.get(job_id)) for job_id in changes.jobs]
    for job_id, message in changes.agent_messages:
        rows.append(Inbox(job_id=job_id, task_ids=[], order=message))
    return rows


class Notice(NamedTuple):
    """A row of the inbox: a job has been changed, or has a message for its agents."""

    job_id: int
    task_ids: list[int] | None  # The task rows that have changed. None if any may have.
    message: Message | None


def empty_inbox() -> list[Notice]:
    """Remove and return the inbox's rows, oldest first. The loop calls this under the lock."""
    table = Inbox._meta.db_table
    columns = 'id, job_id, task_ids, "order"'
    if prepared_queries.on_postgresql():
        rows = prepared_queries.run(f"DELETE FROM {table} RETURNING {columns}")
    elif rows := prepared_queries.run(f"SELECT {columns} FROM {table}"):
        prepared_queries.run(f"DELETE FROM {table}")  # SQLite has RETURNING only from 3.35 on.
    return [
        Notice(job_id, task_ids and json.loads(task_ids), message and json.loads(message))
        for _, job_id, task_ids, message in sorted(rows)
    ]
