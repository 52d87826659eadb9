"""Deciding whether the site accepts a job, and for which project and queues.

Admission checks access, the queues' limits, and that the job could run on an idle cluster. It saves
nothing, so previews and changes to a job use it too. submit.py stores an admitted job.
"""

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
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, excerpt
from scheduling.core.jobspec import JobSpec, Submission
from scheduling.core.name_patterns import WILDCARD
from scheduling.dialects import checkpointing, hostlist
from scheduling.lifecycle import (
    feasibility,
    het_admission,
    qos,
    queue_terms,
    submit_filter,
    unix_groups,
)
from scheduling.lifecycle.job_defaults import default_walltime, fill_defaults
from scheduling.models import Project, Queue
from scheduling.planner import billing, limits, matching
from scheduling.planner.bounds import longest_run
from scheduling.planner.cluster import INFINITE_SECONDS, UNLIMITED, Owner
from scheduling.planner.placement import place_on_idle_cluster
from scheduling.planner.resource_request import can_group_by, to_resource_request

MAX_NAMED_QUEUES = 1000  # Each `queue@node` counts, and each match of a pattern.
# Each of these is compared with every node.
MAX_NODE_WILDCARDS = 100
MAX_STAGING_HOSTS = 100
_PBS_RESERVATION_ID = re.compile(r"[RSM]\d+(\.[\w.-]+)?")


class Admitted(NamedTuple):
    """A job that the site accepts."""

    spec: JobSpec  # With the defaults filled in, and only the queues that admit the job.
    queue: Queue  # The first of those queues.
    project: Project
    nodes: str  # Where the job would run on an idle cluster.
    later_components: tuple["Admitted", ...] = ()  # Of a heterogeneous job.

    @property
    def components(self) -> tuple["Admitted", ...]:
        return (self, *self.later_components)


class NamedQueue(NamedTuple):
    """A queue that a job asks for, as in `queue@node`."""

    name: str
    node_pattern: str  # Empty for any node.


class Routed(NamedTuple):
    """A request as a queue admits it, and the nodes that it would get on an idle cluster."""

    spec: JobSpec
    nodes: str


def admit(
    submission: Submission,
    owner: User,
    config: ClusterConfig,
    *,
    is_new: bool = True,
    purpose: submit_filter.Purpose | None = "submit",
) -> Admitted:
    """Accept a submission and add to its warnings, or raise `RequestError`.

    `is_new` is false for a job that is in its queue already. Such a job may stay in a queue that
    has been closed, or whose limit on the size of arrays has been lowered.

    The site's filter is told the `purpose`. With none, it has passed the request already.
    """
    if purpose:
        submit_filter.apply(submission, owner, config.site, purpose)
    if submission.spec.walltime_is_granted:
        return _admit_with_granted_walltime(submission, owner, config, is_new)
    if not submission.later_components:
        return _admit_one(submission, owner, config, is_new)
    het_admission.prepare(submission)
    components = _admit_components(submission, owner, config)
    if het_admission.share_walltime(submission, [each.spec for each in components]):
        components = _admit_components(submission, owner, config)
    het_admission.check_together([each.spec for each in components], owner.username, config)
    warnings = (warning for each in submission.components for warning in each.warnings)
    submission.warnings = list(dict.fromkeys(warnings))
    return components[0]._replace(later_components=tuple(components[1:]))


def _admit_with_granted_walltime(
    submission: Submission, owner: User, config: ClusterConfig, is_new: bool
) -> Admitted:
    """Admit a job that an admin has lengthened. If need be, judge it as if it were short."""
    spec = submission.spec
    with suppress(RequestError):
        admitted = _admit_one(submission, owner, config, is_new)
        spec.walltime_is_granted = admitted.spec.walltime_is_granted = False
        return admitted
    granted_seconds = spec.walltime_seconds
    names = (queue.name for queue in named_queues(spec, config))
    queues = {queue for name in names for queue in (name, *config.destinations(name))}
    spec.walltime_seconds = max(config.queues[name].min_walltime_seconds or 1 for name in queues)
    try:
        admitted = _admit_one(submission, owner, config, is_new)
    finally:
        spec.walltime_seconds = granted_seconds
    admitted.spec.walltime_seconds = granted_seconds
    submission.warnings.append("the walltime is over a limit, by an admin's leave")
    return admitted


