"""An email backend that writes files, for a site with no SMTP server."""

import uuid
from collections.abc import Sequence

from django.conf import settings
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend
from django.utils import timezone


class OneFileEach(BaseEmailBackend):
    """Writes each message to its own .eml file, which is never visible half written."""

    def send_messages(self, email_messages: Sequence[EmailMessage]) -> int:
        directory = settings.EMAIL_FILE_PATH
        drafts = settings.PRIVATE_DIR
        if directory.stat().st_dev != drafts.stat().st_dev:  # A rename cannot cross file systems.
            drafts = directory
        for message in email_messages:
            draft = drafts / f".mail-{uuid.uuid4().hex}"
            try:
                draft.write_bytes(message.message().as_bytes())
                name = f"{timezone.now():%Y%m%d-%H%M%S-%f}-{draft.name[-6:]}.eml"
                draft.rename(directory / name)
            finally:
                draft.unlink(missing_ok=True)
        return len(email_messages)
