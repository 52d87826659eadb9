"""Mail about jobs: a row written with the change that it reports, and sent by django-q2."""

from scheduling.mail.compose import about_array, about_task
from scheduling.mail.outbox import post

__all__ = ["about_array", "about_task", "post"]
