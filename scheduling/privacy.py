"""What a user may see of another user's job: its summary, but no paths, script or variables.

On a site with `private_jobs` they see nothing of it but that its id is taken, and what it holds.
Whatever lists or finds jobs for a user starts from `visible_jobs`.

Reasons and events are stored whole, for the owner. They are shortened as they are shown, so the
rule also covers rows that are already stored. When you word a new reason or event, put any text
from a node, a program or an exception after ": ", and put a bare path in a clause of its own.
"""

import dataclasses
import re
from collections.abc import Iterable

from django.contrib.auth.models import User
from django.db.models import Q, QuerySet

from scheduling.config import cluster_config
from scheduling.core.jobspec import JobSpec
from scheduling.models import Job, Membership

HIDDEN = "(private)"  # Shown in place of a path.
# These prefixes are followed only by Fairway's own words, so the text after them is public.
_PUBLIC_PREFIXES = (
    "Its dependency can never be met: ",
    "Changed: ",
    "Imported: ",
    "Preempted for ",
)
_IDS_PER_QUERY = 10_000
_PATH = re.compile(r"""(?<![\w)])[/~]""")


def hides_jobs_from(user: User) -> bool:
    return not user.is_superuser and cluster_config.current().site.private_jobs


def visible_jobs(user: User, jobs: QuerySet[Job] | None = None) -> QuerySet[Job]:
    """Return those of the jobs, by default of all, that the user may know of."""
    jobs = Job.objects.all() if jobs is None else jobs
    if not hides_jobs_from(user):
        return jobs
    led = Membership.objects.filter(user=user.pk, lead=True).values_list("project", flat=True)
    return jobs.filter(Q(owner=user.pk) | Q(project__in=list(led)))


def hidden_among(user: User, job_ids: Iterable[int]) -> set[int]:
    """Return the ids of those of the jobs that the user may not know of."""
    if not hides_jobs_from(user):
        return set()
    ids, visible = sorted(set(job_ids)), visible_jobs(user).values_list("id", flat=True)
    chunks = (ids[start : start + _IDS_PER_QUERY] for start in range(0, len(ids), _IDS_PER_QUERY))
    return set(ids).difference(*(visible.filter(id__in=chunk) for chunk in chunks))


def owner_text(user: User, job: Job) -> str:
    """Return how a refusal names the owner of a job that is not the user's."""
    return "another user" if hidden_among(user, [job.id]) else job.account


def public_text(text: str) -> str:
    """Return a task's message, a job's reason or an event's text without its private details."""
    if not text.startswith(_PUBLIC_PREFIXES):
        text = text.partition(": ")[0]
    if path := _PATH.search(text):
        before = text[: path.start()]
        return before.rpartition(", ")[0] or before + HIDDEN
    return text


def visible_text(user: User, job: Job, text: str) -> str:
    """Return as much of a text about the job as the user may see."""
    public = public_text(text)
    return text if text == public or job.is_open_to(user) else public


def visible_reason(user: User, job: Job) -> str:
    """Return as much of the job's reason as the user may see.

    The planner's reason for a wait is about the cluster, and so is public.
    """
    return visible_text(user, job, job.reason) if job.reason else job.why


def visible_path(user: User, job: Job, path: str) -> str:
    """Return one of the job's paths, or `HIDDEN` if the user may not see it."""
    return path if not path or job.is_open_to(user) else HIDDEN


def visible_spec(user: User, job: Job) -> JobSpec:
    """Return the job's spec with whatever the user may not see removed. Use it only for display."""
    spec = job.spec
    if job.is_open_to(user):
        return spec
    return dataclasses.replace(
        spec,
        submit_dir=HIDDEN,
        workdir=HIDDEN,
        command=HIDDEN,
        stdin=HIDDEN,
        stdout=HIDDEN,
        stderr=HIDDEN,
        container=spec.container and HIDDEN,
        shell="",
        interpreter=[],
        staging=[],
        labels={name: text for name, text in spec.labels.items() if name != "context"},
        earlier=[],
    )
