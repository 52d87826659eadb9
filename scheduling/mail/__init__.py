"""Mail about jobs and to users.

A mail is stored as a row in the same transaction as the change that it reports. A django-q2 worker
sends it later.
"""

from scheduling.mail.compose import array_mails, task_mails
from scheduling.mail.outbox import enqueue

__all__ = ["array_mails", "enqueue", "task_mails"]
