"""The events in a job's life that its owner can ask to get mail about."""

import enum


class MailEvent(enum.StrEnum):
    """An event that sends mail. `JobSpec.mail_events` stores the chosen values as one string."""

    ABORT = "a"  # The batch system or another user ended the job.
    BEGIN = "b"
    END = "e"  # The job ended after it had started.
    FAIL = "f"  # The job failed in any way.
    REQUEUE = "r"
    SUSPEND = "s"
    TIME_LIMIT = "t"
