"""Keeping up with the directory, for the many users who seldom sign in to the portal."""

import logging
import math
import time
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import F
from django_q.models import Schedule

from portal.sign_on import groups, provisioning, revocation
from portal.sign_on.config import Directory
from portal.sign_on.models import Identity, configured
from portal.sign_on.person import Person, Unusable
from scheduling.config import user_rules
from scheduling.db.locking import scheduler_lock

log = logging.getLogger(__name__)
EVERY_MINUTES = 15
WORK_SECONDS = 20  # Mail waits meanwhile. The next run begins with those who were left.


class Result(NamedTuple):
    checked: int
    disabled: list[str]


def keep_scheduled() -> None:
    task = {"func": f"{__name__}.in_background", "minutes": EVERY_MINUTES}
    if not Schedule.objects.filter(name="directory", func=task["func"]).exists():
        with scheduler_lock():
            task["schedule_type"] = Schedule.MINUTES
            Schedule.objects.update_or_create(name="directory", defaults=task)


def in_background() -> None:
    """A django-q2 task."""
    if isinstance(source := configured().get("ldap"), Directory):
        try:
            sync(source, seconds=WORK_SECONDS)
        except Unusable as why:
            log.error("Users were not compared with the directory: %s", why)


def _disable(user: User) -> bool:
    """The last admin stays active, so that `fairway login-link` can still let someone in."""
    if user.is_superuser and (why := user_rules.why_needed_as_admin(user)):
        revocation.end_everything(user)
        log.error("%s has left the directory, and is signed out but not disabled. %s", user, why)
        return False
    user.is_active = False
    user.save()
    log.warning("%s is disabled, by the directory's word", user)
    return True


def sync(source: Directory, *, seconds: float = math.inf, force: bool = False) -> Result:
    """Raises Unusable."""
    from portal.sign_on import directory

    deadline = time.monotonic() + seconds
    linked = Identity.objects.filter(kind="ldap", user__is_active=True).exclude(subject="")
    subjects = list(linked.order_by(F("seen_at").asc()).values_list("subject", flat=True))
    people: dict[str, Person] = {}
    with directory.visit(source) as visit:
        entries = visit.entries(subjects)
        for subject in subjects:
            if subject in entries and time.monotonic() < deadline:
                people[subject] = visit.person(entries[subject])
    gone = {subject for subject in subjects if subject not in entries}
    known = {subject: p for subject, p in people.items() if not p.why_groups_unknown}
    outside = {subject for subject, person in known.items() if not person.has_required_group}
    looks_wrong = len(gone) > max(1, len(subjects) / 2) or len(outside) > max(1, len(known) / 2)
    if looks_wrong and not force:
        raise Unusable(
            f"{len(gone | outside)} of {len(subjects)} users seem to have left, so nothing was "
            "changed: check the settings or, if it is so, run `fairway sync-directory --force`"
        )
    disabled, rules = [], groups.Rules()
    for subject in (*gone, *people):
        with provisioning.signed_by(source), scheduler_lock():
            if not (identity := linked.select_related("user").filter(subject=subject).first()):
                continue
            if subject in people:
                provisioning.bring_up_to_date(identity, people[subject], rules)
            if (subject in gone or subject in outside) and _disable(identity.user):
                disabled.append(identity.user.username)
        if time.monotonic() > deadline + seconds:
            break
    return Result(len(gone) + len(people), sorted(disabled))
