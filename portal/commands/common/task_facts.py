"""Facts about a listed task that the commands of all three systems show."""

import grp
import pwd
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.contrib.auth.models import User

from nodes.agent.util import accounts
from portal.commands.common import pending_rows
from portal.commands.common.pending_rows import ListedJob, ListedTask
from scheduling import privacy
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.states import State
from scheduling.core.wait_reasons import Reason
from scheduling.dialects import job_environment
from scheduling.execution.launch_requests import run_context
from scheduling.lifecycle import task_reasons
from scheduling.models import Job, Payload, Site
from scheduling.models.jobs import read_launch
from scheduling.reports.estimates import StartEstimate, StartEstimator


class OutputPaths(NamedTuple):
    """The files for a task's standard output and standard error."""

    stdout: str
    stderr: str


class UnixGroup(NamedTuple):
    """A group as it is printed. Both fields are `?` if this machine does not know it."""

    name: str
    gid: str


def queue_names(task: ListedTask, config: ClusterConfig) -> list[str]:
    """Return the queue that the task started in or, until then, each that it may start in."""
    if task.attempt:
        return [task.attempt.queue]
    return (task.job.queue_choices or config.queue_names[task.job.queue_id]).split(",")


def is_in_queues(task: ListedTask, queues: Sequence[str], config: ClusterConfig) -> bool:
    """Return whether the task is in one of the queues, or was routed through one of them.

    With no queues given, every task matches.
    """
    if not queues:
        return True
    task_queues = set(queue_names(task, config))
    if not task_queues.isdisjoint(queues):
        return True
    routes = [name for name in queues if not task_queues.isdisjoint(config.destinations(name))]
    return bool(routes) and task.job.spec.labels.get("sent_to") in routes


def reason(listed: ListedTask, user: User) -> Reason:
    """Return why the task waits or has ended, without the details that `user` may not see."""
    task = pending_rows.status_model(listed)
    job = task.job
    at_array_limit = task.state == State.QUEUED and bool(job.array) and _is_at_array_limit(job)
    full = task_reasons.task_reason(task, at_array_limit)
    if task.message and full.text == task.message:
        return full._replace(text=privacy.visible_text(user, job, full.text))
    return full


def _is_at_array_limit(job: Job) -> bool:
    """The answer takes all the array's rows and each row asks, so it is kept on the listed job."""
    if "is_at_array_limit" not in vars(job):
        vars(job)["is_at_array_limit"] = not task_reasons.startable_tasks(job)
    return bool(vars(job)["is_at_array_limit"])


def launch(job: Job) -> dict[str, Any]:
    """Return the job's arguments and variables. Unlike `job.payload`, this reads no script."""
    texts = Payload.objects.filter(job=job.id).values_list("launch_json", flat=True)
    return read_launch(texts.get())


def start_estimate(task: ListedTask, estimator: StartEstimator) -> StartEstimate:
    """Return when the task should start. All queued tasks of a job get its next task's estimate."""
    if task.state not in (State.QUEUED, State.DEFERRED):
        return StartEstimate()
    return estimator.estimate(pending_rows.job_model(task.job))


def explanation(task: ListedTask, estimator: StartEstimator, user: User) -> str:
    """Return the task's reason, followed by any advice on what smaller request would start now."""
    sentences = (reason(task, user).text, start_estimate(task, estimator).advice)
    return ". ".join(filter(None, sentences))


def elapsed(task: ListedTask, now: datetime) -> float:
    """Return how many seconds the task has run."""
    return task.attempt.elapsed_seconds(now, task.state == State.SUSPENDED) if task.attempt else 0


def output_paths(listed: ListedTask, site: Site, user: User) -> OutputPaths:
    """Return where the task's output is or, before it starts, is expected to be."""
    task = pending_rows.task_model(listed)
    if not task.job.is_open_to(user):
        return OutputPaths(privacy.HIDDEN, privacy.HIDDEN)
    if task.attempt and task.attempt.stdout:
        return OutputPaths(task.attempt.stdout, task.attempt.stderr)
    spec = listed.job.spec

    def expected(target: job_environment.OutputPath) -> str:
        path = target.path + target.name_in_directory if target.path.endswith("/") else target.path
        return path if path.startswith(("/", "~")) else f"{spec.workdir}/{path}"

    stdout, stderr = job_environment.output_paths(spec, run_context(task, site))
    return OutputPaths(expected(stdout), expected(stderr or stdout))


def unix_uid(account: str) -> str:
    """Return the account's uid on this machine, or `?`."""
    try:
        return str(pwd.getpwnam(account).pw_uid)
    except KeyError:
        return "?"


def unix_group(job: ListedJob) -> UnixGroup:
    """Return the group that the job runs with, as far as this machine can work it out."""
    spec = job.spec
    try:
        gid = pwd.getpwnam(job.account).pw_gid
        if requested := [str(group) for group in (spec.group, spec.submit_gid) if group]:
            gids = map(accounts.find(job.account).member_gid, requested)
            gid = next((each for each in gids if each is not None), gid)
        return UnixGroup(grp.getgrgid(gid).gr_name, str(gid))
    except KeyError:
        return UnixGroup("?", "?")
