"""The text of a job's mail. It has PBS's layout whatever the job's dialect."""

from collections.abc import Iterable

from django.conf import settings
from django.contrib.auth.models import User
from django.db.models import QuerySet

from scheduling.core.mail_events import MailEvent
from scheduling.core.states import State
from scheduling.core.units import format_duration
from scheduling.db.prepared_queries import prepared
from scheduling.dialects import values
from scheduling.dialects.pbs import exit_status
from scheduling.models import Attempt, Job, Mail, Site, Task


def task_mails(task: Task, events: Iterable[MailEvent], site: Site) -> list[Mail]:
    """Return a task's mails, unsaved, for those of the events that its job asked for."""
    job = task.job
    wanted = set(events) & set(job.spec.mail_events)
    if not wanted:
        return []
    bodies = []
    if MailEvent.BEGIN in wanted:
        bodies.append(["Begun execution"])
    if MailEvent.ABORT in wanted:
        bodies.append(["Aborted by the batch system", task.message])
    if wanted & {MailEvent.END, MailEvent.FAIL, MailEvent.TIME_LIMIT}:
        attempt = task.attempt
        usage = _usage_lines(attempt) if attempt and attempt.started_at else []
        bodies.append(["Execution terminated", *usage, task.message])
    if MailEvent.REQUEUE in wanted:
        bodies.append(["Requeued, to be run again"])
    if MailEvent.SUSPEND in wanted:
        bodies.append(["Suspended"])
    subscript = f"[{task.indices}]" if job.array else ""
    return [_build_mail(job, subscript, lines, site) for lines in bodies]


def array_mails(job: Job, site: Site) -> list[Mail]:
    """Return the mail, if it was asked for, about a whole array that has just begun or ended."""
    wanted = set(job.spec.mail_events)
    if job.ended_at is None:
        return (
            [_build_mail(job, "[]", ["Begun execution"], site)] if MailEvent.BEGIN in wanted else []
        )
    if MailEvent.END in wanted or (MailEvent.FAIL in wanted and job.state != State.COMPLETED):
        status = exit_status.array_status(job.state, job.aborted_count)
        lines = ["Execution terminated", f"Exit_status={status}", job.reason]
        return [_build_mail(job, "[]", lines, site)]
    if MailEvent.ABORT in wanted and job.aborted_count:
        return [_build_mail(job, "[]", ["Aborted by the batch system", job.reason], site)]
    return []


def _usage_lines(attempt: Attempt) -> list[str]:
    status = exit_status.attempt_status(attempt.cause, attempt.exit_code, attempt.signal)
    return [
        f"Exit_status={status}",
        *(f"resources_used.{name}={value}" for name, value in resources_used(attempt).items()),
    ]


def resources_used(attempt: Attempt) -> dict[str, object]:
    """Return an attempt's usage under the names and in the formats of PBS's `resources_used`."""
    return {
        "cpupercent": attempt.cpu_percent,
        "cput": format_duration(attempt.cpu_seconds),
        "mem": f"{attempt.peak_mem_bytes // 1024}kb",
        "ncpus": attempt.ncpus,
        "vmem": f"{attempt.peak_vmem_bytes // 1024}kb",
        "walltime": format_duration(attempt.running_seconds),
    }


@prepared
def _preferred_and_account_address(user_id: int) -> QuerySet[User, tuple[str | None, str]]:
    return User.objects.filter(pk=user_id).values_list("preferences__mail_to", "email")


def _owner_addresses(job: Job) -> list[str]:
    [(preferred, account_email)] = _preferred_and_account_address(job.owner_id)
    return values.addresses(preferred) if preferred else [account_email or job.account]


def _build_mail(job: Job, subscript: str, lines: list[str], site: Site) -> Mail:
    """Build a mail whose subject ends with the first of `lines`. Empty lines are left out."""
    job_id = f"{job.id}{subscript}.{site.name}"
    names = job.spec.mail_to or _owner_addresses(job)
    recipients = [name if "@" in name else f"{name}@{settings.MAIL_DOMAIN}" for name in names]
    if settings.SITE_URL:
        lines = [*lines, f"{settings.SITE_URL}/jobs/{job.id}/"]
    body = "\n".join([f"PBS Job Id: {job_id}", f"Job Name:   {job.name}", *filter(None, lines)])
    subject = f"PBS JOB {job_id} ({job.name}): {lines[0]}"
    return Mail(
        job=job,
        fairness_key=str(job.owner_id),
        recipients=list(dict.fromkeys(recipients)),
        subject=subject,
        body=body + "\n",
    )
