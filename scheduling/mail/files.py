"""Mail for a site with no SMTP server."""

import uuid
from collections.abc import Sequence

from django.conf import settings
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend
from django.utils import timezone


class OneFileEach(BaseEmailBackend):
    """Each message is a file that mail programs open, and that is never seen half written."""

    def send_messages(self, email_messages: Sequence[EmailMessage]) -> int:
        for message in email_messages:
            draft = settings.EMAIL_FILE_PATH / f".draft-{uuid.uuid4().hex}"
            try:
                draft.write_bytes(message.message().as_bytes())
                name = f"{timezone.now():%Y%m%d-%H%M%S-%f}-{draft.name[-6:]}.eml"
                draft.rename(draft.with_name(name))
            finally:
                draft.unlink(missing_ok=True)
        return len(email_messages)
