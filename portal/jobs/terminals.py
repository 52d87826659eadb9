"""Terminals in the browser, for the pages and the API.

One is either a job of its own, whose command is its owner's shell, or a further shell inside any
running job. Only the owner may use either: an admin's rights stop short of being someone else.
"""

from dataclasses import dataclass
from functools import cached_property

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from nodes.agent.job.sessions import BROWSER_SECONDS, MAIN
from portal.commands.common import interactive
from portal.gateway import browsers
from portal.jobs.filters import SUMMARIES
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import State
from scheduling.lifecycle import job_request
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit
from scheduling.models import Attempt, Job
from scheduling.planner.cluster import GPUS

WALLTIME_SECONDS = 2 * 3600
_SHELL = 'case $SHELL in "" | */nologin | */false) SHELL=/bin/sh; esac; exec "$SHELL"'


def start(
    user: User,
    *,
    project: str = "",
    queue: str = "",
    cores: int | None = None,
    memory: int | None = None,
    gpus: int | None = None,
    walltime: int | None = None,
    key: str = "",
) -> Job:
    config = cluster_config.current()
    fields = job_request.JobRequest("#!/bin/sh\n", name="terminal", project=project, queue=queue)
    fields.cores, fields.memory, fields.walltime = cores, memory, walltime or WALLTIME_SECONDS
    submission = job_request.read(fields, config)
    submission.spec.gpus_per_job, submission.spec.mail_events = gpus or 0, ""
    submission.spec.umask = 0o022  # As in a login; PBS's 077 would hide files from one's group.
    interactive.prepare(submission, "browser")
    try:
        admitted = admit(submission, user, config)
    except RequestError:
        # GPUs are often in a queue of their own.
        having = [q for q in config.queues if any(h.capacity.get(GPUS) for h in config.hosts_of(q))]
        if queue or not gpus or not having:
            raise
        submission.spec.queues = having
        admitted = admit(submission, user, config)
    return submit([(submission, admitted)], user, job_request.HOST, key)[0]


def live_jobs(user: User) -> QuerySet[Job]:
    return SUMMARIES.filter(owner=user.pk, ended_at=None).order_by("-id")


def own_terminals(user: User) -> QuerySet[Job]:
    """Inside a JSON string the quotes would be escaped, so no name can pass for this."""
    return live_jobs(user).filter(spec_json__contains='"interactive": "browser"')


@dataclass
class Terminal:
    job: Job
    task: int | None = None  # Of an array. By default, the first that runs.

    @classmethod
    def of(cls, user: User, job_id: int, task: int | None = None) -> "Terminal":
        job = get_object_or_404(SUMMARIES, id=job_id)
        if job.owner_id != user.pk:
            raise RequestError(ErrorCode.PERMISSION, "only a job's owner may open a terminal in it")
        return cls(job, task if job.array else None)

    @property
    def is_job(self) -> bool:
        return self.job.spec.interactive == "browser"

    @cached_property
    def attempt(self) -> Attempt | None:
        states = (State.RUNNING, State.SUSPENDED)
        running = self.job.attempts.filter(ended_at=None, task__state__in=states)
        if self.task is not None:
            running = running.filter(task__first_index=self.task)
        return running.select_related("task").order_by("task__first_index").first()

    @property
    def wish(self) -> dict[str, object]:
        """What a client asks the keeper to start, less the size: see portal/client/session_host.py."""
        variables = {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
        wish = {"browser": True, "patience": BROWSER_SECONDS, "variables": variables}
        return wish if self.is_job else {**wish, "command": ["/bin/sh", "-c", _SHELL]}

    def attach(self, request: HttpRequest, *, cookie: str = "", token: str = "") -> HttpResponse:
        """Give the request's connection, as a WebSocket, to the session's keeper."""
        if not (attempt := self.attempt):
            raise RequestError(ErrorCode.STATE, f"job {self.job.id} is not running")
        session = MAIN if self.is_job else "browser"
        ticket = browsers.Ticket(
            attempt.node_ids[0], attempt.pk, session, self.job.owner_id, cookie, token
        )
        try:
            response = browsers.hand_over(request, ticket)
        except OSError:
            raise RequestError(
                ErrorCode.UNREADABLE, "the gateway does not answer; try again"
            ) from None
        if not response:
            raise RequestError(ErrorCode.UNSUPPORTED, "this address takes only a WebSocket")
        return response