def _admit_components(leader: Submission, owner: User, config: ClusterConfig) -> list[Admitted]:
    admitted = []
    for offset, component in enumerate(leader.components):
        try:
            admitted.append(_admit_one(component, owner, config, is_new=True))
        except RequestError as error:
            error.message += f" (component {offset})"
            raise
    return admitted


def _admit_one(
    submission: Submission, owner: User, config: ClusterConfig, is_new: bool
) -> Admitted:
    try:
        if submission.spec.group:
            unix_groups.check(submission, owner, chargeable_projects(owner, config))
        project = _choose_project(submission.spec, owner, config)
        _admit_to_reservation(submission.spec, owner, project, config)
        chosen = qos.choose(submission, owner, project, config, is_new=is_new)
        with_qos = submission
        if chosen != submission.spec.qos:  # The caller's copy stays as the user gave it.
            with_qos = dataclasses.replace(
                submission, spec=dataclasses.replace(submission.spec, qos=chosen)
            )
        spec, nodes = _route_with_node_group(with_qos, owner, project, config, is_new)
    except RequestError as error:
        error.line = _line_number_of(error.subject, submission)
        raise
    spec.project = project.name
    queue = config.queues[spec.queues[0].partition("@")[0]]
    submission.warnings += _rerun_warnings(spec, config)
    submission.warnings += queue_terms.warnings(submission.spec, spec, queue, config.site)
    if checkpointing.is_requested(spec):
        submission.warnings += _checkpoint_warnings(spec, submission.script, queue, config)
    return Admitted(spec, queue, project, nodes)


def _line_number_of(subject: str, submission: Submission) -> int | None:
    """Return the line of the script's first directive that mentions an error's subject."""
    if not subject:
        return None
    return next((number for text, number in submission.lines.items() if subject in text), None)


def chargeable_projects(user: User, config: ClusterConfig) -> list[Project]:
    """Return the projects that the user may charge, with the user's default project first."""
    projects = dict.fromkeys([*config.member_projects(user.pk), *config.open_projects])
    default_id = user.profile.default_project_id if hasattr(user, "profile") else None
    return sorted(projects, key=lambda project: project.pk != default_id)


def _choose_project(spec: JobSpec, owner: User, config: ClusterConfig) -> Project:
    """Return the project that the job names, or that its account label names, or the default."""
    allowed = chargeable_projects(owner, config)
    if not spec.project:
        if not allowed:
            message = f"{owner.username} is in no project; ask an admin to add you to one"
            raise RequestError(ErrorCode.PROJECT, message)
        label = spec.labels.get("account", "").lower()
        return next((project for project in allowed if project.name.lower() == label), allowed[0])
    if owner.is_superuser:
        allowed += Project.objects.filter(name__iexact=spec.project)
    matches = [project for project in allowed if project.name.lower() == spec.project.lower()]
    if matches:  # Letter case decides only between projects whose names differ in nothing else.
        return next((project for project in matches if project.name == spec.project), matches[0])
    names = ", ".join(project.name for project in allowed) or "none"
    message = f"you are in no project called {excerpt(spec.project)}; yours are: {names}"
    raise RequestError(ErrorCode.PROJECT, message, spec.project)


def named_queues(spec: JobSpec, config: ClusterConfig) -> list[NamedQueue]:
    """Return the queues that the job asks for, with wildcards expanded, or the default queue."""
    if not config.default_queue:
        raise RequestError(ErrorCode.QUEUE, "this site has no queues yet")
    named: dict[NamedQueue, None] = {}
    for count, entry in enumerate(dict.fromkeys(spec.queues or [config.default_queue.name]), 1):
        pattern, _, node_pattern = entry.partition("@")
        for name in _queues_matching(pattern, config):
            named[NamedQueue(name, node_pattern)] = None
        if max(count, len(named)) > max(MAX_NAMED_QUEUES, len(config.queues)):
            message = f"a job may name {MAX_NAMED_QUEUES:,} queues at most"
            raise RequestError(ErrorCode.TOO_BIG, message)
    # As in Grid Engine, a parallel environment leads to the queues that offer it.
    if spec.parallel_environment and not spec.queues:
        named |= dict.fromkeys(NamedQueue(name, "") for name in config.cluster.queues)
    return list(named)


