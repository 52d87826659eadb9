"""A first script for each system. Each has been through admission, as a submission would."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from django.contrib.auth.models import User

from portal.cluster_guide import queues
from portal.composer.draft import FIRST_SCRIPT, Draft, sentence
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
    dialect: str
    title: str
    command: str  # That submits it.
    script: str  # Empty if the site would take none.
    problem: str = ""  # Why not.


def _request(queue: str, end: str, project: Project, config: ClusterConfig) -> dict[str, Any]:
    steps, hosts = (config.queues[queue], config.queues[end]), config.hosts_of(end)
    shortest = max(step.min_walltime_seconds or 0 for step in steps)
    longest = min(step.max_walltime_seconds or UNLIMITED for step in steps)
    half_a_node = max((host.capacity[MEM] for host in hosts), default=UNLIMITED) // 2
    request = {
        "name": "hello",
        "queue": queue,
        "project": project.name,
        "cores": 1,
        "memory": max(min(units.GB, half_a_node) // units.MB, 1) * units.MB,
        "walltime": min(max(WALLTIME_SECONDS, shortest), longest),
    }
    return request | ({"harvest": True} if hosts and all(h.harvested for h in hosts) else {})


def _requests(
    user: User, queue: str, spent: set[str], config: ClusterConfig
) -> Iterator[dict[str, Any]]:
    """Those that would start come first, and among them the user's usual queue and project."""
    ways = [
        (name, end, project)
        for name, projects in queues.open_to(user, config).items()
        if queue.lower() in ("", name.lower())
        for project in filter(None, projects)
        for end in queues.ways_on(name, user, project, config)
    ]

    def drawbacks(way: tuple[str, str, Project]) -> tuple[bool, ...]:
        name, end, project = way
        is_usual = config.queues[name] == config.default_queue
        return project.name in spent, not config.queues[end].started, not is_usual

    return (_request(*way, config) for way in sorted(ways, key=drawbacks))


def _script(request: dict[str, Any], dialect: str, user: User, config: ClusterConfig) -> str:
    draft = Draft(FIRST_SCRIPT, config, dialect)
    draft.change(request)
    job = admit(job_request.read(job_request.JobRequest(draft.script), config), user, config)
    for scope in config.cluster.scopes(Owner(user.username, job.project.name), job.queue.name):
        if 0 in (scope.rule.caps.get(QUEUED_JOBS), scope.rule.caps.get(QUEUED_TASKS)):
            raise RequestError(ErrorCode.LIMIT, f"no job may be queued {scope}")
    return draft.script


def examples(user: User, queue: str, spent: set[str], config: ClusterConfig) -> list[Example]:
    """For that queue, or else any. `spent` names the projects that have no hours left."""
    found, requests = [], list(islice(_requests(user, queue, spent, config), MAX_TRIES))
    for name, dialect in DIALECTS.items():
        script, problems = "", []
        for request in requests:
            try:
                script = _script(request, name, user, config)
                break
            except RequestError as refusal:
                problems.append(sentence(refusal.message))
        problem = (
            ""
            if script
            else next(iter(problems), f"No {'such ' * bool(queue)}queue is open to you.")
        )
        command = "sbatch" if name == "slurm" else "qsub"
        found.append(Example(name, dialect.title, command, script, problem))
    return found
