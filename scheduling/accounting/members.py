"""What leads do to their project's members. No user, profile or limit is written here."""

from django.contrib.auth.models import User

from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.db.locking import scheduler_lock
from scheduling.models import Membership, Project

TERMS = ("shares", "max_cores", "max_core_hours")  # All that a lead may set.


def add(project: Project, name: str, **terms: int | None) -> Membership:
    with scheduler_lock():
        if not (user := User.objects.filter(username=printable(name), is_active=True).first()):
            message = f"there is no user called {excerpt(name)}; give the exact name"
            raise RequestError(ErrorCode.VALUE, f"{message}, or ask an admin to make the user")
        if project.memberships.filter(user=user).exists():
            raise RequestError(ErrorCode.EXISTS, f"{user} is a member of {project} already")
        return _save(Membership(project=project, user=user), terms)


def change(member: Membership, **terms: int | None) -> Membership:
    with scheduler_lock():
        return _save(_as_it_is_now(member), terms)


def remove(member: Membership) -> None:
    """Their running jobs run on. The planner starts no other: see caps.outsiders."""
    with scheduler_lock():
        member = _as_it_is_now(member)
        leads = member.project.memberships.filter(lead=True, user__is_active=True)
        if member.lead and not leads.exclude(pk=member.pk).exists():
            message = f"{member.user} is the last lead of {member.project}"
            raise RequestError(ErrorCode.STATE, f"{message}; an admin must name another first")
        member.delete()


def _as_it_is_now(member: Membership) -> Membership:
    if fresh := Membership.objects.filter(pk=member.pk).first():
        return fresh
    raise RequestError(ErrorCode.STATE, f"{member.user} is no longer a member of {member.project}")


def _save(member: Membership, terms: dict[str, int | None]) -> Membership:
    for name in terms.keys() & TERMS:
        setattr(member, name, terms[name])
    member.save()
    return member
