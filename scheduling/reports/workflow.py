"""The dependency graph around a job, for the job's page."""

from typing import NamedTuple

from django.contrib.auth.models import User

from scheduling import privacy
from scheduling.models import Dependency, Job

MAX_JOBS = 30
MAX_STEPS = 8  # Dependencies that are followed outwards from the job.
MAX_LINKS = 150


class Link(NamedTuple):
    """A dependency: `job` waits for `target`."""

    job: int
    target: int
    kind: str
    task_by_task: bool


class Workflow(NamedTuple):
    """Jobs and the dependencies between them. `is_whole` is false if a limit cut any off."""

    jobs: list[Job]
    links: list[Link]
    is_whole: bool


def connected_jobs(job: Job, user: User) -> Workflow:
    """Return the jobs that dependencies connect to this one, searching breadth first.

    Other users' jobs are included but not followed any further, unless the user is an admin.
    """
    ids = {job.id}
    frontier = {job.id}
    links: dict[Link, None] = {}  # An ordered set.
    is_whole = True
    dependencies = Dependency.objects.exclude(target=None)
    for _ in range(MAX_STEPS):
        reached: set[int] = set()
        # The jobs that are waited for come first, so that a thousand dependents cannot push them
        # out.
        for side in ("job", "target"):
            # In the order of an index, so that the database need not sort all of a job's rows.
            of_frontier = dependencies.filter(**{f"{side}__in": frontier}).order_by(side, "id")
            rows = of_frontier.values_list(*Link._fields, "job__owner", "target__owner")[:MAX_LINKS]
            if len(rows) == MAX_LINKS:
                is_whole = False
            for *fields, job_owner, target_owner in rows:
                link = Link(*fields)
                owners = {link.job: job_owner, link.target: target_owner}
                if len(ids | owners.keys()) > MAX_JOBS or len(links) >= MAX_LINKS:
                    is_whole = False
                    continue
                reached |= {
                    pk for pk in owners.keys() - ids if user.is_superuser or owners[pk] == user.pk
                }
                ids |= owners.keys()
                links[link] = None
        frontier = reached
        if not frontier:
            break
    hidden = privacy.hidden_among(user, ids)
    shown = [link for link in links if hidden.isdisjoint((link.job, link.target))]
    jobs = Job.objects.filter(id__in=ids - hidden).defer("spec_json").order_by("id")
    return Workflow(list(jobs) if shown else [job], shown, is_whole and not frontier)
