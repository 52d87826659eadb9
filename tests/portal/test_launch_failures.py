"""Where a task goes that could not be launched. Reports are made up."""

from unittest import mock

import pytest
from django.utils import timezone

from nodes.models import Node
from scheduling import planner_input
from scheduling.config import cluster_config
from scheduling.db.locking import scheduler_lock
from scheduling.lifecycle import attempts, launch_failures, loading, migration
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.transactions import job_transaction
from scheduling.loop.launch_failure_drain import LaunchFailureDrainer
from scheduling.models import Attempt, Job, Task
from scheduling.planner.placement import place_on_idle_cluster
from scheduling.planner.search import Start
from tests.support.history import submitted


@pytest.fixture
def nodes(as_):
    def make(count):
        for number in range(2, count + 1):
            Node.objects.create(name=f"n{number:02}", local=True, cpus=4, mem_bytes=8 << 30)
        Node.objects.update(connected=True)
        with scheduler_lock():
            cluster_config.announce_change()

    return make


def submit(options="--no-requeue", user="owner"):
    return submitted(user, options, timezone.now())


def launch(job_id, **report):
    """Send its next task to the first node that it may go to, where it fails. Returns the node."""
    with job_transaction(Actor()) as changes:
        job = loading.with_live_tasks(Job.objects.filter(id=job_id))[job_id]
        kind = planner_input.to_job_class(
            job,
            changes.config,
            migration.constraint_of(attempts.next_task_to_start(job), changes.config),
        )
        choice, grants = place_on_idle_cluster(changes.config.cluster, kind.resolved)
        start = Start(job_id, kind, choice, grants, 0, kind.seconds)
        attempt = attempts.dispatch(changes, job, start, {grant.host.id: "" for grant in grants})
    with job_transaction(Actor()) as changes:
        attempts.record_end(
            changes, attempt, {"cause": "launch", "message": "no such place", **report}
        )
    return attempt.node_name


def tries(job_id, **report):
    names = []
    while Job.objects.get(id=job_id).state == "queued":
        names.append(launch(job_id, **report))
    return names


@pytest.mark.parametrize(("count", "tried"), [(1, 1), (3, 3), (9, launch_failures.MAX_NODES)])
def test_a_task_that_fails_everywhere_is_tried_once_on_each_of_a_few_nodes(nodes, count, tried):
    nodes(count)
    names = tries(job_id := submit())
    assert len(names) == len(set(names)) == tried
    job, task = Job.objects.get(id=job_id), Task.objects.get()
    assert job.reason.startswith(f"Could not start on {names[-1]}: no such place")
    assert (job.state, task.runs, task.failed_launches) == ("failed", 1, None)


def test_no_task_waits_for_a_node_that_is_out_of_service_or_that_it_may_not_use(nodes):
    nodes(4)
    Node.objects.filter(name="n02").update(drained=True)
    Node.objects.filter(name="n03").update(connected=False)
    assert tries(submit("--exclude n04")) == ["n01"]
    assert tries(submit(), final=True) == ["n01"]


def test_an_array_that_can_start_nowhere_soon_gets_one_try_a_task(nodes):
    nodes(2)
    assert len(tries(submit("-a 1-10"))) == 10 + launch_failures.MAX_HOPELESS_TASKS


def test_a_job_on_two_nodes_avoids_only_the_one_that_failed(nodes):
    nodes(3)
    launch(job_id := submit("-N 2"), node="n02")
    assert Task.objects.get().migration_constraint["avoid"] == ["n02"]
    assert tries(job_id) == ["n01"]


def test_doubts_are_waived_once_no_other_node_is_left(nodes):
    nodes(2)
    job_id = submit()
    assert (launch(job_id), launch(job_id, doubtful=True)) == ("n01", "n02")
    assert not launch_failures.is_cautious(Task.objects.get())
    assert tries(job_id) == ["n02"]


@pytest.mark.parametrize(
    ("count", "tasks", "drained"),
    [
        (2, [(1, "directory", "n01", "n02")] * 3, ["n01"]),
        (2, [(1, "directory", "n01", "n02")] * 2, []),
        (2, [(1, "", "n01", "n02")] * 9, []),  # Its owner may have arranged it.
        (2, [(1, "program", "n01", "n02")] * 9, []),
        (2, [(user, "program", "n01", "n02") for user in (1, 2, 1)], ["n01"]),
        (4, [(1, "directory", "n01", "n02")] * 9, []),  # Only n02 is known to have it.
        (4, [(1, "account", "n01", other) for other in ("n02", "n03", "n02")], ["n01"]),
        (4, [(user, "directory", "n01 n02 n03", "n04") for user in (1, 2, 3)], []),
        (9, [(1, "directory", "n01 n02", f"n0{n}") for n in range(3, 10)], ["n01"]),
    ],
)
def test_a_node_is_drained_only_if_it_is_the_exception(nodes, count, tasks, drained):
    nodes(count)
    config, node_manager = cluster_config.current(), mock.Mock()
    drainer = LaunchFailureDrainer(node_manager)
    for user, lacks, failed_on, started_on in tasks:
        task = Task(failed_launches=[{"node": name, "lacks": lacks} for name in failed_on.split()])
        job, placement = Job(id=1, owner_id=user), [{"name": started_on}]
        drainer.on_started(Attempt(job=job, task=task, queue="cpu", placement=placement), config)
    assert {config.nodes[call.args[0]].name for call in node_manager.drain.call_args_list} == set(
        drained
    )
