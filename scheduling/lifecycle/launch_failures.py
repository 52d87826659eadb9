"""Retrying a task on other nodes when it could not be launched.

Nothing of the job has run by then, so this applies whether or not the job is rerunnable. Until the
task starts or is given up, `Task.failed_launches` has an entry for each failure, with these keys:

    node      The name of the node that failed.
    lacks     What that node is missing, if the job's owner cannot have caused that.
    doubtful  The node could have started the job, but may be missing a file system. Only a
              cautious launch fails for this: see `cautious` in nodes/agent/protocol.py.
    waived    No other node was left, so the task's later launches are not cautious.
"""

from itertools import islice

from django.db.models import Q

from nodes.agent.protocol import Message
from nodes.models import Node
from scheduling import planner_input
from scheduling.core.states import State
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Job, Task
from scheduling.planner.placement import place_on_idle_cluster

MAX_NODES = 5  # The nodes on which one task is tried.
MAX_NODES_IF_STARTED = 20  # For a job that has started somewhere, so its paths are right.
MAX_TRIES = 40
# Once this many tasks of an array have failed and none has started, each other task gets one try.
MAX_HOPELESS_TASKS = 3
AVOID_SECONDS = 600  # How long the task avoids the failed nodes at first.
MAX_DOUBLINGS = 10
INTERACTIVE_AVOID_SECONDS = 10


def failed_nodes(task: Task) -> list[str]:
    """Return the names of the nodes on which the task failed to launch, each once."""
    return list(dict.fromkeys(failure["node"] for failure in task.failed_launches or ()))


def is_cautious(task: Task) -> bool:
    """Return whether a node that may be missing a file system should refuse to launch the task."""
    return not any(failure.get("waived") for failure in task.failed_launches or ())


def try_again(changes: JobChangeSet, task: Task, node: str, report: Message) -> bool:
    """Record a failed launch, and return whether the task is to wait for another try."""
    failure = {"node": node, "lacks": report.get("lacks", ""), "doubtful": report.get("doubtful")}
    failures = [*(task.failed_launches or ()), failure]
    task.failed_launches = failures
    repeats = len(failures) - len(failed_nodes(task))  # Failures on nodes that had failed before.
    # A person is waiting at a terminal, so after a doubtful failure the job waits for other nodes
    # only once, and briefly.
    is_hurried = failure["doubtful"] and task.job.spec.interactive
    may_try_elsewhere = not report.get("final") and not (is_hurried and repeats)
    if may_try_elsewhere and _has_another_node(changes, task):
        avoid = failed_nodes(task)
    elif is_cautious(task) and any(each["doubtful"] for each in failures):
        failure["waived"] = True
        avoid = [each["node"] for each in failures if not each["doubtful"]]
    else:
        return False
    # The nodes may be repaired while the task waits, so they are retried at doubling intervals.
    backoff_seconds = AVOID_SECONDS * 2 ** min(repeats, MAX_DOUBLINGS)
    until = changes.now.timestamp() + (INTERACTIVE_AVOID_SECONDS if is_hurried else backoff_seconds)
    task.migration_constraint = {"avoid": avoid, "to": [], "until": until} if avoid else None
    return True


def _has_another_node(changes: JobChangeSet, task: Task) -> bool:
    """Return whether the task has tries left, and fits on nodes on which it has not failed."""
    job = task.job
    failed = failed_nodes(task)
    max_nodes = MAX_NODES_IF_STARTED if job.started_at else MAX_NODES
    if len(failed) >= max_nodes or len(task.failed_launches or ()) >= MAX_TRIES:
        return False
    if _is_hopeless(job):
        return False
    unavailable = Q(drained=True)
    if not job.started_at:  # Only a job that is known to be able to start waits for a down node.
        unavailable |= Q(connected=False)
    avoid = [*failed, *Node.objects.filter(unavailable).values_list("name", flat=True)]
    job_class = planner_input.to_job_class(job, changes.config, {"avoid": avoid, "to": []})
    return bool(place_on_idle_cluster(changes.config.cluster, job_class.resolved))


def _is_hopeless(job: Job) -> bool:
    """Return whether so many tasks have failed, with none started, that the job is at fault."""
    if job.started_at:
        return False
    in_error = (task for task in job.live_tasks if task.state == State.ERROR)
    return job.failed_count + len(list(islice(in_error, MAX_HOPELESS_TASKS))) >= MAX_HOPELESS_TASKS
