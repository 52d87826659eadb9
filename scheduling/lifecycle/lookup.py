"""From an id, as any system writes it, to a job and some of its indices."""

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

_AT_ONCE = 10_000  # Ids in one query.


class Selection(NamedTuple):
    job_id: int
    indices: IndexSet | None = None  # None is the whole job.


@prepared
def arrays_of(job_ids: list[int]) -> QuerySet[Job, tuple[int, str]]:
    return Job.objects.filter(id__in=job_ids).values_list("id", "array")


def find_all(refs: Sequence[JobRef]) -> list[Selection | None]:
    """For each id, what it names, or None. Another server's job is not ours of that number."""
    own = _own_server(refs)
    arrays: dict[int, str] = {}
    tasks: dict[int | None, Selection] = {}
    for start in range(0, len(refs), _AT_ONCE):
        numbers = {ref.number for ref in refs[start : start + _AT_ONCE]}
        arrays.update(arrays_of([*numbers]))
        if others := numbers - arrays.keys():
            rows = Task.objects.filter(number__in=others).values_list("number", "job", "indices")
            tasks.update({number: Selection(job, indices) for number, job, indices in rows})

    def resolve(ref: JobRef) -> Selection | None:
        if values.is_other_server(ref.server, own):
            return None
        if ref.indices is None:
            return Selection(ref.number) if ref.number in arrays else tasks.get(ref.number)
        indices = IndexSet.parse(arrays.get(ref.number, "")) & ref.indices
        return Selection(ref.number, indices) if indices else None

    return [resolve(ref) for ref in refs]


def _own_server(refs: Sequence[JobRef]) -> str:
    return cluster_config.current().site.name if any(ref.server for ref in refs) else ""


def unknown(ref: JobRef) -> RequestError:
    text, own = ref.text or str(ref.number), _own_server([ref])
    why = f": this server is {own}" * values.is_other_server(ref.server, own)
    return RequestError(ErrorCode.UNKNOWN_JOB, f"there is no job {text}{why}", text)


def find(ref: JobRef) -> Selection:
    if found := find_all([ref])[0]:
        return found
    raise unknown(ref)


def unfinished() -> QuerySet[Job]:
    return Job.objects.filter(ended_at=None)


def task_at(job: Job, index: int) -> Task | None:
    """The row that stands for that index."""
    if own := job.tasks.filter(first_index=index).first():
        return own
    shared = job.tasks.filter(runs=0, first_index__lt=index).order_by("-first_index")
    return next((task for task in shared.iterator() if index in task.indices), None)
