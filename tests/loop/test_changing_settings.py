"""A change of settings costs what it touches, and leaves what reading everything anew would."""

import random
from dataclasses import fields

import pytest
from django.contrib.auth.models import User
from django.db import transaction

from nodes.models import Node
from scheduling import planner_input
from scheduling.accounting import budget_loader, members
from scheduling.cluster import draining
from scheduling.config import cluster_config, conversion, settings_log
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.charging import NO_COST
from scheduling.core.errors import RequestError
from scheduling.core.limit_types import NO_USAGE
from scheduling.loop import dispatcher
from scheduling.loop.dispatcher import Dispatcher
from scheduling.models import Limit, Membership, Project, Queue, Reservation, Resource
from scheduling.planner.cluster import Scope
from scheduling.planner.resource_map import ResourceMap
from tests.support.history import command


def node(name, **more):
    return {"name": name, "local": True, "cpus": 4, "mem": "8GB", **more}


def reserve(terms="CoreCnt=1", user="lead"):
    command(user, f"scontrol create reservation Duration=60 Accounts=ocean {terms}")


def member(name="owner"):
    return Membership.objects.get(user__username=name)


@pytest.fixture
def calls(monkeypatch):
    """Count the calls of some functions from now on, each under its name."""

    counted = []

    def counting(name, function):
        return lambda *args: counted.append(name) or function(*args)

    def count(*functions):
        for where, name in functions:
            monkeypatch.setattr(where, name, counting(name, getattr(where, name)))
        return counted

    return count


def test_what_leads_and_users_change_reads_no_other_node_and_renews_no_job(loop, calls):
    loop.apply(nodes=[node("n02"), node("n03")])
    loop.submit("-c 3 -t 60 -w n01")
    waiting = loop.submit("-c 4 -t 60 -w n01")
    loop.run_until_idle()
    backlog = loop.scheduler.dispatcher.backlog
    version = backlog.version
    work = calls((conversion, "to_host"), (planner_input, "to_job_class"), (budget_loader, "load"))
    changes = [
        lambda: members.add(Project.objects.get(), "outsider"),
        lambda: members.change(member(), max_cores=8, max_core_hours=100),
        lambda: members.remove(member("outsider")),
        lambda: reserve("StartTime=now+1day Nodes=n02"),
        lambda: Reservation.objects.get().delete(),
        lambda: User.objects.create(username="newcomer"),
        lambda: draining.set_drained([Node.objects.get(name="n03").pk], True),
    ]
    for change in changes:
        resource_map = loop.scheduler.active_jobs.resource_map
        change()
        loop.run_until_idle()
        assert loop.scheduler.active_jobs.resource_map is resource_map
    assert work == ["to_host"]  # For the node that was drained.
    assert (backlog.version, list(backlog.by_job)) == (version, [waiting])


def test_new_nodes_renew_each_class_once_and_a_few_in_each_pass(loop, calls, monkeypatch):
    monkeypatch.setattr(dispatcher, "RENEWALS_PER_PASS", 2)
    loop.submit("-c 4")
    jobs = [loop.submit(f"-c 4 -t {1 + number % 3}") for number in range(9)]
    loop.run_until_idle()
    work = calls((dispatcher, "resolve"), (planner_input, "to_job_class"))
    loop.apply(nodes=[node("n02", drained=True)])
    loop.scheduler.run_pass()
    assert work == ["resolve"] * 2
    loop.run_until_idle()
    draining.set_drained([Node.objects.get(name="n02").pk], False)
    assert loop.states(*jobs) == ["running"] + ["queued"] * 8


def test_a_change_that_is_rolled_back_leaves_no_trace(loop):
    before = cluster_config.current()
    with transaction.atomic():
        members.change(member(), max_cores=1)
        assert cluster_config.current().cluster.limits
        transaction.set_rollback(True)
    assert cluster_config.current().cluster is before.cluster


def test_a_process_that_is_further_behind_than_the_log_reads_everything(loop, monkeypatch):
    monkeypatch.setattr(settings_log, "ENTRIES_KEPT", 1)
    monkeypatch.setattr(settings_log, "_ENTRIES_BETWEEN_PRUNING", 1)
    loop.run_until_idle()
    members.change(member(), max_cores=2)
    job = loop.submit("-c 2 --array=1-2")
    members.change(member(), max_cores=3)
    members.add(Project.objects.get(), "outsider")
    loop.run_until_idle()
    assert len(loop.runs(job)) == 1
    assert_as_if_new(loop)


# The property test


def values(row):
    return [getattr(row, field.name) for field in fields(row)]


def describe_config(config):
    cluster = config.cluster
    return {
        "nodes": [(pk, n.name, n.drained, n.comment, n.cpus) for pk, n in config.nodes.items()],
        "hosts": [values(host) for host in cluster.hosts],
        "limits": [values(rule) for rule in cluster.limits],
        "reservations": {name: values(each) for name, each in cluster.reservations.items()},
        "invited": [(each.pk, [*each.projects.all()]) for each in config.reservations],
        "rules": (cluster.queues, cluster.environments, cluster.resources, cluster.policy),
        "derived": (cluster.sizes, cluster.scarcity, cluster.dimensions),
        "queues": {q: [host.id for host in config.hosts_of(q)] for q in config.queues},
        "others": (config.access_lists, config.routes, config.disabled, config.open_projects),
    }


