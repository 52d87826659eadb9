"""The jobs that dependencies join to a job, nearest first."""

from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import Q

from scheduling.models import Dependency, Job

MAX_JOBS = 30
MAX_STEPS = 8  # From the job itself.
MAX_LINKS = 150


class Link(NamedTuple):
    job: int  # It waits for the target.
    target: int
    kind: str
    task_by_task: bool


class Workflow(NamedTuple):
    jobs: list[Job]
    links: list[Link]
    is_whole: bool


def around(job: Job, user: User) -> Workflow:
    """Other people's jobs are shown, but are not followed any further."""
    ids, frontier, links, is_whole = {job.id}, {job.id}, dict[Link, None](), True
    known = Dependency.objects.exclude(target=None).order_by("id")
    for _ in range(MAX_STEPS):
        found: set[int] = set()
        # What it waits for comes first: a thousand followers must not crowd that out.
        for side in (Q(job__in=frontier), Q(target__in=frontier)):
            rows = known.filter(side).values_list(*Link._fields, "job__owner", "target__owner")
            is_whole &= len(some := rows[:MAX_LINKS]) < MAX_LINKS
            for *fields, job_owner, target_owner in some:
                link = Link(*fields)
                new = {link.job: job_owner, link.target: target_owner}
                if len(ids | new.keys()) > MAX_JOBS or len(links) >= MAX_LINKS:
                    is_whole = False
                    continue
                found |= {n for n in new.keys() - ids if user.is_superuser or new[n] == user.pk}
                ids |= new.keys()
                links[link] = None
        if not (frontier := found):
            break
    jobs = Job.objects.filter(id__in=ids).defer("spec_json").order_by("id") if links else [job]
    return Workflow(list(jobs), list(links), is_whole and not frontier)
