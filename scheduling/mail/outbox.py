"""The mail queue. A row stays due until a server has accepted it, so an outage loses nothing."""

import smtplib
import time
from datetime import timedelta

from django.core.mail import EmailMessage, get_connection
from django.core.mail.backends.base import BaseEmailBackend
from django.db.models import F
from django.utils import timezone

from scheduling.core.errors import printable
from scheduling.models import Mail

TASK = "scheduling.mail.outbox.send_due"
LEASE = timedelta(minutes=2)  # A row that a killed worker had claimed is due again after this.
RETRY_PERIOD = timedelta(days=5)  # A mail that is older than this is not tried again.
WORK_SECONDS = 30  # After this long, `send_due` leaves the remaining mail to a new task.


def enqueue(mails: list[Mail]) -> None:
    """Store the mails, and queue a task to send them.

    Call this inside the transaction of the change that they report. django-q2's queue is in the
    same database, so all of it commits together.
    """
    if mails:
        for mail in mails:
            mail.due_at = timezone.now()
        Mail.objects.bulk_create(mails)
        request_send()


def request_send() -> None:
    """Queue `send_due` for a django-q2 worker."""
    from django_q.tasks import async_task  # It reads the settings as it is imported.

    async_task(TASK)


def request_send_if_overdue() -> None:
    """Queue `send_due` if a mail awaits a retry, or if its task was lost with a worker."""
    if Mail.objects.filter(due_at__lte=timezone.now() - timedelta(seconds=1)).exists():
        request_send()


def send_due() -> None:
    """Send the mail that is due.

    This django-q2 task runs after each `enqueue`, when mail is overdue, and once a minute.
    """
    deadline = time.monotonic() + WORK_SECONDS
    connection = get_connection()
    try:
        while mail := Mail.objects.filter(due_at__lte=timezone.now()).order_by("id").first():
            if time.monotonic() > deadline:
                request_send()
                return
            row = Mail.objects.filter(pk=mail.pk)
            lease = {"due_at": timezone.now() + LEASE, "tries": F("tries") + 1}
            is_claimed = row.filter(tries=mail.tries).update(**lease)  # Or another worker has it.
            if is_claimed and not _send(mail, connection):
                return
    finally:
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