def describe_map(resource_map):
    def name(key):
        scope, reservation = (key, "") if isinstance(key, Scope) else key
        assert scope.rule in resource_map.cluster.limits
        return scope.rule.name, scope.user, scope.project, reservation

    return {
        "runs": resource_map.runs,
        "free": resource_map.hosts_with_free_cores,
        "usage": {name(key): used for key, used in resource_map.usage.items() if used != NO_USAGE},
        "charges": {
            k: cost for k, cost in resource_map.reserved_charges.items() if cost != NO_COST
        },
        "timelines": {
            (reservation, host): (values(each.host), each.size, each.free, each.events, each.takes)
            for reservation, by_host in resource_map.timelines.items()
            for host, each in by_host.items()
        },
    }


def describe_backlog(backlog):
    described = {}
    for job, (class_queue, pending) in backlog.by_job.items():
        resolved, *rest = class_queue.job_class
        nodes = [(each.queue, [values(h) for h in each.hosts]) for each in resolved.candidates]
        assert class_queue.head() in backlog.lists[class_queue.list_key]
        described[job] = resolved.request, resolved.total, nodes, rest, class_queue.rank(pending)
    assert all(heads == sorted(heads) for heads in backlog.lists.values())
    return described


def assert_as_if_new(loop):
    scheduler, config = loop.scheduler, ClusterConfig("")
    assert describe_config(scheduler.config) == describe_config(config)
    active_jobs = scheduler.active_jobs
    resource_map = ResourceMap(config.cluster)
    for attempt in active_jobs.by_run_key.values():
        resource_map.put(planner_input.to_running_job(attempt, config, loop.now))
    assert describe_map(active_jobs.resource_map) == describe_map(resource_map)
    fresh = Dispatcher(active_jobs, scheduler.node_manager, scheduler.accounting, config)
    fresh.backlog.set_factors(scheduler.dispatcher.backlog.factors)
    fresh.update_backlog(active_jobs.jobs.values(), loop.now)
    assert describe_backlog(scheduler.dispatcher.backlog) == describe_backlog(fresh.backlog)
    in_service = {pk for pk, each in config.nodes.items() if each.cpus and not each.drained}
    assert scheduler.node_manager.available(scheduler.config).keys() == in_service
    budgets = budget_loader.load(loop.now.date(), scheduler.accounting.owners)
    assert scheduler.accounting.budgets().balances == budgets.balances
    assert scheduler.accounting.budgets().non_members >= budgets.non_members


def random_changes(loop, rng):
    def rename(model, field):
        row = rng.choice(model.objects.order_by("pk"))
        setattr(row, field, f"{getattr(row, field)}x")
        row.save()

    def some_node():
        return rng.choice(Node.objects.all())

    def submit():
        inside = [f"--reservation {each.pk}" for each in Reservation.objects.all()]
        options = ["-c 2", "-c 3 --nice=5", "-n 5", "-C big", "-L licence", "-x n01", *inside * 3]
        loop.submit(f"{rng.choice(options)} -t {rng.choice([10, 20])}", owner.username)

    def delete_idle_node():
        victim = some_node()
        if Node.objects.count() > 1 and not draining.explain_not_removable([victim]):
            victim.delete()

    def set_queue():
        nodes = [some_node().name for _ in range(rng.randint(0, 2))]
        settings = [{"priority": rng.randint(0, 9)}, {"nodes": nodes}, {"preemption": "requeue"}]
        loop.apply(queues=[{"name": Queue.objects.first().name, **rng.choice(settings)}])

    owner = User.objects.get(username="owner")
    features = [[], ["big"]]
    return [
        *[submit] * 6,
        set_queue,
        delete_idle_node,
        lambda: loop.apply(nodes=[node(f"n0{rng.randint(1, 4)}", features=rng.choice(features))]),
        lambda: loop.apply(nodes=[node(some_node().name, cpus=rng.choice([2, 6]))]),
        lambda: draining.set_drained([some_node().pk], rng.random() < 0.5),
        lambda: members.change(member(), max_cores=rng.choice([None, 5, 9])),
        lambda: members.change(member(), max_core_hours=rng.choice([None, 500])),
        lambda: members.add(Project.objects.get(), "outsider"),
        lambda: loop.apply(limits=[{"name": "each", "per": "user", "cores": rng.randint(6, 9)}]),
        lambda: Limit.objects.all().delete(),
        lambda: reserve(f"StartTime={rng.choice(['now', 'now+1hour'])} CoreCnt=2"),
        lambda: reserve("StartTime=now CoreCnt=1", "boss"),
        lambda: Reservation.objects.filter(pk__in=Reservation.objects.all()[:1]).delete(),
        lambda: loop.apply(
            site={rng.choice(["age_points", "fair_share_points"]): rng.randint(1, 9)}
        ),
        lambda: Resource.objects.get_or_create(name="dongle"),
        lambda: rename(Node, "name"),
        lambda: loop.apply(users=[{"name": "outsider", "active": rng.random() < 0.5}]),
        lambda: loop.apply(projects=[{"name": "ocean", "core_hours": rng.randint(4000, 5000)}]),
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_config_map_and_backlog_equal_new_ones_after_any_changes(loop, monkeypatch, seed):
    monkeypatch.setattr(dispatcher, "RENEWALS_PER_PASS", 2)
    rng = random.Random(seed)
    loop.apply(nodes=[node("n02", features=["big"])])
    loop.run_until_idle()
    changes = random_changes(loop, rng)
    for _ in range(15):
        for change in rng.sample(changes, 3):
            try:
                change()
            except (RequestError, AssertionError):  # The job or the reservation is refused.
                continue
            if rng.random() < 0.5:
                loop.scheduler.run_pass()
        loop.run_until_idle()
        assert_as_if_new(loop)
