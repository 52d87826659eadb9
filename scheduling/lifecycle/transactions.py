"""The transaction in which a request changes jobs, and the inbox that passes that to the loop."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from nodes.agent.protocol import Message
from scheduling.config import cluster_config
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
        changes = JobChangeSet(scheduler_state, config, actor)
        lock_holds.name_jobs(changes.jobs)
        yield changes
        if changes.jobs:
            changes.save()
            rows = [Inbox(job_id=job_id) for job_id in changes.jobs]
            rows += [
                Inbox(job_id=job_id, order=message) for job_id, message in changes.agent_messages
            ]
            write(rows)
            notify.wake_scheduler()


def empty_inbox() -> list[tuple[int, Message | None]]:
    """Remove and return the inbox's rows, oldest first. The loop calls this under the lock.

    Each row has the id of a job that was changed, and may have a message for the job's agents.
    """
    table = Inbox._meta.db_table
    columns = 'id, job_id, "order"'
    if prepared_queries.on_postgresql():
        rows = prepared_queries.run(f"DELETE FROM {table} RETURNING {columns}")
    elif rows := prepared_queries.run(f"SELECT {columns} FROM {table}"):
        prepared_queries.run(f"DELETE FROM {table}")  # SQLite has RETURNING only from 3.35 on.
    return [(job_id, message and json.loads(message)) for _, job_id, message in sorted(rows)]
