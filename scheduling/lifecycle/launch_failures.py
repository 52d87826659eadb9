"""A task that could not be launched is tried on other nodes before it fails.

Nothing of the job has run by then, so this holds whether or not it is rerunnable. Each failure is
an entry in `Task.failed_launches`, until the task starts or is given up:

    node      the name of the node that failed
    lacks     what that node is without, if the job's owner cannot have brought that about
    doubtful  the node could have gone on, but may lack a file system: see `Order.cautious`
    waived    no other node was left, so such doubts no longer stop the task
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

MAX_NODES = 5
MAX_NODES_IF_STARTED = 20  # For a job that has started somewhere, so its paths are right.
MAX_TRIES = 40
MAX_HOPELESS_TASKS = 3  # After so many, an array that has never started gets one try a task.
AVOID_SECONDS = 600
HURRIED_SECONDS = 10


def failed_nodes(task: Task) -> list[str]:
    return list(dict.fromkeys(entry["node"] for entry in task.failed_launches or ()))


def is_cautious(task: Task) -> bool:
    return not any(entry.get("waived") for entry in task.failed_launches or ())


def try_again(changes: JobChangeSet, task: Task, node: str, report: Message) -> bool:
    """Record a failure, and return whether the task is to wait for another try."""
    entry = {"node": node, "lacks": report.get("lacks", ""), "doubtful": report.get("doubtful")}
    task.failed_launches = failures = [*(task.failed_launches or ()), entry]
    # A person waits at a terminal, so for a mere doubt the other nodes get one short wait.
    is_hurried = entry["doubtful"] and task.job.spec.interactive
    has_waited = is_hurried and len(failures) > len(failed_nodes(task))
    if not (report.get("final") or has_waited) and _has_another_node(changes, task):
        avoid = failed_nodes(task)
    elif is_cautious(task) and any(each["doubtful"] for each in failures):
        entry["waived"], avoid = True, [each["node"] for each in failures if not each["doubtful"]]
    else:
        return False
    # The nodes may be mended while it waits, so they are tried again at doubling intervals.
    seconds = AVOID_SECONDS * 2 ** min(len(failures) - len(failed_nodes(task)), 10)
    until = changes.now.timestamp() + (HURRIED_SECONDS if is_hurried else seconds)
    task.migration_constraint = {"avoid": avoid, "to": [], "until": until} if avoid else None
    return True


def _has_another_node(changes: JobChangeSet, task: Task) -> bool:
    """A node that is down is waited for only by a job that is known to be able to start."""
    job, failed = task.job, failed_nodes(task)
    most = MAX_NODES_IF_STARTED if job.started_at else MAX_NODES
    if len(failed) >= most or len(task.failed_launches or ()) >= MAX_TRIES or _is_hopeless(job):
        return False
    away = Q(drained=True) if job.started_at else Q(drained=True) | Q(connected=False)
    avoid = [*failed, *Node.objects.filter(away).values_list("name", flat=True)]
    kind = planner_input.to_job_class(job, changes.config, {"avoid": avoid, "to": []})
    return bool(place_on_idle_cluster(changes.config.cluster, kind.resolved))


def _is_hopeless(job: Job) -> bool:
    if job.started_at:
        return False
    in_error = islice((t for t in job.live_tasks if t.state == State.ERROR), MAX_HOPELESS_TASKS)
    return job.failed_count + len(list(in_error)) >= MAX_HOPELESS_TASKS
