"""Finding the job, or the tasks of an array, that an id names in any of the dialects."""

from collections.abc import Sequence
from typing import NamedTuple

from django.db.models import QuerySet

from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobRef
from scheduling.db.prepared_queries import prepared
from scheduling.dialects import values
from scheduling.indices import IndexSet
from scheduling.models import Job, Task

_IDS_PER_QUERY = 10_000


class Selection(NamedTuple):
    """A job, or some tasks of an array."""

    job_id: int
    indices: IndexSet | None = None  # None is the whole job.


@prepared
def arrays_of(job_ids: list[int]) -> QuerySet[Job, tuple[int, str]]:
    """Return each job's id with its array indices as text, which is empty for a plain job."""
    return Job.objects.filter(id__in=job_ids).values_list("id", "array")


def find_all(refs: Sequence[JobRef]) -> list[Selection | None]:
    """Return what each id names, or None if there is no such job on this server."""
    own_server = _own_server(refs)
    arrays: dict[int, str] = {}
    tasks: dict[int | None, Selection] = {}
    for start in range(0, len(refs), _IDS_PER_QUERY):
        numbers = {ref.number for ref in refs[start : start + _IDS_PER_QUERY]}
        arrays.update(arrays_of([*numbers]))
        # A number that is no job's id may be the id that Slurm gives to a task of an array.
        if other_numbers := numbers - arrays.keys():
            rows = Task.objects.filter(number__in=other_numbers)
            for number, job_id, indices in rows.values_list("number", "job", "indices"):
                tasks[number] = Selection(job_id, indices)

    def resolve(ref: JobRef) -> Selection | None:
        if values.is_other_server(ref.server, own_server):
            return None
        if ref.indices is None:
            return Selection(ref.number) if ref.number in arrays else tasks.get(ref.number)
        indices = IndexSet.parse(arrays.get(ref.number, "")) & ref.indices
        return Selection(ref.number, indices) if indices else None

    return [resolve(ref) for ref in refs]


def _own_server(refs: Sequence[JobRef]) -> str:
    """Return the site's name. The settings are read only if some id names a server."""
    return cluster_config.current().site.name if any(ref.server for ref in refs) else ""


def unknown_job_error(ref: JobRef) -> RequestError:
    """Return the error for an id that names no job."""
    text = ref.text or str(ref.number)
    message = f"there is no job {text}"
    own_server = _own_server([ref])
    if values.is_other_server(ref.server, own_server):
        message += f": this server is {own_server}"
    return RequestError(ErrorCode.UNKNOWN_JOB, message, text)


def find(ref: JobRef) -> Selection:
    """Return what an id names, or raise `RequestError`."""
    [selection] = find_all([ref])
    if not selection:
        raise unknown_job_error(ref)
    return selection


def unfinished_jobs() -> QuerySet[Job]:
    return Job.objects.filter(ended_at=None)


def task_at(job: Job, index: int) -> Task | None:
    """Return the task row that holds an index. Only indices that have never run share a row."""
    if task := job.tasks.filter(first_index=index).first():
        return task
    shared = job.tasks.filter(runs=0, first_index__lt=index).order_by("-first_index")
    return next((row for row in shared.iterator() if index in row.indices), None)
