"""Finds or creates the user for a person whom the directory or the provider has authenticated."""

import logging
import unicodedata
from contextlib import AbstractContextManager, suppress

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.utils import timezone

from portal.sign_on import groups, unix_accounts
from portal.sign_on.config import Source, extract_by_pattern
from portal.sign_on.models import KINDS, Identity
from portal.sign_on.person import AccessDeniedError, Person
from scheduling.config import audit
from scheduling.core.errors import excerpt, printable
from scheduling.db.locking import scheduler_lock

log = logging.getLogger(__name__)
DISABLED = "Your access has been disabled. Ask an admin."


def audited_as(source: Source) -> AbstractContextManager[None]:
    """Attribute the block's changes to this source in the audit log."""
    return audit.attributed_to(dict(KINDS)[source.kind], lambda: audit.SYSTEM_ACTOR)


def may_adopt(source: Source, user: User) -> bool:
    """Return whether the site lets the source's person of this name take over this local user."""
    allowed = ("all",) if user.has_usable_password() else ("yes", "all")
    return source.adopt in allowed and not (user.is_staff or user.is_superuser)


def admit(person: Person) -> User:
    """Return the person's user, updated from the source.

    Raises AccessDeniedError, and then changes nothing.
    """
    try:
        account = unix_accounts.account_by_rule(person)
        no_account_reason = ""
    except unix_accounts.NoAccountError as error:
        account = ""
        no_account_reason = str(error)
    try:
        with audited_as(person.source), scheduler_lock():
            if not person.has_required_group and person.why_groups_unknown:
                raise AccessDeniedError(
                    "Only some groups may use this cluster, and yours are unknown: "
                    f"{person.why_groups_unknown}. Tell an admin."
                )
            if not person.has_required_group:
                raise AccessDeniedError(
                    "You are in no group that may use this cluster. Ask an admin."
                )
            identity = _find_or_create_identity(person, _username(person))
            user = identity.user
            if not user.is_active:
                raise AccessDeniedError(DISABLED)
            identity.issuer, identity.subject = person.issuer, person.subject
            if user.has_usable_password():
                user.set_unusable_password()
            unix_accounts.bind(identity, account, no_account_reason)
            update_user(identity, person, groups.Rules())
    except AccessDeniedError as error:
        log.warning("%s was not let in: %s", excerpt(printable(person.name)), error)
        raise
    return user


def update_user(identity: Identity, person: Person, rules: groups.Rules) -> None:
    """Copy a person's details and groups to their user. The caller holds the scheduler lock."""
    user = identity.user
    for field in ("email", "first_name", "last_name"):
        value = printable(getattr(person, field))
        if value and _is_valid(field, value):
            setattr(user, field, value)
    user.save(update_fields=["password", "email", "first_name", "last_name"])
    identity.seen_at = timezone.now()
    with suppress(AccessDeniedError):
        identity.name = _username(person)
    if not person.why_groups_unknown:
        identity.groups = sorted(map(printable, person.groups))
    identity.save()
    if not person.why_groups_unknown:
        rules.apply(user)
    elif identity.groups or rules.uses_groups_of(person.source):
        log.warning("The projects of %s stay as they are: %s", user, person.why_groups_unknown)


def _is_valid(field: str, value: str) -> bool:
    try:
        User._meta.get_field(field).clean(value, None)  # type: ignore[union-attr]
    except ValidationError:
        return False
    return True


def _username(person: Person) -> str:
    """Return the person's user name on this site.

    Raises AccessDeniedError if they can have none.
    """
    source = person.source
    if not person.name:
        raise AccessDeniedError(
            f"There is no {source.name} for you in {source.noun}. Tell an admin."
        )
    name = extract_by_pattern(source.name_pattern, person.name)
    # Otherwise two names that the source keeps apart could become one here.
    if not unicodedata.is_normalized("NFKC", name) or not _is_valid("username", name.lower()):
        raise AccessDeniedError(f"The name {excerpt(printable(person.name))} cannot be used here.")
    return name.lower()


def _find_or_create_identity(person: Person, name: str) -> Identity:
    """Return the person's identity, which may be unsaved. Raises AccessDeniedError.

    It is the one with their subject, or else one that an admin entered under their name, or else a
    new one for an adopted or a new user.
    """
    source = person.source
    known = Identity.objects.filter(kind=source.kind).select_related("user")
    if identity := known.filter(issuer=person.issuer, subject=person.subject).first():
        return identity
    for expected in known.filter(subject="", name__iexact=name):
        if expected.name.lower() == name:
            return expected
    if namesakes := list(User.objects.filter(username__iexact=name)):
        user = namesakes[0]
        is_free = len(namesakes) == 1 and not known.filter(user=user).exists()
        if not (is_free and user.username.lower() == name and may_adopt(source, user)):
            raise AccessDeniedError(
                f"There is already a user called {name}. If that is you, ask an admin to link "
                f"it to {source.noun}, under Identities."
            )
    elif source.new_users == "yes":
        user = User.objects.create_user(name)
    else:
        raise AccessDeniedError(
            f"There is no user called {name} on this cluster yet. Ask an admin."
        )
    return Identity(user=user, kind=source.kind)
