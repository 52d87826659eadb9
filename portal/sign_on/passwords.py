"""Decides who may have a local password, and mails the links for resetting one."""

import logging
from datetime import timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.contrib.auth.tokens import PasswordResetTokenGenerator
from django.core.mail import EmailMessage
from django.db.models import Q
from django.urls import reverse
from django.utils import timezone
from django.utils.http import urlsafe_base64_encode

from portal.config import home
from portal.sign_on.models import Identity, ResetLink, configured_sources
from portal.sign_on.provisioning import may_adopt

log = logging.getLogger(__name__)
MAX_MAILS_PER_HOUR = 3  # To one user.


def password_source(user: User) -> str:
    """Return the name of the source that manages, or is to manage, the user's password.

    The result is "" if Fairway does.
    """
    if identity := Identity.enabled_for(user).first():
        return configured_sources()[identity.kind].noun
    adopters = (source.noun for source in configured_sources().values() if may_adopt(source, user))
    return "" if user.has_usable_password() else next(adopters, "")


def is_staff_without_password(user: User) -> bool:
    """Return whether the user is an admin with no password, who is never given one by mail."""
    return (user.is_staff or user.is_superuser) and not user.has_usable_password()


def may_reset(user: User) -> bool:
    """Return whether a reset link may be mailed to the user."""
    is_reachable = user.is_active and bool(user.email)
    return is_reachable and not is_staff_without_password(user) and not password_source(user)


class Tokens(PasswordResetTokenGenerator):
    """Django's reset tokens, made valid only while their `ResetLink` exists."""

    def check_token(self, user: User | None, token: str | None) -> bool:
        if not (user and token and may_reset(user) and super().check_token(user, token)):
            return False
        return ResetLink.objects.filter(user=user, digest=ResetLink.digest_of(token)).exists()


def mail_reset_links(name_or_address: str) -> None:
    """Mail a reset link to each user with this name or address, as a django-q2 task.

    As a task, it does not let the page's timing reveal who exists. The message bypasses the Mail
    table, which staff can read. If sending fails, django-q2 tries twice more.
    """
    lifetime = timedelta(seconds=settings.PASSWORD_RESET_TIMEOUT)
    ResetLink.objects.filter(created_at__lt=timezone.now() - lifetime).delete()
    named = Q(username__iexact=name_or_address) | Q(email__iexact=name_or_address)
    for user in filter(may_reset, User.objects.filter(named)):
        if ResetLink.objects.filter(user=user).count() < MAX_MAILS_PER_HOUR:
            token = Tokens().make_token(user)  # Two tokens made in the same second are equal.
            link, is_new = ResetLink.objects.get_or_create(
                user=user, digest=ResetLink.digest_of(token)
            )
            try:
                if is_new:
                    _reset_message(user, token).send()
            except OSError as error:
                link.delete()
                log.error("The mail for %s's new password was not sent: %s", user, error)
                raise


def _reset_message(user: User, token: str) -> EmailMessage:
    route = reverse("new-password", args=[urlsafe_base64_encode(b"%d" % user.pk), token])
    body = (
        f"To choose a new password for {user.username}, open this link. It works once, within an "
        f"hour.\n\n{home.address()}{route}\n\nIf you did not ask for it, you need do nothing.\n"
    )
    headers = {"Auto-Submitted": "auto-generated"}
    return EmailMessage("A new password for Fairway", body, to=[user.email], headers=headers)
