"""One user's jobs that have an unmet `singleton`, and so wait to be the oldest of their name."""

from django.db.models import QuerySet

from scheduling.db.prepared_queries import prepared
from scheduling.lifecycle import lookup
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Job

_JOBS_PER_QUERY = 20


class Singletons:
    """Knows which job each name waits for, so that no other job's end causes any work.

    The oldest job of a name is found in the database, since the loop may not have loaded it yet.
    """

    def __init__(self, owner_id: int) -> None:
        self._owner_id = owner_id
        self._names: dict[int, str] = {}  # By waiting job.
        self._waiting: dict[str, set[int]] = {}
        self._awaited: dict[int, str] = {}  # The oldest job of each name that others wait for.
        self.due_names: dict[str, None] = {}  # An ordered set of the names to look up.

    def add(self, job: Job) -> None:
        """Have a job wait under its present name."""
        self.remove(job.id)
        self._names[job.id] = job.name
        self._waiting.setdefault(job.name, set()).add(job.id)
        self.due_names[job.name] = None

    def remove(self, job_id: int) -> None:
        if (name := self._names.pop(job_id, None)) is not None:
            self._waiting[name].remove(job_id)
            if not self._waiting[name]:
                del self._waiting[name]

    def on_ended_or_changed(self, job_id: int) -> None:
        """Look up a name again if this job was its oldest."""
        if (name := self._awaited.pop(job_id, None)) is not None:
            self.due_names[name] = None

    def release(self, changes: JobChangeSet, name: str) -> int | None:
        """Remove and return the oldest unfinished job of a name, if it is one that waits here."""
        del self.due_names[name]
        oldest_id = name in self._waiting and self._oldest(changes, name)
        if not oldest_id:
            return None
        self.on_ended_or_changed(oldest_id)  # It may have been the oldest under another name.
        self.due_names.pop(name, None)
        self._awaited[oldest_id] = name
        if self._names.get(oldest_id) != name:
            return None
        self.remove(oldest_id)
        return oldest_id

    def _oldest(self, changes: JobChangeSet, name: str) -> int | None:
        """The database still shows the jobs that have ended in this pass as unfinished."""
        job_id = 0
        while rows := _unfinished_ids(self._owner_id, name, job_id):
            for (job_id,) in rows:
                if job_id not in changes.jobs or changes.jobs[job_id].live_tasks:
                    return job_id
        return None


@prepared
def _unfinished_ids(owner_id: int, name: str, after_id: int) -> QuerySet[Job, tuple[int]]:
    jobs = lookup.unfinished_jobs().filter(owner=owner_id, name=name, id__gt=after_id)
    return jobs.order_by("id").values_list("id")[:_JOBS_PER_QUERY]
