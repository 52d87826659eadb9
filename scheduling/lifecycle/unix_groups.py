"""Checking at submission the Unix group that a job asks for. Its node has the last word."""

from django.contrib.auth.models import User

from nodes.agent.util import accounts
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import Submission
from scheduling.models import Project


def check(submission: Submission, owner: User, own_projects: list[Project]) -> None:
    """PBS's `group_list` names a project, or a Unix group that is no project, or both."""
    spec, name = submission.spec, submission.spec.group
    if submission.project_before_group is not None and spec.project == name:
        is_project = any(project.name.lower() == name.lower() for project in own_projects)
        is_project = is_project or Project.objects.filter(name__iexact=name).exists()
        if not is_project and _may_be_member(owner, name):
            spec.project, spec.group_is_required = submission.project_before_group, True
    elif spec.group_is_required and not _may_be_member(owner, name):
        message = f"{owner.username} is in no Unix group called {excerpt(name)}"
        raise RequestError(ErrorCode.PERMISSION, message, name)


def _may_be_member(owner: User, group: str) -> bool:
    """The portal's host need not know the account."""
    if not hasattr(owner, "profile"):
        return False
    try:
        return accounts.find(owner.profile.account).own_gid(group) is not None
    except accounts.AccountError:
        return True
