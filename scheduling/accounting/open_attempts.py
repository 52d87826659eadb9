"""Reading the open attempts for what they cost, which a large site has tens of thousands of."""

from collections.abc import Iterator

from scheduling.models import Attempt, Project

_COLUMNS = (
    *("billing", "charge_factor"),
    *("ncpus", "mem_bytes", "ngpus", "reservation", "walltime_seconds", "charged_so_far"),
    *("dispatched_at", "started_at", "ended_at", "measured_at", "running_seconds"),
    *("suspended_by", "preempted", "displaced", "task__state", "job__owner", "job__project"),
)


def read(project: Project | None = None) -> Iterator[Attempt]:
    """Yield the open attempts of the site or of one project, without keeping them in memory.

    They have only the columns that charges and fair share need. A job's spec and an attempt's
    placement, either of which can be a megabyte, are left out.
    """
    attempts = Attempt.objects.filter(ended_at=None)
    if project:
        attempts = attempts.filter(job__project=project)
    return attempts.select_related("job", "task").only(*_COLUMNS).iterator()
