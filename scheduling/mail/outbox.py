"""The mail queue. A row stays due until a server has accepted it, so an outage loses nothing.

Each user has a queue of their own, which is the rows with one `fairness_key`. It is sent in order,
except that mail which waits for a retry holds back only later mail to the same recipients.
sender.py gives the users their turns.
"""

import smtplib
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta

from django.core.mail import EmailMessage, get_connection
from django.core.mail.backends.base import BaseEmailBackend
from django.db.models import F
from django.utils import timezone

from scheduling.core.errors import printable
from scheduling.models import Mail

LEASE = timedelta(minutes=2)  # A row that a killed worker had claimed is due again after this.
RETRY_PERIOD = timedelta(days=5)  # A mail that is older than this is not tried again.


def enqueue(mails: list[Mail]) -> None:
    """Store the mails. Call this inside the transaction of the change that they report."""
    for mail in mails:
        mail.due_at = timezone.now()
    Mail.objects.bulk_create(mails)


def fairness_keys() -> Iterator[str]:
    """Yield the key of each queue that has unsent mail, at one look-up in the index for each."""
    unsent = Mail.objects.exclude(due_at=None).order_by("fairness_key")
    keys = unsent.values_list("fairness_key", flat=True)
    key = keys.first()
    while key is not None:
        yield key
        key = keys.filter(fairness_key__gt=key).first()


def next_due(key: str) -> Mail | None:
    """Return the mail of a queue that is to be sent next, or None if it has none to send now."""
    now = timezone.now()
    unsent = Mail.objects.exclude(due_at=None).filter(fairness_key=key)
    # These wait for a retry, or are being sent by another controller.
    held_back = unsent.filter(due_at__gt=now).values("recipients")
    return unsent.exclude(recipients__in=held_back).order_by("id").first()


def send_due(key: str, should_stop: Callable[[], bool]) -> None:
    """Send one queue's mail, until none is due, the server fails, or `should_stop` returns true."""
    connection = get_connection()
    try:
        while not should_stop() and (mail := next_due(key)):
            row = Mail.objects.filter(pk=mail.pk)
            lease = {"due_at": timezone.now() + LEASE, "tries": F("tries") + 1}
            is_claimed = row.filter(tries=mail.tries).update(**lease)  # Or another worker has it.
            if is_claimed and not _send(mail, connection):
                return
    finally:
        with suppress(OSError):  # The server may fail to say goodbye too.
            connection.close()


def _send(mail: Mail, connection: BaseEmailBackend) -> bool:
    """Send a mail and record the result. Return whether the server is worth trying again now."""
    row = Mail.objects.filter(pk=mail.pk)
    message = EmailMessage(mail.subject, mail.body, to=mail.recipients, connection=connection)
    message.extra_headers["Auto-Submitted"] = "auto-generated"
    try:
        connection.open()
        message.send()
    except (OSError, ValueError) as error:
        codes = [error.smtp_code] if isinstance(error, smtplib.SMTPDataError) else []
        if isinstance(error, smtplib.SMTPRecipientsRefused):
            codes = [code for code, _ in error.recipients.values()]
        # An untrusted certificate raises both an OSError and a ValueError, and is no fault of this
        # mail.
        is_specific_to_mail = bool(codes) or not isinstance(error, OSError)
        is_permanent = is_specific_to_mail and all(code >= 500 for code in codes)
        now = timezone.now()
        retry_delay = timedelta(seconds=min(5 * 2 ** min(mail.tries, 10), 900))
        gives_up = is_permanent or now - mail.created_at > RETRY_PERIOD
        due_at = None if gives_up else now + retry_delay
        row.update(due_at=due_at, error=printable(str(error) or type(error).__name__))
        return is_specific_to_mail
    row.update(due_at=None, sent_at=timezone.now(), error="")
    return True
