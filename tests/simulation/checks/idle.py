"""When the loop says that it has nothing to do, no work has been left behind."""

import time

from tests.simulation.checks import components
from tests.simulation.checks.snapshot import indices_of, parts_of, query
from tests.simulation.job_requests import SINGLETON_NAME
from tests.simulation.records import Violation


def check(world):
    """Call it when no message can be delivered, and the last pass has left no unfinished work."""
    snapshot = world.checks.snapshot
    disabled = {pk for (pk,) in query("SELECT id FROM auth_user WHERE NOT is_active")}
    for task in snapshot.tasks.values():
        job = world.records.jobs[task.job_id]
        is_disabled = snapshot.jobs[job.id].owner_id in disabled
        if problem := _overdue_change(world, job, task, is_disabled):
            raise Violation(f"the loop is idle, though {problem}: {task}")
    components.check_idle(world.records, snapshot)
    for connection in world.leader.links.open_connections:
        if not (connection.to_node or connection.to_leader):
            _check_node(connection.node, snapshot)


def _overdue_change(world, job, task, is_disabled):
    """Return why the task should have left its state, or ""."""
    if task.state == "queued" and is_disabled:
        return "its owner is disabled"
    if task.state == "held" and not (task.holds or is_disabled):
        return "nothing holds it"
    if task.state == "deferred" and job.request.not_before <= time.time():
        return "its start time has come"
    if task.state == "queued" and job.request.immediate:
        if not job.last_attempts.keys() >= set(indices_of(task.indices)):
            return "it was to start at once"
    if task.state == "blocked" and not task.cause and _is_dependency_decided(world, job):
        return "its dependency is decided"
    return ""


def _is_dependency_decided(world, job):
    if not job.dependency:
        return False
    live_jobs = world.checks.snapshot.jobs
    if job.dependency.kind != "singleton":
        targets = (each for target in world.records.targets_of(job) for each in target.components)
        return live_jobs.keys().isdisjoint(each.id for each in targets)
    earlier = (world.records.jobs[pk].request for pk in live_jobs if pk < job.id)
    return (job.request.owner, SINGLETON_NAME) not in ((each.owner, each.name) for each in earlier)


def _check_node(node, snapshot):
    """A connected node runs just its open attempts, each in the state that was asked for."""
    attempts = {
        attempt.id: attempt
        for attempt in snapshot.attempts.values()
        if any(part["node"] == node.id for part in parts_of(attempt.placement))
    }
    if not node.runs.keys() <= attempts.keys():
        raise Violation(f"node {node.id} runs {[*node.runs]}, and should run {[*attempts]}")
    for attempt in attempts.values():
        run = node.runs.get(attempt.id)
        if not run:
            is_as_asked = len(parts_of(attempt.placement)) > 1  # Another part has yet to end.
        elif run.is_stopping or attempt.stop_cause:
            is_as_asked = run.is_stopping
        else:
            is_suspended = snapshot.tasks[attempt.task_id].state == "suspended"
            asked = (is_suspended, attempt.walltime_seconds)
            is_as_asked = (run.is_suspended, run.walltime_seconds) == asked
        if not is_as_asked:
            raise Violation(f"node {node.id} has not done as it was asked with {attempt}")
