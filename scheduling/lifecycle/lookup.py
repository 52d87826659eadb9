"""Finding the job, or the tasks of an array, that an id names in any of the dialects."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

from django.db.models import F, QuerySet

from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobRef
from scheduling.db.prepared_queries import prepared
from scheduling.dialects import values
from scheduling.indices import IndexSet
from scheduling.models import Job, SchedulerState, Task

_IDS_PER_QUERY = 10_000
MAX_SELECTED_RANGES = 1_000_000  # In all the ids of one request.


class Selection(NamedTuple):
    """A job, or some tasks of an array."""

    job_id: int
    indices: IndexSet | None = None  # None is the whole job.


@prepared
def arrays_of(job_ids: list[int]) -> QuerySet[Job, tuple[int, str]]:
    """Return each job's id with its array indices as text, which is empty for a plain job."""
    return Job.objects.filter(id__in=job_ids).values_list("id", "array")


@prepared
def _components_among(job_ids: list[int]) -> QuerySet[Job, tuple[int, int, int]]:
    return Job.objects.filter(id__in=job_ids, het_size__gt=0).values_list(
        "id", "het_offset", "het_size"
    )


def components_among(job_ids: Iterable[int]) -> dict[int, range]:
    """Return those of the jobs that are heterogeneous, each with the ids of all its components."""
    ids = list(job_ids)
    return {
        job_id: range(job_id - offset, job_id - offset + size)
        for start in range(0, len(ids), _IDS_PER_QUERY)
        for job_id, offset, size in _components_among(ids[start : start + _IDS_PER_QUERY])
    }


def with_components(
    refs: Sequence[JobRef], found: Sequence[Selection | None]
) -> list[list[Selection]]:
    """Return all that each id stands for in a listing. A leader's id names every component."""
    components = components_among(each.job_id for each in found if each)

    def expand(ref: JobRef, each: Selection) -> list[Selection]:
        ids = components.get(each.job_id)
        is_whole = ids and ids[0] == each.job_id and ref.het_offset is None
        return [*map(Selection, ids)] if ids and is_whole else [each]

    return [expand(ref, each) if each else [] for ref, each in zip(refs, found, strict=True)]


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

    parse_array = cache(IndexSet.parse)
    components = components_among(ref.number for ref in refs if ref.het_offset is not None)

    def resolve(ref: JobRef) -> Selection | None:
        if values.is_other_server(ref.server, own_server):
            return None
        if ref.het_offset is not None:
            ids = components.get(ref.number, range(0))
            is_known = ref.het_offset < len(ids) and ids[0] == ref.number
            return Selection(ids[ref.het_offset]) if is_known else None
        if ref.indices is None:
            return Selection(ref.number) if ref.number in arrays else tasks.get(ref.number)
        indices = parse_array(arrays.get(ref.number, "")) & ref.indices
        return Selection(ref.number, indices) if indices else None

    selections = []
    range_count = 0
    for selection in map(resolve, refs):
        selections.append(selection)
        if selection and selection.indices:
            range_count += len(selection.indices.ranges)
        if range_count > MAX_SELECTED_RANGES:
            message = f"the ids name over {MAX_SELECTED_RANGES:,} ranges of tasks; name fewer"
            raise RequestError(ErrorCode.TOO_BIG, message)
    return selections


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


def next_job_id() -> int:
    """Return a number above the id of every job so far, and at most that of any later one."""
    return SchedulerState.objects.values_list("next_number", flat=True).get()


def unfinished_jobs() -> QuerySet[Job]:
    return Job.objects.filter(ended_at=None)


def rows_between(job_id: int, first: int, last: int) -> tuple[QuerySet[Task], QuerySet[Task]]:
    """Return queries for the task rows that begin between two indices, and that reach in there."""
    rows = Task.objects.filter(job=job_id)
    # The sum keeps the database from using the index on `first_index`, which has every row.
    shared = rows.filter(last_index__gte=first).alias(start=F("first_index") + 0)
    return rows.filter(first_index__range=(first, last)), shared.filter(start__lt=first)


def task_at(job: Job, index: int) -> Task | None:
    """Return the task row that holds an index. Only indices that have never run share a row."""
    rows = chain.from_iterable(rows_between(job.id, index, index))
    task = next((row for row in rows if index in row.indices), None)
    if task:
        task.job = job
    return task
