"""The guide's example script for each system. Each one has passed admission, as a job would."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from django.contrib.auth.models import User

from portal.cluster_guide import queues
from portal.composer.draft import STARTER_SCRIPT, Draft, as_sentence
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.limit_types import QUEUED_JOBS, QUEUED_TASKS
from scheduling.dialects import DIALECTS
from scheduling.lifecycle import job_request
from scheduling.lifecycle.admission import admit
from scheduling.models import Project
from scheduling.planner.cluster import MEM, UNLIMITED, Owner

WALLTIME_SECONDS = 600
MAX_TRIES = 20


@dataclass
class Example:
    """An example job script in one dialect."""

    dialect: str
    title: str
    command: str  # The command that submits it.
    script: str  # Empty if the site would accept none.
    problem: str = ""  # Why there is no script.


def _example_fields(
    queue: str, destination: str, project: Project, config: ClusterConfig
) -> dict[str, Any]:
    """Return the fields of a small job that fits both `queue` and the `destination` it leads to."""
    steps = (config.queues[queue], config.queues[destination])
    hosts = config.hosts_of(destination)
    shortest = max(step.min_walltime_seconds or 0 for step in steps)
    longest = min(step.max_walltime_seconds or UNLIMITED for step in steps)
    half_a_node = max((host.capacity[MEM] for host in hosts), default=UNLIMITED) // 2
    fields = {
        "name": "hello",
        "queue": queue,
        "project": project.name,
        "cores": 1,
        "memory": max(min(units.GB, half_a_node) // units.MB, 1) * units.MB,
        "walltime": min(max(WALLTIME_SECONDS, shortest), longest),
    }
    if hosts and all(host.harvested for host in hosts):
        fields["harvest"] = True
    return fields


def _candidate_fields(
    user: User, queue: str, exhausted_projects: set[str], config: ClusterConfig
) -> Iterator[dict[str, Any]]:
    """Yield a job's fields for each queue and project that the user could use, best first.

    Jobs that would start come first, and among them those in the default queue.
    """
    options = [
        (name, destination, project)
        for name, projects in queues.projects_by_open_queue(user, config).items()
        if queue.lower() in ("", name.lower())
        for project in filter(None, projects)
        for destination in queues.reachable_queues(name, user, project, config)
    ]

    def drawbacks(option: tuple[str, str, Project]) -> tuple[bool, ...]:
        name, destination, project = option
        is_default = config.queues[name] == config.default_queue
        return (
            project.name in exhausted_projects,
            not config.queues[destination].started,
            not is_default,
        )

    return (_example_fields(*option, config) for option in sorted(options, key=drawbacks))


def _admitted_script(
    fields: dict[str, Any], dialect: str, user: User, config: ClusterConfig
) -> str:
    """Write a script with these fields, or raise `RequestError` if the site would refuse it."""
    draft = Draft(STARTER_SCRIPT, config, dialect)
    draft.change(fields)
    submission = job_request.to_submission(job_request.JobRequest(draft.script), config)
    job = admit(submission, user, config, purpose="preview")
    for scope in config.cluster.scopes(
        Owner(user.username, job.project.name), job.queue.name, job.spec.qos
    ):
        if 0 in (scope.rule.caps.get(QUEUED_JOBS), scope.rule.caps.get(QUEUED_TASKS)):
            raise RequestError(ErrorCode.LIMIT, f"no job may be queued {scope}")
    return draft.script


def examples(
    user: User, queue: str, exhausted_projects: set[str], config: ClusterConfig
) -> list[Example]:
    """Return an example in each dialect, for the named queue or else for any.

    `exhausted_projects` have no hours left, and so are chosen last.
    """
    candidates = list(islice(_candidate_fields(user, queue, exhausted_projects, config), MAX_TRIES))
    no_queue = "No such queue is open to you." if queue else "No queue is open to you."
    results = []
    for name, dialect in DIALECTS.items():
        script = ""
        first_problem = ""
        for fields in candidates:
            try:
                script = _admitted_script(fields, name, user, config)
                break
            except RequestError as error:
                first_problem = first_problem or as_sentence(error.message)
        problem = "" if script else first_problem or no_queue
        command = "sbatch" if name == "slurm" else "qsub"
        results.append(Example(name, dialect.title, command, script, problem))
    return results
