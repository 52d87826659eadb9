"""A job's dependencies, as each system lists them.

A job may have 10,000, and a listing may show each task of its array. So each list is made once for
the rows of one job, which are printed together.
"""

from collections.abc import Callable
from functools import wraps
from weakref import WeakKeyDictionary

from django.db.models import QuerySet

from portal.commands.common.call import Call
from scheduling.db.prepared_queries import prepared
from scheduling.lifecycle import dependency_rules
from scheduling.models import Dependency

_Lister = Callable[[int, Call], str]
_SLURM_STATUSES = {"open": "unfulfilled", "failed": "failed"}


def _once_for_each_job(lister: _Lister) -> _Lister:
    """Keep the list of the job that each call has last asked about."""
    latest = WeakKeyDictionary[Call, tuple[int, str]]()

    @wraps(lister)
    def remembering(job_id: int, call: Call) -> str:
        if call not in latest or latest[call][0] != job_id:
            latest[call] = job_id, lister(job_id, call)
        return latest[call][1]

    return remembering


@prepared
def _dependencies_of(job_id: int) -> QuerySet[Dependency]:
    return Dependency.objects.filter(job=job_id).order_by("id")


@_once_for_each_job
def slurm_unmet(job_id: int, call: Call) -> str:
    """List the dependencies that are not met, as in `afterok:12(unfulfilled)`."""
    dependencies = _dependencies_of(job_id)
    parts = []
    for dependency in dependencies:
        if status := _SLURM_STATUSES.get(dependency_rules.status(dependency)):
            text = f"aftercorr:{dependency.target_id}" if dependency.task_by_task else dependency
            parts.append(f"{text}({status})")
    return ("?" if any(each.alternative for each in dependencies) else ",").join(parts)


@_once_for_each_job
def pbs_depend(job_id: int, call: Call) -> str:
    """List all the dependencies, as in `afterok:12.server`."""
    server = call.config.site.name
    dependencies = _dependencies_of(job_id)
    return ",".join(f"{each}.{server}" if each.target_id else str(each) for each in dependencies)


@_once_for_each_job
def target_ids(job_id: int, call: Call) -> str:
    """List the ids of the jobs that a job depends on."""
    return _list_targets(Dependency.objects.filter(job=job_id))


@_once_for_each_job
def unsettled_target_ids(job_id: int, call: Call) -> str:
    """List the ids of the jobs that a job still waits for."""
    return _list_targets(Dependency.objects.filter(job=job_id).exclude(unsettled=""))


def _list_targets(dependencies: QuerySet[Dependency]) -> str:
    ids = dependencies.exclude(target=None).order_by("id").values_list("target", flat=True)
    return ",".join(map(str, ids))
