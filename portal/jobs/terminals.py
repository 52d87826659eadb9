"""Terminals in the browser, for the pages and the API.

A terminal is either a job of its own, whose command is its owner's shell, or a further shell inside
any running job. Only the owner may use either, since an admin must not act as another user.
"""

from dataclasses import dataclass
from functools import cached_property

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from nodes.agent.job.sessions import BROWSER_ATTACH_SECONDS, MAIN_SESSION
from portal.commands.common import interactive
from portal.gateway import browsers
from portal.jobs.filters import JOB_SUMMARIES
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import State
from scheduling.lifecycle import job_request
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit, submitted_already
from scheduling.models import Attempt, Job
from scheduling.planner.cluster import GPUS

DEFAULT_WALLTIME_SECONDS = 2 * 3600
_TIMEOUT_KEY = "patience"  # The session protocol's key for how long to wait for a client.
_START_SHELL = 'case $SHELL in "" | */nologin | */false) SHELL=/bin/sh; esac; exec "$SHELL"'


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
    """Submit a job whose command is the user's shell. `key` is an idempotency key."""
    config = cluster_config.current()
    request = job_request.JobRequest("#!/bin/sh\n", name="terminal", project=project, queue=queue)
    request.cores = cores
    request.memory = memory
    request.walltime = walltime or DEFAULT_WALLTIME_SECONDS
    submission = job_request.to_submission(request, config)
    submission.spec.gpus_per_job = gpus or 0
    submission.spec.mail_events = ""
    submission.spec.umask = 0o022  # As in a login; PBS's 077 would hide files from one's group.
    interactive.prepare(submission, "browser")
    try:
        admitted = admit(submission, user, config)
    except RequestError:
        if earlier := submitted_already(user, key):
            return earlier[0]
        # GPUs are often in a queue of their own.
        gpu_queues = [
            name
            for name in config.queues
            if any(host.capacity.get(GPUS) for host in config.hosts_of(name))
        ]
        if queue or not gpus or not gpu_queues:
            raise
        submission.spec.queues = gpu_queues
        admitted = admit(submission, user, config)
    return submit([(submission, admitted)], user, job_request.SUBMIT_HOST, key)[0]


def live_jobs(user: User) -> QuerySet[Job]:
    return JOB_SUMMARIES.filter(owner=user.pk, ended_at=None).order_by("-id")


def own_terminals(user: User) -> QuerySet[Job]:
    """Return the user's unfinished terminal jobs.

    The search is in the spec's JSON. Quotes inside a string are escaped there, so no job's name can
    match by accident.
    """
    return live_jobs(user).filter(spec_json__contains='"interactive": "browser"')


@dataclass
class Terminal:
    """A shell in a job, which a browser can attach to."""

    job: Job
    task: int | None = None  # The index in an array. By default, the first running task.

    @classmethod
    def for_user(cls, user: User, job_id: int, task: int | None = None) -> "Terminal":
        """Return the terminal of a job, if the user owns that job."""
        job = get_object_or_404(JOB_SUMMARIES, id=job_id)
        if job.owner_id != user.pk:
            raise RequestError(ErrorCode.PERMISSION, "only a job's owner may open a terminal in it")
        return cls(job, task if job.array else None)

    @property
    def is_job(self) -> bool:
        """Whether the shell is the job's own command, so that the job ends with it."""
        return self.job.spec.interactive == "browser"

    @cached_property
    def attempt(self) -> Attempt | None:
        states = (State.RUNNING, State.SUSPENDED)
        running = self.job.attempts.filter(ended_at=None, task__state__in=states)
        if self.task is not None:
            running = running.filter(task__first_index=self.task)
        return running.select_related("task").order_by("task__first_index").first()

    @property
    def start_request(self) -> dict[str, object]:
        """What a client asks the session host to start, without the screen's size.

        See portal/client/session_host.py.
        """
        variables = {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
        start_request = {
            "browser": True,
            _TIMEOUT_KEY: BROWSER_ATTACH_SECONDS,
            "variables": variables,
        }
        return (
            start_request
            if self.is_job
            else {**start_request, "command": ["/bin/sh", "-c", _START_SHELL]}
        )

    def attach(self, request: HttpRequest, *, cookie: str = "", token: str = "") -> HttpResponse:
        """Hand the request's connection, as a WebSocket, to the gateway for this session."""
        attempt = self.attempt
        if not attempt:
            raise RequestError(ErrorCode.STATE, f"job {self.job.id} is not running")
        session = MAIN_SESSION if self.is_job else "browser"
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
