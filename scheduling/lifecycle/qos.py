"""Choosing a job's QOS at admission, and checking the job against it."""

from django.contrib.auth.models import User

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import JobSpec, Submission
from scheduling.models import Profile, Project, Qos
from scheduling.planner.cluster import UNLIMITED


def may_use(qos: Qos, user: User, project: Project | None) -> bool:
    """Return whether the QOS is open to everyone, or lists the user or the project."""
    users, projects = qos.users.all(), qos.projects.all()
    return not (users or projects) or user in users or project in projects


def is_offered_in(qos: Qos, queue: str) -> bool:
    names = [each.name for each in qos.queues.all()]
    return not names or queue in names


def choose(
    submission: Submission, owner: User, project: Project, config: ClusterConfig, *, is_new: bool
) -> str:
    """Return the name of the job's QOS, or "" for none. Only a new job gets a default."""
    spec = submission.spec
    if not config.qos:
        if spec.qos:
            option = "--qos" if "slurm" in (spec.dialect, spec.second_dialect) else "-l qos"
            submission.warnings.append(f"{option} has no effect: this site has no QOS")
            spec.qos = ""
        return ""
    if spec.qos:
        matches = [name for name in config.qos if name.lower() == spec.qos.lower()]
        wanted = [spec.qos] if spec.qos in matches else matches
    elif not (wanted := _defaults(owner, project, config) if is_new else []):
        return ""
    usable = [name for name, qos in config.qos.items() if may_use(qos, owner, project)]
    if chosen := next((name for name in wanted if name in usable), ""):
        return chosen
    problem = f"there is no QOS {excerpt(spec.qos)}"
    if wanted:
        problem = f"the QOS {wanted[0]} is not open to {owner} or to the project {project}"
    message = f"{problem}; yours are: {', '.join(usable) or 'none'}"
    raise RequestError(ErrorCode.QOS, message, spec.qos)


def _defaults(owner: User, project: Project, config: ClusterConfig) -> list[str]:
    """Return the default of the user, of the project and of the site, as far as they have one."""
    of_user = Profile.objects.filter(user=owner).values_list("default_qos", flat=True).first()
    names = {qos.pk: name for name, qos in config.qos.items()}
    ids = (of_user, project.default_qos_id, config.site.default_qos_id)
    return [names[pk] for pk in ids if pk in names]


def check_queue(spec: JobSpec, queue: str, config: ClusterConfig) -> None:
    """Refuse a job whose QOS is not offered in the queue that would run it."""
    if (qos := config.qos.get(spec.qos)) and not is_offered_in(qos, queue):
        names = ", ".join(each.name for each in qos.queues.all())
        message = f"the QOS {qos} is not for the queue {queue}, only for {names}"
        raise RequestError(ErrorCode.QOS, message, qos.name)


def overrides_queue_walltime(spec: JobSpec, config: ClusterConfig) -> bool:
    qos = config.qos.get(spec.qos)
    return bool(qos and qos.overrides_queue_walltime)


def shorten_default_walltime(spec: JobSpec, config: ClusterConfig) -> None:
    """Cut a walltime that the job did not ask for down to the longest of its QOS."""
    qos = config.qos.get(spec.qos)
    if qos and qos.max_walltime_seconds and spec.walltime_seconds is not None:
        spec.walltime_seconds = min(spec.walltime_seconds or UNLIMITED, qos.max_walltime_seconds)


def check_walltime(spec: JobSpec, config: ClusterConfig) -> None:
    qos, seconds = config.qos.get(spec.qos), spec.walltime_seconds
    if qos and (longest := qos.max_walltime_seconds) and (seconds or UNLIMITED) > longest:
        asked = units.format_duration(seconds) if seconds else "unlimited"
        most = units.format_duration(longest)
        message = f"walltime {asked} is above the maximum of the QOS {qos}, {most}"
        raise RequestError(ErrorCode.LIMIT, message)
