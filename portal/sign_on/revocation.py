"""Revokes a user's sessions, API tokens and one-time links. Open terminals end with them."""

from functools import lru_cache
from typing import Any

from django.contrib.auth import SESSION_KEY
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.db import transaction
from django.db.models import signals
from django.utils import timezone

from portal.sign_on.models import LINKS, AddressLink
from scheduling.models import Token


@lru_cache(maxsize=20_000)  # A site file may disable hundreds of users at once.
def _session_user_id(session_data: str) -> str | None:
    user_id: str | None = Session(session_data=session_data).get_decoded().get(SESSION_KEY)
    return user_id


def revoke_sessions(user: User) -> None:
    unexpired = Session.objects.filter(expire_date__gt=timezone.now())
    for key, data in unexpired.values_list("session_key", "session_data"):
        if _session_user_id(data) == str(user.pk):
            Session.objects.filter(session_key=key).delete()


@transaction.atomic
def revoke_sessions_and_links(user: User) -> None:
    for link_model in LINKS:
        link_model.objects.filter(user=user).delete()
    revoke_sessions(user)


@transaction.atomic
def revoke_all(user: User) -> None:
    Token.objects.filter(user=user).delete()
    revoke_sessions_and_links(user)


def _is_rehashed(user: User) -> bool:
    """Return whether the password's hash changed only because Django upgraded it.

    Django keeps a new password on the user until it is saved, but not one that it rehashes.
    """
    return user.has_usable_password() and vars(user).get("_password") is None


def _before_saving(instance: User, raw: bool, update_fields: Any, **_: Any) -> None:
    """Revoke what a change of a user's status, password or address makes unsafe."""
    # At a sign-in, Django saves `last_login` alone, and may save the password alone to give it a
    # stronger hash. Neither is a reason to revoke.
    if raw or not instance.pk or update_fields == {"last_login"}:
        return
    if update_fields == {"password"} and _is_rehashed(instance):
        return
    if not (old := User.objects.filter(pk=instance.pk).first()):
        return
    # Enabling a user revokes too. It catches whatever was created while they were being disabled,
    # or was left by a change that sent no signal.
    if old.is_active != instance.is_active:
        revoke_all(instance)
    elif old.password != instance.password:
        revoke_sessions_and_links(instance)
    elif old.email != instance.email:  # Django's reset links lapse by themselves.
        AddressLink.objects.filter(user=instance).delete()


def connect_signals() -> None:
    signals.pre_save.connect(_before_saving, User)
