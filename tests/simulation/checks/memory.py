"""After a pass, the loop's memory agrees with the database.

This is the only check that knows the loop's insides. While the loop has work left for its next
pass it may lag behind, so then nothing is compared.
"""

import math
from collections import Counter
from operator import attrgetter
from weakref import WeakSet

from django.utils import timezone

from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.planner.cluster import CPU_DIM, GPU_DIM, INFINITE_SECONDS, Owner
from scheduling.planner.resource_map import NO_RESERVATION
from tests.simulation.checks.snapshot import AttemptRow, JobRow, indices_of, parts_of, query
from tests.simulation.records import Violation

# Building a large resource map afresh costs as much as a pass. What that finds is a drift, which
# lasts, so with more attempts than this it is done only after some of the passes.
MAX_ATTEMPTS_TO_REBUILD = 50
PASSES_PER_REBUILD = 10
_JOB_FIELDS = JobRow._fields[1:]
_ATTEMPT_FIELDS = [name for name in AttemptRow._fields[1:] if name != "placement"]
_checked_configs = WeakSet()


def check(scheduler, snapshot, spent, passes):
    if not scheduler.has_unfinished_work:
        _check_jobs(scheduler.active_jobs, snapshot)
        _check_backlog(scheduler.dispatcher.backlog, snapshot)
        _check_config(scheduler.config)
        _check_free_resources(scheduler.active_jobs.resource_map, snapshot)
        if len(snapshot.attempts) <= MAX_ATTEMPTS_TO_REBUILD or passes % PASSES_PER_REBUILD == 0:
            _check_resource_map(scheduler.active_jobs, scheduler.config)
        _check_budgets(scheduler.accounting, spent)


def _compare(what, in_memory, expected):
    """Raise a violation that names the keys at which two mappings differ."""
    if in_memory != expected:
        differences = {
            key: (in_memory.get(key), expected.get(key))
            for key in in_memory | expected
            if in_memory.get(key) != expected.get(key)
        }
        raise Violation(f"{what} in memory and in the database differ: {differences}")


def _check_jobs(active_jobs, snapshot):
    jobs = active_jobs.jobs
    for what, objects, rows, fields in (
        ("jobs", jobs, snapshot.jobs, _JOB_FIELDS),
        ("attempts", active_jobs.attempts, snapshot.attempts, _ATTEMPT_FIELDS),
    ):
        values = attrgetter(*fields)
        in_memory = {pk: values(each) for pk, each in objects.items()}
        _compare(what, in_memory, {pk: values(row) for pk, row in rows.items()})
    tasks = {
        task.pk: (job.id, str(task.indices), task.state, task.holds, task.blocked, task.cause)
        for job in jobs.values()
        for task in job.live_tasks
    }
    _compare("tasks", tasks, {pk: row[2:] for pk, row in snapshot.tasks.items()})


def _check_backlog(backlog, snapshot):
    queued = Counter()
    for task in snapshot.tasks.values():
        if task.state == "queued":
            queued[task.job_id] += len(indices_of(task.indices))
    running = Counter(attempt.job_id for attempt in snapshot.attempts.values())
    startable = {}
    for job_id, count in queued.items():
        job = snapshot.jobs[job_id]
        if min(count, (job.array_limit or math.inf) - running[job_id]) > 0:
            startable[job_id] = job.walltime_seconds or INFINITE_SECONDS
    for pk, job in snapshot.jobs.items():  # A heterogeneous job may start only whole.
        ids = range(pk - job.het_offset, pk - job.het_offset + job.het_size)
        if not all(queued[each] for each in ids):
            startable.pop(pk, None)
    in_memory = {
        pk: job_class.seconds
        for leader, (queue, _) in backlog.by_job.items()
        for pk, job_class in enumerate(queue.job_class.components or [queue.job_class], leader)
    }
    _compare("the walltimes of the jobs that may start", in_memory, startable)


def _check_config(config):
    [(version,)] = query("SELECT settings_version FROM scheduling_turn")
    _compare("the settings", {"version": config.version}, {"version": version})
    if config not in _checked_configs:
        _checked_configs.add(config)
        _compare("the settings", _settings(config), _settings(ClusterConfig(version)))


def _settings(config):
    cluster = config.cluster
    now = int(timezone.now().timestamp())
    return {
        "disabled users": config.disabled,
        "drained nodes": {pk: node.drained for pk, node in config.nodes.items()},
        "nodes": {host.id: host.capacity for host in cluster.hosts},
        "queues": cluster.queues,
        "limits": sorted(map(repr, cluster.limits)),
        "reservations": {
            name: (each.times, each.parts)
            for name, each in cluster.reservations.items()
            if each.current(now)
        },
        "policy": cluster.policy,
    }


def _check_free_resources(resource_map, snapshot):
    held = Counter()
    for attempt in snapshot.attempts.values():
        for part in parts_of(attempt.placement):
            held[part["node"], CPU_DIM] += 0 if attempt.preempted else part["cores"]
            held[part["node"], GPU_DIM] += part["amounts"].get("gpus", 0)
    in_memory = Counter()
    for host in resource_map.cluster.hosts:
        timeline = resource_map.timelines[NO_RESERVATION][host.id]
        for dimension in (CPU_DIM, GPU_DIM):
            in_memory[host.id, dimension] = timeline.size[dimension] - timeline.free[dimension]
    _compare("the nodes' cores and GPUs in use", +in_memory, +held)


def _check_resource_map(active_jobs, config):
    """The map that was updated job by job equals one that is built afresh from the attempts."""
    attempts = list(active_jobs.attempts.values())
    fresh = planner_input.to_resource_map(attempts, config, timezone.now())
    _compare("the resource maps", _holdings(active_jobs.resource_map), _holdings(fresh))


def _holdings(resource_map):
    timelines = resource_map.timelines
    return {
        "runs": {key: (run.parts, run.seconds) for key, run in resource_map.runs.items()},
        "suspended": resource_map.suspended,
        "free": {
            (name, pk): each.free for name in timelines for pk, each in timelines[name].items()
        },
        "nodes with free cores": resource_map.hosts_with_free_cores,
        "usage": {repr(scope): used for scope, used in resource_map.usage.items() if any(used)},
        "reserved": {payer: c for payer, c in resource_map.reserved_charges.items() if any(c)},
    }


def _check_budgets(accounting, spent):
    if not accounting._budgets_due:  # The next pass reads them again.
        return
    budgets = accounting._budgets
    for project_id, name, hours, reservations in query(
        "SELECT p.id, p.name, core_hours,"
        " (SELECT COUNT(*) FROM scheduling_reservation WHERE project_id = p.id)"
        " FROM scheduling_project AS p JOIN scheduling_allocation ON project_id = p.id"
    ):
        in_memory = budgets.balances[name].core_seconds
        balance = hours * 3600 - spent[project_id, None]
        # What a lead's reservation may still cost is set aside too.
        balance = min(balance, in_memory) if reservations else balance
        _compare("a balance", {name: in_memory}, {name: balance})
    for project_id, project, user_id, user in query(
        "SELECT p.id, p.name, u.id, username FROM scheduling_membership"
        " JOIN scheduling_project AS p ON p.id = project_id JOIN auth_user AS u ON u.id = user_id"
        " WHERE max_core_hours IS NOT NULL"
    ):
        in_memory = budgets.spent.get(Owner(user, project), 0)
        _compare("a member's spending", {user: in_memory}, {user: spent[project_id, user_id]})
