"""Mail about jobs and to users.

A mail is stored as a row in the same transaction as the change that it reports. A django-q2 task
sends it later.
"""

from scheduling.mail.compose import about_array, about_task
from scheduling.mail.outbox import post

__all__ = ["about_array", "about_task", "post"]
