"""Reading a job's output. The agent of the node that ran it opens the file, as the job's owner."""

from django.contrib.auth.models import User

from nodes.ssh.transport import NodeError
from nodes.user_io import operations
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.execution import file_staging
from scheduling.lifecycle.action_runner import check_owner
from scheduling.models import Attempt, Job


def displayable(text: str) -> str:
    """Replace the bytes of a path or script that are not UTF-8, so that it can be shown."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def latest_attempt(job: Job, index: int | None) -> Attempt | None:
    """Return a task's latest attempt that has output. With no index, use the first such task."""
    # Filtering through the task spares the database from sorting a large array's attempts.
    attempts = Attempt.objects.filter(task__job=job).exclude(stdout="").select_related("task")
    if index is not None and job.array:
        attempts = attempts.filter(task__first_index=index)
    if attempt := attempts.order_by("task__first_index", "-id").first():
        attempt.job = job
    return attempt


def read(attempt: Attempt, stream: str, offset: int, limit: int, user: User) -> operations.Excerpt:
    """Read part of an attempt's "stdout" or "stderr". A negative offset counts from the end."""
    job = attempt.job
    config = cluster_config.current()
    check_owner(job, user)
    path = attempt.stderr if stream == "stderr" else attempt.stdout
    node = config.nodes.get(attempt.node_ids[0])
    if attempt.output_host or not node:
        node = file_staging.storage_node(attempt.output_host or job.spec.submit_host, job, config)
    target = node.target(config.site.key)
    is_operator = job.owner_id == config.site.operator_id
    try:
        return operations.read_file(
            target, job.account, path, offset, limit, allow_system=is_operator
        )
    except NodeError as error:
        message = f"cannot read {path} on {node}: {error}"
        raise RequestError(ErrorCode.UNREADABLE, message, path) from None
