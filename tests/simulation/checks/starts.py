"""Each new attempt was allowed to start, and fits its nodes, its limits and its budgets.

The rules are stated here as the manual gives them, without Fairway's planner or its config.
"""

import time
from collections import Counter, defaultdict, namedtuple

from tests.simulation.checks.snapshot import indices_of, parts_of, query
from tests.simulation.job_requests import LICENCES, SINGLETON_NAME
from tests.simulation.records import Violation

DAY_SECONDS = 86400  # What is set aside for a job that has no walltime.

Limit = namedtuple(
    "Limit", "name queue project_id user_id qos per running_jobs cores gpus nodes mem"
)
Holder = namedtuple("Holder", "queue project_id user_id qos")  # Whom an attempt counts against.


class StartChecks:
    def __init__(self, records, ledger):
        self._records = records
        self._ledger = ledger
        self._placements = {}  # For each attempt ever committed: its job, index and nodes' parts.
        self._previous = {}  # The id of each task's last attempt.
        self._singletons = defaultdict(list)  # By owner, the jobs of that name that never finished.

    def check(self, snapshot):
        self._note_singletons(snapshot)
        started = [attempt for attempt in snapshot.new_attempts if attempt.is_live]
        if len(started) != len(snapshot.new_attempts):
            raise Violation(f"an attempt has ended before it was sent: {snapshot.new_attempts}")
        if started or snapshot.resumed_attempts:
            _check_capacity(snapshot, [*started, *snapshot.resumed_attempts])
        if started:
            for attempt in started:
                self._check_task_may_start(snapshot, attempt)
            _check_settings(snapshot, started)
            _check_limits(snapshot, started)
            self._check_budgets(snapshot, started)

    def check_launches(self):
        """What the nodes have been given is what the database has committed."""
        while self._records.unchecked_launches:
            run = self._records.unchecked_launches.pop()
            job_id, index, parts = self._placements.get(run.attempt_id, (None, None, []))
            request = run.request
            given = (run.job.id, run.index, run.node.id, request["ncpus"], request["ngpus"])
            if given not in (
                (job_id, index, part["node"], part["cores"], part["amounts"].get("gpus", 0))
                for part in parts
            ):
                raise Violation(f"attempt {run.attempt_id} was launched, but never committed so")

    # The task

    def _note_singletons(self, snapshot):
        for job_id, row in snapshot.changed_jobs.items():
            job = self._records.jobs[job_id]
            if job.request.name == SINGLETON_NAME:
                waiting = self._singletons[job.request.owner]
                if job not in waiting and not job.outcomes:
                    waiting.append(job)
                elif job in waiting and not row.is_live:
                    waiting.remove(job)

    def _check_task_may_start(self, snapshot, attempt):
        job = self._records.jobs[attempt.job_id]
        [index] = indices_of(snapshot.tasks[attempt.task_id].indices)
        self._placements[attempt.id] = (job.id, index, parts_of(attempt.placement))
        is_first = attempt.task_id not in self._previous
        self._previous[attempt.task_id] = attempt.id
        at_once = job.request.tasks_at_once
        problems = {
            "was cancelled": index in job.cancelled,
            "is held": index in job.held,
            "is deferred": is_first and job.not_before > time.time(),
            "has an unmet dependency": is_first and not self._is_dependency_met(job, index),
            "is over its array's limit": at_once
            and sum(each.job_id == job.id for each in snapshot.attempts.values()) > at_once,
        }
        for problem, applies in problems.items():
            if applies:
                raise Violation(f"task {index} of job {job.id} {problem}, and yet has started")

    def _is_dependency_met(self, job, index):
        if not job.dependency:
            return True
        if job.dependency.kind == "singleton":
            return all(other.id >= job.id for other in self._singletons[job.request.owner])
        return all(_has_met(target, job, index) for target in self._records.targets_of(job))

    # Budgets

    def _check_budgets(self, snapshot, started):
        """What has been charged and what running jobs may still cost stay within each budget.

        A job in a reservation is left out, since a lead's reservation has been paid for.
        """
        committed = self._ledger.spent.copy()
        for attempt in snapshot.attempts.values():
            if not attempt.reservation:
                _, project_id, user_id, _ = _holder(snapshot, attempt)
                seconds = DAY_SECONDS
                if attempt.walltime_seconds:
                    seconds = max(attempt.walltime_seconds - attempt.charged_so_far, 0)
                cost = int(attempt.ncpus * attempt.charge_factor * seconds)
                committed[project_id, None] += cost
                committed[project_id, user_id] += cost
        payers = set()
        for attempt in started:
            if attempt.charge_factor and not attempt.reservation:
                _, project_id, user_id, _ = _holder(snapshot, attempt)
                payers |= {(project_id, None), (project_id, user_id)}
        for project_id, user_id, hours in query(
            "SELECT project_id, NULL, core_hours FROM scheduling_allocation UNION ALL"
            " SELECT project_id, user_id, max_core_hours FROM scheduling_membership"
            " WHERE max_core_hours IS NOT NULL"
        ):
            payer = (project_id, user_id)
            if payer in payers and committed[payer] > hours * 3600:
                raise Violation(
                    f"{payer} has {hours} hours, and is committed to {committed[payer]} s"
                )


