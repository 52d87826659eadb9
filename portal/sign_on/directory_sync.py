"""Synchronises users with the LDAP directory, since many seldom sign in to the portal."""

import logging
import math
import time
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import F
from django_q.models import Schedule

from portal.sign_on import groups, provisioning, revocation
from portal.sign_on.config import Directory
from portal.sign_on.models import Identity, configured_sources
from portal.sign_on.person import Person, SourceError
from scheduling.config import user_rules
from scheduling.db.locking import scheduler_lock

log = logging.getLogger(__name__)
_SCHEDULE_NAME = "directory"
_TASK_PATH = f"{__name__}.in_background"
EVERY_MINUTES = 15
# The time limit of a background run, during which other tasks wait. The next run starts with the
# users who were left.
WORK_SECONDS = 20


class Result(NamedTuple):
    """How many users a run compared, and the names of those it disabled."""

    checked: int
    disabled: list[str]


def ensure_scheduled() -> None:
    """Create the periodic task if the site has none. The first sign-in through LDAP does this."""
    if not Schedule.objects.filter(name=_SCHEDULE_NAME).exists():
        task = {"func": _TASK_PATH, "schedule_type": Schedule.MINUTES, "minutes": EVERY_MINUTES}
        with scheduler_lock():
            Schedule.objects.get_or_create(name=_SCHEDULE_NAME, defaults=task)


def update_schedule() -> None:
    """Point an existing periodic task at this release's function.

    django-q2 stores the function's dotted path, which an earlier release may have spelt otherwise.
    """
    Schedule.objects.filter(name=_SCHEDULE_NAME).exclude(func=_TASK_PATH).update(func=_TASK_PATH)


def in_background() -> None:
    """Synchronise for a limited time, as a periodic django-q2 task."""
    source = configured_sources().get("ldap")
    if isinstance(source, Directory):
        try:
            sync(source, seconds=WORK_SECONDS)
        except SourceError as error:
            log.error("Users were not compared with the directory: %s", error)


def _disable(user: User) -> bool:
    """Disable a user, and return whether that was done.

    The last admin is only signed out, so that `fairway login-link` can still let someone in.
    """
    reason = user_rules.explain_needed_as_admin(user) if user.is_superuser else ""
    if reason:
        revocation.revoke_all(user)
        log.error("%s has left the directory, and is signed out but not disabled. %s", user, reason)
        return False
    user.is_active = False
    user.save()
    log.warning("%s is disabled, by the directory's word", user)
    return True


def sync(source: Directory, *, seconds: float = math.inf, force: bool = False) -> Result:
    """Update linked users from the directory, and disable those who have left it or its groups.

    The users who were compared longest ago come first. Raises SourceError if the directory cannot
    be used or, without `force`, if most users seem to have left.
    """
    from portal.sign_on import directory

    deadline = time.monotonic() + seconds
    linked = Identity.objects.filter(kind="ldap", user__is_active=True).exclude(subject="")
    subjects = list(linked.order_by(F("seen_at").asc()).values_list("subject", flat=True))
    people: dict[str, Person] = {}
    with directory.open_client(source) as client:
        entries = client.entries(subjects)
        for subject in subjects:
            if subject in entries and time.monotonic() < deadline:
                people[subject] = client.person(entries[subject])
    departed = {subject for subject in subjects if subject not in entries}
    with_groups = {
        subject: person for subject, person in people.items() if not person.why_groups_unknown
    }
    unauthorised = {
        subject for subject, person in with_groups.items() if not person.has_required_group
    }
    looks_wrong = len(departed) > max(1, len(subjects) / 2) or len(unauthorised) > max(
        1, len(with_groups) / 2
    )
    if looks_wrong and not force:
        count = len(departed | unauthorised)
        raise SourceError(
            f"{count} of {len(subjects)} users seem to have left, so nothing was "
            "changed: check the settings or, if it is so, run `fairway sync-directory --force`"
        )
    disabled = []
    rules = groups.Rules()
    for subject in (*departed, *people):
        with provisioning.audited_as(source), scheduler_lock():
            identity = linked.select_related("user").filter(subject=subject).first()
            if not identity:
                continue
            if subject in people:
                provisioning.update_user(identity, people[subject], rules)
            if (subject in departed or subject in unauthorised) and _disable(identity.user):
                disabled.append(identity.user.username)
        if time.monotonic() > deadline + seconds:
            break
    return Result(len(departed) + len(people), sorted(disabled))
