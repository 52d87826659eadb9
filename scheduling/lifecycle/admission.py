"""Whether the site takes a job: its project, its queue, its defaults and the limits."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from django.contrib.auth.models import User

from scheduling.config import staging_hosts
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import requirements, units
from scheduling.core.errors import ErrorCode, RequestError, excerpt, suggestion
from scheduling.core.jobspec import UNLIMITED_WALLTIME, JobSpec, Submission
from scheduling.dialects import checkpointing, hostlist
from scheduling.lifecycle import feasibility, unix_groups
from scheduling.models import Project, Queue
from scheduling.planner import limits, matching
from scheduling.planner.bounds import longest_run, smallest_size
from scheduling.planner.cluster import CPUS, INFINITE_SECONDS, MEM, UNLIMITED, Host, Owner
from scheduling.planner.placement import place_on_idle_cluster
from scheduling.planner.resource_request import can_group_by, to_resource_request

MEMORY_PER_UNKNOWN_CORE = 512 * units.MB


class Admitted(NamedTuple):
    spec: JobSpec  # With the defaults filled in, and only the queues that admit it.
    queue: Queue
    project: Project
    nodes: str  # Where it would run on an idle cluster.


def admit(
    submission: Submission, owner: User, config: ClusterConfig, *, new: bool = True
) -> Admitted:
    try:
        if submission.spec.group:
            unix_groups.check(submission, owner, projects_of(owner, config))
        project = _project(submission.spec, owner, config)
        _enter_reservation(submission.spec, owner, project, config)
        spec, nodes = _route_in_a_group(submission, owner, project, config, new)
    except RequestError as refusal:
        lines = (n for text, n in submission.lines.items() if refusal.subject in text)
        refusal.line = next(lines, None) if refusal.subject else None
        raise
    spec.project, queue = project.name, config.queues[spec.queues[0].partition("@")[0]]
    submission.warnings += _warnings(spec, submission.script, queue, config)
    return Admitted(spec, queue, project, nodes)


def projects_of(user: User, config: ClusterConfig) -> list[Project]:
    """Those that the user may charge, the default first."""
    return list(dict.fromkeys([*config.joined_by(user.pk), *config.open_projects]))


def _project(spec: JobSpec, owner: User, config: ClusterConfig) -> Project:
    allowed = projects_of(owner, config)
    if not spec.project:
        label = spec.labels.get("account", "").lower()
        if not allowed:
            message = f"{owner.username} is in no project; ask an admin to add you to one"
            raise RequestError(ErrorCode.PROJECT, message)
        return next((p for p in allowed if p.name.lower() == label), allowed[0])
    if owner.is_superuser:
        allowed += Project.objects.filter(name__iexact=spec.project)
    if found := [p for p in allowed if p.name.lower() == spec.project.lower()]:
        return next((p for p in found if p.name == spec.project), found[0])
    yours = ", ".join(project.name for project in allowed) or "none"
    message = f"you are in no project called {excerpt(spec.project)}; yours are: {yours}"
    raise RequestError(ErrorCode.PROJECT, message, spec.project)


def named_queues(spec: JobSpec, config: ClusterConfig) -> list[tuple[str, str]]:
    """Each queue that the job names, with the node pattern after its `@`."""
    if not config.default_queue:
        raise RequestError(ErrorCode.QUEUE, "this site has no queues yet")
    named = []
    for entry in spec.queues or [config.default_queue.name]:
        pattern, _, node = entry.partition("@")
        matches = [
            name for name in config.queues if fnmatchcase(name.lower(), pattern.lower() or "*")
        ]
        if not matches:
            hint = suggestion(pattern, config.queues) or f"; there are: {', '.join(config.queues)}"
            raise RequestError(
                ErrorCode.QUEUE, f"there is no queue {excerpt(pattern)}{hint}", pattern
            )
        named += [(name, node) for name in ([pattern] if pattern in config.queues else matches)]
    # As in Grid Engine, a parallel environment leads to the queues that offer it.
    if spec.parallel_environment and not spec.queues:
        named += [(name, "") for name in config.cluster.queues if (name, "") not in named]
    return named


def _route_in_a_group(
    submission: Submission, owner: User, project: Project, config: ClusterConfig, new: bool
) -> tuple[JobSpec, str]:
    """As in PBS, a job that no one group of nodes could ever hold is spread over several."""
    spec = submission.spec
    if group := spec.place_group:
        why = f"this site has no text or flag resource called {excerpt(group)}"
        if can_group_by(group, config.cluster.resources):
            why = f"the job fits on no nodes that have the same {group}"
            with suppress(RequestError):
                return route(spec, owner, project, config, new)
        submission.warnings.append(f"place=group={excerpt(group)} has no effect: {why}")
        spec = dataclasses.replace(spec, place_group="")
    return route(spec, owner, project, config, new)


def route(
    wanted: JobSpec, owner: User, project: Project, config: ClusterConfig, new: bool
) -> tuple[JobSpec, str]:
    named = named_queues(wanted, config)
    check_names(wanted, [node for _, node in named if node], config)
    admitted: list[tuple[JobSpec, str]] = []
    refusals: list[RequestError] = []
    for name, node in named:
        for destination in config.destinations(name):
            spec = (admitted[0][0] if admitted else wanted).copy()
            spec.queues = [f"{destination}@{node}" if node else destination]
            try:
                for step in dict.fromkeys((name, destination)):
                    _check_access(step, owner, project, config)
                    _check_queue(spec, config.queues[step], config, new, step == destination)
                fill_defaults(spec, config.one_of_each_size(destination), config)
                admitted.append(
                    (spec, _check_fit(spec, Owner(owner.username, project.name), config))
                )
            except RequestError as refusal:
                refusals.append(refusal)
            else:
                if name != destination:
                    admitted[0][0].labels.setdefault("sent_to", name)
                break
    if not admitted:
        telling = [
            r for r in refusals if r.error_code != ErrorCode.PARALLEL_ENVIRONMENT
        ] or refusals
        # Of several queues' objections, one to the size says more than one to the walltime.
        telling = [r for r in telling if r.error_code != ErrorCode.WALLTIME][:1] or telling
        text = "; ".join(dict.fromkeys(refusal.message for refusal in telling))
        raise RequestError(telling[0].error_code, text, telling[0].subject)
    spec, nodes = admitted[0]
    spec.queues = list(dict.fromkeys(other.queues[0] for other, _ in admitted))
    return spec, nodes


def check_names(spec: JobSpec, in_queues: list[str], config: ClusterConfig) -> None:
    hosts, offered = config.cluster.hosts, [e.name for e in config.cluster.environments]
    in_chunks = [chunk.host for chunk in spec.chunks if chunk.host]
    for name in (*spec.required_hosts, *in_chunks, *in_queues):
        if not any(host.is_called(name) for host in hosts):
            hint = suggestion(name, (host.name for host in hosts))
            raise RequestError(ErrorCode.HOST, f"there is no node {excerpt(name)}{hint}", name)
    for wish in spec.staging:
        staging_hosts.check_host(wish.host, config)
    known = {*matching.ATTRIBUTE_NAMES, *config.cluster.resources}
    for name in (
        sorted(requirements.parse(spec.requirements).names - known) if spec.requirements else ()
    ):
        hint = suggestion(name, known) or "; put a text in quotes"
        raise RequestError(
            ErrorCode.RESOURCE, f"nodes have no attribute {excerpt(name)}{hint}", name
        )
    wanted = spec.parallel_environment
    if wanted and not any(fnmatchcase(name.lower(), wanted.lower()) for name in offered):
        message = f"there is no parallel environment {excerpt(wanted)}; there are: "
        raise RequestError(
            ErrorCode.PARALLEL_ENVIRONMENT, message + (", ".join(offered) or "none"), wanted
        )


def _check_queue(spec: JobSpec, queue: Queue, config: ClusterConfig, new: bool, last: bool) -> None:
    if new and not queue.enabled:
        raise RequestError(
            ErrorCode.QUEUE_CLOSED, f"the queue {queue} takes no new jobs", queue.name
        )
    size, most = len(spec.indices), queue.max_array_size or config.site.max_array_size
    if new and size > most:
        where = f"in the queue {queue}" if queue.max_array_size else "at this site"
        raise RequestError(
            ErrorCode.ARRAY_SIZE, f"the array has {size:,} tasks; the limit {where} is {most}"
        )
    low, high = queue.min_walltime_seconds or 0, queue.max_walltime_seconds
    if spec.walltime_seconds is None:
        spec.walltime_seconds = default_walltime(queue, config, last)
        if spec.walltime_seconds is None:
            return
    seconds = spec.walltime_seconds or UNLIMITED
    if not low <= seconds <= (high or UNLIMITED):
        asked = units.clock(seconds) if spec.walltime_seconds else "unlimited"
        side, limit = ("below the minimum", low) if seconds < low else ("above the maximum", high)
        message = f"walltime {asked} is {side} of the queue {queue}, {units.clock(limit or 0)}"
        raise RequestError(ErrorCode.WALLTIME, message)


def default_walltime(queue: Queue, config: ClusterConfig, last: bool) -> int | None:
    """None leaves it to the queue that this one routes to."""
    if (own := queue.default_walltime_seconds or queue.max_walltime_seconds) or not last:
        return own
    usual = config.site.default_walltime_seconds
    return max(usual, queue.min_walltime_seconds or 0) if usual else UNLIMITED_WALLTIME


def fill_defaults(
    spec: JobSpec, hosts: list[Host], config: ClusterConfig, *, for_many_jobs: bool = False
) -> None:
    if spec.mem_is_default:
        spec.clear_memory()
    for chunk in spec.chunks:
        chunk.ncpus = chunk.ncpus or config.site.default_ncpus
    ways = (spec.mem_per_cpu_bytes, spec.mem_per_gpu_bytes, spec.mem_per_node_bytes)
    if spec.mem_per_job_bytes or any(way is not None for way in ways):
        return
    known = [h.capacity for h in hosts if UNLIMITED not in (h.capacity[CPUS], h.capacity[MEM])]
    per_core = min((has[MEM] // has[CPUS] for has in known), default=MEMORY_PER_UNKNOWN_CORE)
    per_core = max(per_core // units.MB, 1) * units.MB
    spec.mem_is_default = not any(chunk.mem_bytes for chunk in spec.chunks)
    for chunk in spec.chunks:
        usual = config.site.default_mem_bytes or per_core * (chunk.ncpus or 1)
        if for_many_jobs:  # A reservation's cores are of no use without their part of the memory.
            usual = max(usual, per_core * (chunk.ncpus or 1))
        chunk.mem_bytes = chunk.mem_bytes or usual
    # Many sites use mem_free as the request itself, so the default limit is never below it.
    free = max(spec.minimums.get(name, 0) for name in ("mem_free", "virtual_free"))
    if spec.mem_is_default and free > spec.total_mem_bytes:
        spec.mem_per_node_bytes = free - spec.total_mem_bytes


def _check_fit(spec: JobSpec, owner: Owner, config: ClusterConfig) -> str:
    cluster = config.cluster
    resolved = matching.resolve(cluster, to_resource_request(spec, cluster.resources))
    if not (found := place_on_idle_cluster(cluster, resolved)):
        raise feasibility.explain_unsatisfiable(spec, resolved, config)
    seconds = longest_run(cluster, resolved, spec.walltime_seconds)
    for scope in cluster.scopes(owner, found[0].queue):
        least = smallest_size(cluster, resolved, found[0])
        if message := limits.explain_over_limit(scope, least, seconds or INFINITE_SECONDS):
            raise RequestError(ErrorCode.LIMIT, message)
    return hostlist.fold(grant.host.name for grant in found[1])


def has_access(queue: str, user: User, project: Project | None, config: ClusterConfig) -> bool:
    users, projects = config.access_lists[queue]
    return not (users or projects) or user in users or project in projects


def _check_access(queue: str, owner: User, project: Project, config: ClusterConfig) -> None:
    if not has_access(queue, owner, project, config):
        message = f"the queue {queue} is not open to {owner} or to the project {project}"
        raise RequestError(ErrorCode.PERMISSION, message)


def _enter_reservation(spec: JobSpec, owner: User, project: Project, config: ClusterConfig) -> None:
    """PBS names a reservation as a queue."""
    named = spec.queues[0] if len(spec.queues) == 1 else ""
    if re.fullmatch(r"[RSM]\d+(\.[\w.-]+)?", named) and named not in config.queues:
        spec.reservation, spec.queues = named, []
    if not spec.reservation:
        return
    reservation = config.reservation(spec.reservation)
    invited = owner in reservation.users.all() or project in reservation.projects.all()
    if not (
        owner.is_superuser
        or owner.pk == reservation.owner_id
        or (invited and not reservation.maintenance)
    ):
        raise RequestError(
            ErrorCode.PERMISSION, f"the reservation {reservation} is not open to {owner}"
        )
    # A lead cannot give others the nodes of a queue that is closed to them.
    if reservation.queue in config.queues and owner.pk != reservation.owner_id:
        _check_access(reservation.queue, owner, project, config)
    spec.reservation, length = str(reservation.id), reservation.duration_seconds
    if spec.walltime_seconds and spec.walltime_seconds > length and not spec.walltime_is_default:
        limit = f"the reservation {reservation}, {units.clock(length)}"
        raise RequestError(
            ErrorCode.WALLTIME,
            f"walltime {units.clock(spec.walltime_seconds)} is longer than {limit}",
        )
    spec.walltime_is_default = spec.walltime_is_default or not spec.walltime_seconds


def _warnings(spec: JobSpec, script: str, queue: Queue, config: ClusterConfig) -> Iterator[str]:
    if spec.harvest and not spec.rerunnable:
        yield "--harvest has no effect: a workstation takes only jobs that may be run again"
    for name in spec.queues if not (spec.rerunnable or spec.reservation) else ():
        rule = config.cluster.queues[name.partition("@")[0]]
        if rule.preemption == "requeue" and not rule.urgent:
            yield f"the job is not rerunnable, so it is cancelled if it is preempted in {rule.name}"
    if not checkpointing.is_asked_for(spec):
        return
    if not (chosen := checkpointing.choose(spec, queue.checkpoint, None)):
        yield "an interactive job takes no checkpoints"
    elif chosen.method == "signal" and script and "FAIRWAY_CHECKPOINT_DIR" not in script:
        yield "checkpoints are taken only if the job saves its state in $FAIRWAY_CHECKPOINT_DIR"
    elif chosen.method == "criu" and spec.node_count > 1:
        yield "CRIU takes no checkpoints of a job on several nodes"
    elif chosen.method == "criu" and not any(h.facts["criu"] for h in config.hosts_of(queue.name)):
        yield f"no checkpoints will be taken: no node of the queue {queue} has CRIU"