def _queues_matching(pattern: str, config: ClusterConfig) -> list[str]:
    matches = [name for name in config.queues if fnmatchcase(name.lower(), pattern.lower() or "*")]
    if not matches:
        hint = did_you_mean(pattern, config.queues) or f"; there are: {', '.join(config.queues)}"
        raise RequestError(ErrorCode.QUEUE, f"there is no queue {excerpt(pattern)}{hint}", pattern)
    return [pattern] if pattern in config.queues else matches


def _route_with_node_group(
    submission: Submission, owner: User, project: Project, config: ClusterConfig, is_new: bool
) -> Routed:
    """Route the job, dropping its `place=group` with a warning if that can never be met.

    As in PBS, a job that no single group of nodes could hold is spread over several groups.
    """
    spec = submission.spec
    if group := spec.place_group:
        if can_group_by(group, config.cluster.resources):
            with suppress(RequestError):
                return route(spec, owner, project, config, is_new)
            reason = f"the job fits on no nodes that have the same {group}"
        else:
            reason = f"this site has no text or flag resource called {excerpt(group)}"
        submission.warnings.append(f"place=group={excerpt(group)} has no effect: {reason}")
        spec = dataclasses.replace(spec, place_group="")
    return route(spec, owner, project, config, is_new)


def route(
    requested: JobSpec, owner: User, project: Project, config: ClusterConfig, is_new: bool
) -> Routed:
    """Return a copy of the request with its defaults and with only the queues that admit it.

    A routing queue passes the job to the first of its destinations that admits it. The first queue
    to admit the job sets the defaults, and any later queue must admit the job with those.
    """
    named = named_queues(requested, config)
    check_names(requested, [queue.node_pattern for queue in named if queue.node_pattern], config)
    requested = dataclasses.replace(requested, queues=[])  # So that no copy repeats a long list.
    first: Routed | None = None
    admitting_queues: list[str] = []
    errors: list[RequestError] = []
    for name, node_pattern in named:
        for destination in config.destinations(name):
            spec = (first.spec if first else requested).copy()
            spec.queues = [f"{destination}@{node_pattern}" if node_pattern else destination]
            try:
                if name != destination:
                    _check_access(name, owner, project, config)
                    _check_queue(spec, config.queues[name], config, is_new, is_destination=False)
                _check_access(destination, owner, project, config)
                qos.check_queue(spec, destination, config)
                _check_queue(spec, config.queues[destination], config, is_new, is_destination=True)
                _size_for_queue(spec, destination, first, config)
                nodes = _check_fit(spec, Owner(owner.username, project.name), config)
            except RequestError as error:
                errors.append(error)
                continue
            first = first or Routed(spec, nodes)
            admitting_queues += spec.queues
            if name != destination:
                first.spec.labels.setdefault("sent_to", name)
            break
    if not first:
        raise _combine_errors(errors)
    first.spec.queues = list(dict.fromkeys(admitting_queues))
    return first


def _size_for_queue(spec: JobSpec, name: str, first: Routed | None, config: ClusterConfig) -> None:
    """Give a request the queue's defaults and terms. It has one size in all of its queues."""
    fill_defaults(spec, config.one_of_each_size(name), config, config.queues[name])
    cpus = spec.total_cpus
    queue_terms.apply(spec, config.queues[name])
    if first and (spec.total_cpus != cpus or _node_terms(spec) != _node_terms(first.spec)):
        raise RequestError(ErrorCode.NEVER_FITS, f"the queue {name} would change the job's size")


def _node_terms(spec: JobSpec) -> tuple[object, ...]:
    return spec.exclusive, spec.chunks_per_node, spec.mem_per_node_bytes == 0


def _combine_errors(errors: list[RequestError]) -> RequestError:
    """Return the most useful error for a job that each of its queues has refused."""
    # A queue that lacks the job's parallel environment was never a real candidate.
    relevant = [error for error in errors if error.error_code != ErrorCode.PARALLEL_ENVIRONMENT]
    relevant = relevant or errors
    # Any other error, such as one about the job's size, explains more than one about walltime.
    not_walltime = [error for error in relevant if error.error_code != ErrorCode.WALLTIME]
    shown = not_walltime[:1] or relevant
    message = "; ".join(dict.fromkeys(error.message for error in shown))
    return RequestError(shown[0].error_code, message, shown[0].subject)


