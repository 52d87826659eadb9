"""A user's change to jobs as one transaction, and the inbox that tells the loop of it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from nodes.agent.protocol import Message
from scheduling.config import cluster_config
from scheduling.db import notify, prepared_queries
from scheduling.db.bulk_upsert import write
from scheduling.db.locking import scheduler_lock
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.models import Inbox


@contextmanager
def job_transaction(actor: Actor) -> Iterator[JobChangeSet]:
    """A user's change: saved whole at the end of the block, and made known to the loop."""
    with scheduler_lock() as scheduler_state:
        changes = JobChangeSet(
            scheduler_state, cluster_config.current(scheduler_state.settings_version), actor
        )
        yield changes
        if changes.jobs:
            changes.save()
            news = [Inbox(job_id=job_id) for job_id in changes.jobs]
            write(news + [Inbox(job_id=j, order=o) for j, o in changes.orders])
            notify.wake_scheduler()


def empty_inbox() -> list[tuple[int, Message | None]]:
    """For the loop, in its turn: the jobs that others have changed, and any orders for them."""
    table = Inbox._meta.db_table
    columns = 'id, job_id, "order"'
    if prepared_queries.on_postgresql():
        rows = prepared_queries.run(f"DELETE FROM {table} RETURNING {columns}")
    elif rows := prepared_queries.run(f"SELECT {columns} FROM {table}"):
        prepared_queries.run(f"DELETE FROM {table}")  # SQLite has RETURNING only from 3.35 on.
    return [(job_id, order and json.loads(order)) for _, job_id, order in sorted(rows)]
