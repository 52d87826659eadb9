"""Lets users change their own mail address, which is where password resets go.

Whoever reads that mail can become the user. So the request needs the password, the link works only
in the user's own session (the address may be mistyped), and the old address is notified.
"""

import logging
import secrets
from datetime import timedelta

from django.contrib.auth.models import User
from django.core.mail import EmailMessage
from django.db import transaction
from django.db.models import QuerySet
from django.urls import reverse
from django.utils import timezone

from portal.config import home
from portal.sign_on.models import AddressLink
from portal.sign_on.passwords import MAX_MAILS_PER_HOUR, password_source
from scheduling import mail
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.mail import people

log = logging.getLogger(__name__)
LIFETIME = timedelta(hours=1)


def _recent(user: User) -> QuerySet[AddressLink]:
    return AddressLink.objects.filter(user=user, created_at__gt=timezone.now() - LIFETIME)


def pending(user: User) -> AddressLink | None:
    """Return the user's latest request, which is the only one that can be confirmed."""
    return None if password_source(user) else _recent(user).order_by("id").last()


def request_change(user: User, address: str) -> None:
    """Record a request for a new address, and queue the mail that confirms it."""
    from django_q.tasks import async_task

    AddressLink.objects.filter(created_at__lt=timezone.now() - LIFETIME).delete()
    if _recent(user).count() >= MAX_MAILS_PER_HOUR:
        raise RequestError(
            ErrorCode.LIMIT, f"you have asked {MAX_MAILS_PER_HOUR} times within an hour"
        )
    link = AddressLink.objects.create(user=user, address=address, digest=secrets.token_hex(32))
    async_task(f"{__name__}.mail_link", link.pk)


def mail_link(link_id: int) -> None:
    """Send the confirmation link, as a django-q2 task.

    The task makes the secret itself, so that no queue or outbox holds it.
    """
    secret = secrets.token_hex(24)
    rows = AddressLink.objects.filter(pk=link_id)
    rows.update(digest=AddressLink.digest_of(secret))
    link = rows.first()
    if not link:
        return
    name = link.user.username
    route = reverse("confirm-address", args=[secret])
    body = (
        f"To make this the address of {name}, open this link while you are signed in. It works "
        f"once, within an hour.\n\n{home.address()}{route}\n\n"
        "If you did not ask for it, you need do nothing.\n"
    )
    subject = "Confirm your address for Fairway"
    headers = {"Auto-Submitted": "auto-generated"}
    try:
        EmailMessage(subject, body, to=[link.address], headers=headers).send()
    except OSError as error:
        log.error("The mail for %s's new address was not sent: %s", name, error)
        raise


def find(user: User, secret: str) -> AddressLink | None:
    """Return the user's pending request, if this is its secret."""
    link = pending(user)
    return link if link and link.digest == AddressLink.digest_of(secret) else None


@transaction.atomic
def confirm(user: User, link: AddressLink) -> None:
    """Change the user's address, and notify the old one."""
    if user.email:
        text = f"The address of {user.username} is now {link.address}. Password resets go there."
        advice = "If you did not change it, tell an admin at once."
        mail.enqueue(people.mails_to([user], "Your address for Fairway has changed", text, advice))
    user.email = link.address
    user.save(update_fields=["email"])