def check_names(spec: JobSpec, node_patterns: list[str], config: ClusterConfig) -> None:
    """Refuse a request that names an unknown node, node attribute or parallel environment.

    `node_patterns` are those that the request gives with its queues, as in `queue@node`.
    """
    hosts = config.cluster.hosts
    staging = dict.fromkeys(transfer.host for transfer in spec.staging)
    wildcards = {pattern for pattern in node_patterns if WILDCARD.search(pattern)}
    for found, limit, what in (
        (staging, MAX_STAGING_HOSTS, "hosts for staging"),
        (wildcards, MAX_NODE_WILDCARDS, "patterns of nodes with its queues"),
    ):
        if len(found) > limit:
            raise RequestError(ErrorCode.TOO_BIG, f"a job may name {limit} {what} at most")
    chunk_hosts = [chunk.host for chunk in spec.chunks if chunk.host]
    for name in dict.fromkeys((*spec.required_hosts, *chunk_hosts, *node_patterns)):
        if not config.cluster.index.called([name]):
            hint = did_you_mean(name, (host.name for host in hosts))
            raise RequestError(ErrorCode.HOST, f"there is no node {excerpt(name)}{hint}", name)
    for host in staging:
        staging_hosts.check_host(host, config)
    if spec.requirements:
        known = {*matching.ATTRIBUTE_NAMES, *config.cluster.resources}
        if unknown := requirements.parse(spec.requirements).names - known:
            name = min(unknown)
            hint = did_you_mean(name, known) or "; put a text in quotes"
            message = f"nodes have no attribute {excerpt(name)}{hint}"
            raise RequestError(ErrorCode.RESOURCE, message, name)
    if pattern := spec.parallel_environment:
        offered = [environment.name for environment in config.cluster.environments]
        if not any(fnmatchcase(name.lower(), pattern.lower()) for name in offered):
            names = ", ".join(offered) or "none"
            message = f"there is no parallel environment {excerpt(pattern)}; there are: {names}"
            raise RequestError(ErrorCode.PARALLEL_ENVIRONMENT, message, pattern)


def _check_queue(
    spec: JobSpec, queue: Queue, config: ClusterConfig, is_new: bool, *, is_destination: bool
) -> None:
    """Check the queue's own limits. A job with no walltime gets the queue's default first."""
    if is_new:
        if not queue.enabled:
            message = f"the queue {queue} takes no new jobs"
            raise RequestError(ErrorCode.QUEUE_CLOSED, message, queue.name)
        _check_array_size(len(spec.indices), queue, config)
    if spec.walltime_seconds is None:
        spec.walltime_seconds = default_walltime(queue, config, is_destination)
        qos.shorten_default_walltime(spec, config)
    if spec.walltime_seconds is not None:
        qos.check_walltime(spec, config)
        _check_walltime(spec.walltime_seconds, queue, qos.overrides_queue_walltime(spec, config))


def _check_array_size(size: int, queue: Queue, config: ClusterConfig) -> None:
    max_size = queue.max_array_size or config.site.max_array_size
    if size > max_size:
        where = f"in the queue {queue}" if queue.max_array_size else "at this site"
        message = f"the array has {size:,} tasks; the limit {where} is {max_size}"
        raise RequestError(ErrorCode.ARRAY_SIZE, message)


def _check_walltime(walltime_seconds: int, queue: Queue, may_be_longer: bool) -> None:
    seconds = walltime_seconds or UNLIMITED
    minimum = queue.min_walltime_seconds or 0
    maximum = queue.max_walltime_seconds or UNLIMITED
    if seconds < minimum:
        problem = f"below the minimum of the queue {queue}, {units.format_duration(minimum)}"
    elif seconds > maximum and not may_be_longer:
        problem = f"above the maximum of the queue {queue}, {units.format_duration(maximum)}"
    else:
        return
    asked = units.format_duration(seconds) if walltime_seconds else "unlimited"
    raise RequestError(ErrorCode.WALLTIME, f"walltime {asked} is {problem}")


