"""What a user sees of another's job: its summary, and none of its paths, script or variables.

Reasons and events are stored whole, for the owner. They are shortened as they are shown, so the
rule covers every row that is already stored. Whoever words one puts what a node, a program or an
exception said after a colon and a blank, and a bare path in a clause of its own.
"""

import dataclasses
import re

from django.contrib.auth.models import User

from scheduling.core.jobspec import JobSpec
from scheduling.models import Job

HIDDEN = "(private)"  # In the place of a path.
# After these, the colon is followed only by Fairway's own words.
_PUBLIC = ("Its dependency can never be met: ", "Changed: ", "Imported: ", "Preempted for ")
_PATH = re.compile(r"""(?<![\w)])[/~]""")


def public_text(text: str) -> str:
    """A task's message, a job's reason or an event, up to where its details begin."""
    if not text.startswith(_PUBLIC):
        text = text.partition(": ")[0]
    if path := _PATH.search(text):
        before = text[: path.start()]
        return before.rpartition(", ")[0] or before + HIDDEN
    return text


def is_open(job: Job, user: User) -> bool:
    """As `Job.is_open_to`, and also for the light objects that stand for jobs in listings."""
    return Job.is_open_to(job, user)


def text_for(user: User, job: Job, text: str) -> str:
    public = public_text(text)
    return text if text == public or is_open(job, user) else public


def why_for(user: User, job: Job) -> str:
    """`Job.why`. The planner's reason for a wait is about the cluster, and so is anybody's."""
    return text_for(user, job, job.reason) if job.reason else job.why


def path_for(user: User, job: Job, path: str) -> str:
    return path if not path or is_open(job, user) else HIDDEN


def spec_for(user: User, job: Job) -> JobSpec:
    """For showing only."""
    spec = job.spec
    if is_open(job, user):
        return spec
    return dataclasses.replace(
        spec,
        submit_dir=HIDDEN,
        workdir=HIDDEN,
        command=HIDDEN,
        stdin=HIDDEN,
        stdout=HIDDEN,
        stderr=HIDDEN,
        shell="",
        interpreter=[],
        staging=[],
        labels={name: text for name, text in spec.labels.items() if name != "context"},
        earlier=[],
    )
