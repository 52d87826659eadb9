"""Ending what a user has been given: sessions, tokens and links. Terminals lapse with them."""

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
def _owner(session_data: str) -> str | None:
    owner: str | None = Session(session_data=session_data).get_decoded().get(SESSION_KEY)
    return owner


def end_sessions(user: User) -> None:
    live = Session.objects.filter(expire_date__gt=timezone.now())
    for key, data in live.values_list("session_key", "session_data"):
        if _owner(data) == str(user.pk):
            Session.objects.filter(session_key=key).delete()


@transaction.atomic
def end_sessions_and_links(user: User) -> None:
    for kind in LINKS:
        kind.objects.filter(user=user).delete()
    end_sessions(user)


@transaction.atomic
def end_everything(user: User) -> None:
    Token.objects.filter(user=user).delete()
    end_sessions_and_links(user)


def _is_rehashed(user: User) -> bool:
    """Django keeps a new password on the user until it is saved, but not one that it rehashes."""
    return user.has_usable_password() and vars(user).get("_password") is None


def _before_saving(instance: User, raw: bool, update_fields: Any, **_: Any) -> None:
    # Django saves each of these alone at a sign-in, the password to give it a stronger hash.
    if raw or not instance.pk or update_fields == {"last_login"}:
        return
    if update_fields == {"password"} and _is_rehashed(instance):
        return
    if not (old := User.objects.filter(pk=instance.pk).first()):
        return
    # Enabling counts too, for whatever was made while they were being disabled, or was left by a
    # change that sends no signal.
    if old.is_active != instance.is_active:
        end_everything(instance)
    elif old.password != instance.password:
        end_sessions_and_links(instance)
    elif old.email != instance.email:  # Django's reset links lapse by themselves.
        AddressLink.objects.filter(user=instance).delete()


def watch() -> None:
    signals.pre_save.connect(_before_saving, User)