def _has_met(target, job, index):
    """A dependency stays met if its target is requeued, so any outcome so far counts."""
    kind = job.dependency.kind
    awaited = set(target.request.indices)
    if kind == "aftercorr" and job.request.tasks and target.request.tasks:
        awaited &= {index}
    ended = {each for each, _ in target.outcomes}
    succeeded = {each for each, state in target.outcomes if state == "completed"}
    match kind:
        case "after":  # A task that is suspended on its way to its node counts as started.
            return awaited <= ended | target.last_attempts.keys()
        case "afterany":
            return awaited <= ended
        case "afternotok":
            return awaited <= ended and any(s != "completed" for _, s in target.outcomes)
    return awaited <= succeeded


def _holder(snapshot, attempt):
    job = snapshot.jobs[attempt.job_id]
    return Holder(attempt.queue, job.project_id, job.owner_id, job.qos)


def _check_capacity(snapshot, started):
    """No node that has just been given an attempt is overbooked, and nor are the licences."""
    used = defaultdict(Counter)
    for attempt in snapshot.attempts.values():
        for part in parts_of(attempt.placement):
            amounts, on_node = part["amounts"], used[part["node"]]
            on_node["cores"] += 0 if attempt.preempted else part["cores"]
            on_node["mem"] += amounts.get("mem", 0)
            on_node["gpus"] += amounts.get("gpus", 0)
            on_node["licence"] += amounts.get("licence", 0)
    if (licences := sum(each["licence"] for each in used.values())) > LICENCES:
        raise Violation(f"{licences} licences are in use")
    node_ids = {part["node"] for attempt in started for part in parts_of(attempt.placement)}
    for node_id, cores, mem, gpus in query("SELECT id, cpus, mem_bytes, gpus FROM nodes_node"):
        held = used[node_id]
        if node_id in node_ids and (
            held["cores"] > cores or held["mem"] > mem or held["gpus"] > gpus
        ):
            raise Violation(f"node {node_id} is overbooked: {held}")


def _check_settings(snapshot, started):
    """The attempts' nodes, queues and owners are all in service."""
    nodes = {pk for (pk,) in query("SELECT id FROM nodes_node WHERE NOT drained")}
    queues = {name for (name,) in query("SELECT name FROM scheduling_queue WHERE started")}
    nodes_of_queue = defaultdict(set)
    for name, node_id in query(
        "SELECT name, node_id FROM scheduling_queue_nodes JOIN scheduling_queue AS queue"
        " ON queue.id = queue_id"
    ):
        nodes_of_queue[name].add(node_id)
    members = query(
        "SELECT project_id, user_id FROM scheduling_membership JOIN auth_user"
        " ON auth_user.id = user_id WHERE is_active"
    )
    for attempt in started:
        used = {part["node"] for part in parts_of(attempt.placement)}
        listed = None if attempt.reservation else nodes_of_queue[attempt.queue]
        if not used <= nodes or (listed and not used <= listed):
            raise Violation(f"a node is drained, or is not in the queue: {attempt}")
        if attempt.queue not in queues:
            raise Violation(f"the queue is stopped: {attempt}")
        if _holder(snapshot, attempt)[1:3] not in members:
            raise Violation(f"the owner is disabled, or has left the project: {attempt}")


def _check_limits(snapshot, started):
    """No limit or cap that a new attempt counts against is exceeded."""
    rows = query(
        "SELECT l.name, q.name, project_id, user_id, s.name, per, running_jobs, cores, gpus,"
        " nodes, mem_bytes"
        " FROM scheduling_limit AS l LEFT JOIN scheduling_queue AS q ON q.id = queue_id"
        " LEFT JOIN scheduling_qos AS s ON s.id = qos_id WHERE per <> 'job' UNION ALL"
        " SELECT 'a cap', NULL, project_id, user_id, NULL, '', NULL, max_cores, NULL, NULL, NULL"
        " FROM scheduling_membership WHERE max_cores IS NOT NULL"
    )
    if not rows:
        return
    used = defaultdict(Counter)
    for attempt in snapshot.attempts.values():
        amounts = used[_holder(snapshot, attempt)]
        amounts["running_jobs"] += 1
        amounts["cores"] += attempt.ncpus
        amounts["gpus"] += attempt.ngpus
        for part in parts_of(attempt.placement):
            amounts.update(nodes=1, mem=part["amounts"].get("mem", 0))
    wants_gpus = {_holder(snapshot, attempt) for attempt in started if attempt.ngpus}
    for holder in {_holder(snapshot, attempt) for attempt in started}:
        for limit in map(Limit._make, rows):
            if _is_under(limit, holder):
                sharers = (other for other in used if _shares_limit(limit, holder, other))
                total = sum((used[other] for other in sharers), Counter())
                for name in (
                    "running_jobs",
                    "cores",
                    "nodes",
                    "mem",
                    *["gpus"] * (holder in wants_gpus),
                ):
                    cap = getattr(limit, name)
                    if cap is not None and total[name] > cap:
                        raise Violation(f"{holder} is over {limit}, with {dict(total)}")


def _is_under(limit, holder):
    named = (limit.queue, limit.project_id, limit.user_id, limit.qos)
    return all(value in (None, own) for value, own in zip(named, holder, strict=True))


def _shares_limit(limit, holder, other):
    field = f"{limit.per}_id"
    return _is_under(limit, other) and getattr(holder, field, None) == getattr(other, field, None)