def _check_fit(spec: JobSpec, owner: Owner, config: ClusterConfig) -> str:
    """Refuse a job that an idle cluster or a limit could never hold. Return the nodes it gets."""
    cluster = config.cluster
    resolved = matching.resolve(cluster, to_resource_request(spec, cluster.resources))
    placement = place_on_idle_cluster(cluster, resolved)
    if not placement:
        raise feasibility.explain_unsatisfiable(spec, resolved, config)
    candidate, assignments = placement
    seconds = longest_run(cluster, resolved, spec.walltime_seconds) or INFINITE_SECONDS
    scopes = cluster.scopes(owner, candidate.queue, spec.qos)
    if message := limits.explain_over_caps(cluster, resolved, candidate, scopes):
        raise RequestError(ErrorCode.LIMIT, message)
    if scopes:
        rate = billing.rate_range(cluster, resolved, candidate).least
        rate = rate.times(cluster.charge_factor(spec.qos))
        for scope in scopes:
            if message := limits.explain_over_limit(scope, rate, seconds):
                raise RequestError(ErrorCode.LIMIT, message)
    return hostlist.fold(assignment.host.name for assignment in assignments)


def has_access(queue: str, user: User, project: Project | None, config: ClusterConfig) -> bool:
    """Return whether the queue is open to everyone, or to the user, a group or the project."""
    users, projects = config.access_lists[queue]
    groups = config.queues[queue].unix_groups
    is_listed = user in users or project in projects or unix_groups.is_in_any(user, groups)
    return is_listed or not (users or projects or groups)


def _check_access(queue: str, owner: User, project: Project, config: ClusterConfig) -> None:
    if not has_access(queue, owner, project, config):
        message = f"the queue {queue} is not open to {owner} or to the project {project}"
        raise RequestError(ErrorCode.PERMISSION, message)


def _admit_to_reservation(
    spec: JobSpec, owner: User, project: Project, config: ClusterConfig
) -> None:
    """If the job names an advance reservation, check that it may run there, and store the id."""
    only_queue = spec.queues[0] if len(spec.queues) == 1 else ""
    if _PBS_RESERVATION_ID.fullmatch(only_queue) and only_queue not in config.queues:
        spec.reservation = only_queue  # PBS names a reservation as if it were a queue.
        spec.queues = []
    if not spec.reservation:
        return
    reservation = config.reservation(spec.reservation)
    is_own = owner.pk == reservation.owner_id
    is_listed = owner in reservation.users.all() or project in reservation.projects.all()
    if not (owner.is_superuser or is_own or (is_listed and not reservation.maintenance)):
        message = f"the reservation {reservation} is not open to {owner}"
        raise RequestError(ErrorCode.PERMISSION, message)
    # A lead cannot give others the nodes of a queue that is closed to them.
    if reservation.queue in config.queues and not is_own:
        _check_access(reservation.queue, owner, project, config)
    spec.reservation = str(reservation.id)
    if not spec.walltime_seconds:
        spec.walltime_is_default = True
    elif spec.walltime_seconds > reservation.duration_seconds and not spec.walltime_is_default:
        message = (
            f"walltime {units.format_duration(spec.walltime_seconds)} is longer than "
            f"the reservation {reservation}, {units.format_duration(reservation.duration_seconds)}"
        )
        raise RequestError(ErrorCode.WALLTIME, message)


def _rerun_warnings(spec: JobSpec, config: ClusterConfig) -> Iterator[str]:
    """Yield the consequences of not being rerunnable that the job's owner may not expect."""
    if spec.rerunnable:
        return
    if spec.harvest:
        yield "--harvest has no effect: a workstation takes only jobs that may be run again"
    if spec.reservation:
        return
    for entry in spec.queues:
        rule = config.cluster.queue_rule(entry.partition("@")[0], spec.qos)
        if rule.preemption == "requeue":
            yield f"the job is not rerunnable, so it is cancelled if it is preempted in {rule.name}"


def _checkpoint_warnings(
    spec: JobSpec, script: str, queue: Queue, config: ClusterConfig
) -> Iterator[str]:
    """Yield the reason, if there is one, why a job that asks for checkpoints may get none."""
    chosen = checkpointing.choose(spec, queue.checkpoint, None)
    if not chosen:
        yield "an interactive job takes no checkpoints"
    elif chosen.method == "signal" and script and "FAIRWAY_CHECKPOINT_DIR" not in script:
        yield "checkpoints are taken only if the job saves its state in $FAIRWAY_CHECKPOINT_DIR"
    elif chosen.method == "criu":
        if spec.node_count > 1:
            yield "CRIU takes no checkpoints of a job on several nodes"
        elif not any(host.facts["criu"] for host in config.hosts_of(queue.name)):
            yield f"no checkpoints will be taken: no node of the queue {queue} has CRIU"
