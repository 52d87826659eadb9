"""A job that has been cancelled may not put work into the queue.

Its processes live on for a moment after the cancel. Without this rule, a script that submits
itself could outlive every `scancel --me`.
"""

from django.db.models import QuerySet

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.db.prepared_queries import prepared
from scheduling.lifecycle.change_set import Actor
from scheduling.models import Attempt


@prepared
def _stop_of(attempt_id: int) -> QuerySet[Attempt, tuple[int, int, str, str]]:
    attempts = Attempt.objects.filter(pk=attempt_id)
    return attempts.values_list("job", "job__owner", "stop_cause", "preempt_how")


def check(actor: Actor) -> None:
    """Refuse a request that comes from inside a cancelled job. Call it under the scheduler lock."""
    if not (actor.user and actor.attempt_id):
        return
    for job_id, owner_id, stop_cause, preempt_how in _stop_of(actor.attempt_id):
        # A job that is cancelled by a preemption may submit its successor.
        if owner_id == actor.user.pk and stop_cause == "cancelled" and preempt_how != "cancel":
            message = f"this command runs in job {job_id}, which has been cancelled"
            raise RequestError(ErrorCode.PERMISSION, message)
