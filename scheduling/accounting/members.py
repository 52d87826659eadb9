"""Adding, changing and removing a project's members, as its leads may.

Only memberships are written here. Users, profiles and limits are for admins to change.
"""

from django.contrib.auth.models import User

from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.db.locking import scheduler_lock
from scheduling.models import Membership, Project

# The fields of a membership that a lead may set.
EDITABLE_FIELDS = ("shares", "max_cores", "max_core_hours")


def add(project: Project, name: str, **values: int | None) -> Membership:
    """Make the active user of that name a member, with values for any of `EDITABLE_FIELDS`."""
    with scheduler_lock():
        user = User.objects.filter(username=printable(name), is_active=True).first()
        if not user:
            message = f"there is no user called {excerpt(name)}; give the exact name"
            raise RequestError(ErrorCode.VALUE, f"{message}, or ask an admin to make the user")
        if project.memberships.filter(user=user).exists():
            raise RequestError(ErrorCode.EXISTS, f"{user} is a member of {project} already")
        return _save(Membership(project=project, user=user), values)


def change(member: Membership, **values: int | None) -> Membership:
    """Set any of a membership's `EDITABLE_FIELDS`."""
    with scheduler_lock():
        return _save(_reread(member), values)


def remove(member: Membership) -> None:
    """Remove a member, unless that would leave the project without an active lead.

    The member's running jobs run on, and no others start: see `member_caps.non_members`.
    """
    with scheduler_lock():
        member = _reread(member)
        leads = member.project.memberships.filter(lead=True, user__is_active=True)
        if member.lead and not leads.exclude(pk=member.pk).exists():
            message = f"{member.user} is the last lead of {member.project}"
            raise RequestError(ErrorCode.STATE, f"{message}; an admin must name another first")
        member.delete()


def _reread(member: Membership) -> Membership:
    """Read the membership again under the lock, since it may have changed or been removed."""
    if fresh := Membership.objects.filter(pk=member.pk).first():
        return fresh
    raise RequestError(ErrorCode.STATE, f"{member.user} is no longer a member of {member.project}")


def _save(member: Membership, values: dict[str, int | None]) -> Membership:
    for name in values.keys() & EDITABLE_FIELDS:
        setattr(member, name, values[name])
    member.save()
    return member
