"""Checking Unix groups: a queue's, and the one that a job asks for, which its node checks again."""

from django.contrib.auth.models import User

from nodes.agent.util import accounts
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import Submission
from scheduling.models import Project


def check(submission: Submission, owner: User, own_projects: list[Project]) -> None:
    """Refuse a required group that the owner is not in, and resolve PBS's `group_list`.

    `group_list` may name a project, a Unix group, or both. It has been read as the job's project.
    If it names only a Unix group, the job gets back the project that it had before.
    """
    spec = submission.spec
    name = spec.group
    if submission.project_before_group is not None and spec.project == name:
        is_project = any(project.name.lower() == name.lower() for project in own_projects)
        is_project = is_project or Project.objects.filter(name__iexact=name).exists()
        if not is_project and _may_be_member(owner, name):
            spec.project = submission.project_before_group
            spec.group_is_required = True
    elif spec.group_is_required and not _may_be_member(owner, name):
        message = f"{owner.username} is in no Unix group called {excerpt(name)}"
        raise RequestError(ErrorCode.PERMISSION, message, name)


def _may_be_member(owner: User, group: str) -> bool:
    """Return whether the owner is in the group, or True if this host does not know the account."""
    if not hasattr(owner, "profile"):
        return False
    try:
        return accounts.find(owner.profile.account).member_gid(group) is not None
    except accounts.AccountError:
        return True


def is_in_any(user: User, groups: list[str]) -> bool:
    """Return whether this host knows the user's account to be in one of these groups."""
    if not (groups and hasattr(user, "profile")):
        return False
    try:
        account = accounts.find(user.profile.account)
    except accounts.AccountError:
        return False
    return any(account.member_gid(group) is not None for group in groups)
