"""Sending. A row stays due until a server has taken it, so an outage loses nothing."""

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
PATIENCE = timedelta(days=5)
WORK_SECONDS = 30


def post(mails: list[Mail]) -> None:
    """Call inside the transaction of the change: django-q2's queue is in the same database."""
    if mails:
        for mail in mails:
            mail.due_at = timezone.now()
        Mail.objects.bulk_create(mails)
        call_a_worker()


def call_a_worker() -> None:
    from django_q.tasks import async_task  # It reads the settings as it is imported.

    async_task(TASK)


def call_if_overdue() -> None:
    """For a mail that is to be tried again, or whose task was lost with a worker."""
    if Mail.objects.filter(due_at__lte=timezone.now() - timedelta(seconds=1)).exists():
        call_a_worker()


def send_due() -> None:
    """A django-q2 task, run after each posting, when mail is overdue, and once a minute."""
    deadline = time.monotonic() + WORK_SECONDS
    connection = get_connection()
    try:
        while mail := Mail.objects.filter(due_at__lte=timezone.now()).order_by("id").first():
            if time.monotonic() > deadline:
                call_a_worker()
                return
            row = Mail.objects.filter(pk=mail.pk)
            lease = {"due_at": timezone.now() + LEASE, "tries": F("tries") + 1}
            if row.filter(tries=mail.tries).update(**lease) and not _send(mail, connection):
                return
    finally:
        connection.close()


def _send(mail: Mail, connection: BaseEmailBackend) -> bool:
    """Returns whether the server is worth trying with the next mail."""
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
        # An untrusted certificate raises an error of both kinds, and is no fault of this mail.
        this_mail_alone = bool(codes) or not isinstance(error, OSError)
        for_good = this_mail_alone and all(code >= 500 for code in codes)
        now = timezone.now()
        pause = timedelta(seconds=min(5 * 2 ** min(mail.tries, 10), 900))
        due_at = None if for_good or now - mail.created_at > PATIENCE else now + pause
        row.update(due_at=due_at, error=printable(str(error) or type(error).__name__))
        return this_mail_alone
    row.update(due_at=None, sent_at=timezone.now(), error="")
    return True
