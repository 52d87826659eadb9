"""What a heterogeneous job must meet as a whole, beyond the admission of each component."""

from collections.abc import Sequence
from dataclasses import replace

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Condition, JobSpec, Submission
from scheduling.dialects.slurm import components as slurm_components
from scheduling.planner import hetjobs
from scheduling.planner.backlog import JobClass
from scheduling.planner.cluster import Owner
from scheduling.planner.matching import resolve
from scheduling.planner.resource_request import to_resource_request

# A later component runs this in place of the job's script, until the scheduler stops it.
HOLD_NODES = "#!/bin/sh\nPATH=/usr/bin:/bin\nwhile :; do sleep 86400; done\n"


def prepare(leader: Submission) -> None:
    """Move what concerns the whole job to its first component, and give the rest no script."""
    components = leader.components
    for component in components:
        slurm_components.check(component.spec)
    leader.conditions = _all_conditions(components)
    is_held = any(component.hold for component in components)
    leader.spec.immediate = any(component.spec.immediate for component in components)
    is_rerunnable = all(component.spec.rerunnable for component in components)
    for component in components:
        component.hold = is_held
        component.spec.rerunnable = is_rerunnable
    for component in leader.later_components:
        component.conditions = None
        component.script = HOLD_NODES
        component.arguments = []
        leave_only_resources(component.spec)


def _all_conditions(components: list[Submission]) -> list[Condition] | None:
    distinct = {tuple(each.conditions): None for each in components if each.conditions}
    conditions = list(dict.fromkeys(each for conditions in distinct for each in conditions))
    if len(distinct) > 1 and any(condition.alternative for condition in conditions):
        message = "components that have different dependencies cannot join them by ?"
        raise RequestError(ErrorCode.DEPENDENCY, message)
    return conditions or None


def leave_only_resources(spec: JobSpec) -> None:
    """Take from a later component all that is about the script."""
    spec.interpreter = ["/bin/sh"]
    spec.stdin = spec.stdout = "/dev/null"
    spec.stderr = spec.mail_events = spec.checkpoint = spec.checkpoint_method = ""
    spec.interactive = ""
    spec.container_is_for_steps = bool(spec.container)
    spec.immediate = spec.launch_failure_is_error = False
    spec.checkpoint_seconds = spec.requeue_exit_code = spec.error_exit_code = None
    spec.staging = []
    spec.warning_signals = [
        replace(each, scope="steps") for each in spec.warning_signals if each.scope != "script"
    ]


def share_walltime(leader: Submission, admitted: Sequence[JobSpec]) -> bool:
    """Give all the components the shortest walltime, since the job ends when any of them does.

    `admitted` has their requests with the queues' defaults. Returns whether any has changed.
    """
    if len({spec.walltime_seconds for spec in admitted}) == 1:
        return False
    shortest = min(spec.walltime_seconds for spec in admitted if spec.walltime_seconds)
    if any(each.spec.walltime_seconds not in (None, shortest) for each in leader.components):
        limit = units.format_duration(shortest)
        leader.warnings.append(f"the components end together, so each has the time limit {limit}")
    for component in leader.components:
        component.spec.walltime_seconds = shortest
    return True


def check_together(specs: Sequence[JobSpec], user: str, config: ClusterConfig) -> None:
    """Refuse admitted components that could never all run at the same time."""
    if len({spec.reservation for spec in specs}) > 1:
        message = "the components of a heterogeneous job must all be in the same reservation"
        raise RequestError(ErrorCode.UNSUPPORTED, message)
    cluster = config.cluster
    components = []
    for offset, spec in enumerate(specs):
        resolved = resolve(cluster, to_resource_request(spec, cluster.resources))
        job_class = JobClass(resolved, Owner(user, spec.project))
        components.append(hetjobs.Component(offset, job_class, resolved.candidates))
    if not all(each.candidates for each in components) or not hetjobs.fit_on_idle_cluster(
        cluster, components
    ):
        message = "each component fits by itself, but the nodes cannot hold them all at once"
        raise RequestError(ErrorCode.NEVER_FITS, message)
    if message := hetjobs.explain_over_limit(cluster, components):
        raise RequestError(ErrorCode.LIMIT, message.replace("its", "the job's", 1))
