"""Planning in slices does a bounded amount each time, and ends with what a whole plan decides."""

import random

import pytest

from scheduling.core.limit_types import RUNNING_JOBS
from scheduling.planner import backlog, slicing
from scheduling.planner.cluster import LimitRule, Owner, QueueRule
from scheduling.planner.plan import Pass
from scheduling.planner.slicing import SlicedPlanner
from tests.planner.scenario import Scenario, host

HOG, BYSTANDER = Owner("hog", "project"), Owner("bystander", "project")


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(slicing, "MAX_STARTS", 3)
    monkeypatch.setattr(slicing, "MAX_WORK", 50)
    monkeypatch.setattr(backlog, "MAX_SHARED_CLASSES", 3)


@pytest.fixture
def considered(monkeypatch):
    """The job of each call of `Pass.consider`."""
    jobs, consider = [], Pass.consider

    def counting(self, pending, job_class):
        jobs.append(pending.job)
        return consider(self, pending, job_class)

    monkeypatch.setattr(Pass, "consider", counting)
    return jobs


def one_slice(cluster, planner):
    decided = planner.plan(cluster.snapshot, cluster.now)
    for start in decided.starts:
        queue, pending = cluster.backlog.by_job[start.job]
        cluster.backlog.remove(start.job)
        if pending.tasks > 1:
            cluster.backlog.put(queue.job_class, pending._replace(tasks=pending.tasks - 1))
        cluster.resource_map.put(start.to_running_job((start.job, pending.tasks)))
    return decided.starts


def all_slices(cluster, planner):
    starts = one_slice(cluster, planner)
    for _ in range(2000):
        if not planner.has_unfinished_work:
            return starts
        starts += one_slice(cluster, planner)
    raise AssertionError("the planner never finishes")


def places(starts):
    return sorted((start.job, [each.host.id for each in start.assignments]) for start in starts)


def random_cluster(seed):
    rng = random.Random(seed)
    limits = rng.choice([(), (LimitRule("few", user="a", caps={RUNNING_JOBS: 2}),)])
    cluster = Scenario(
        *(host(n, 8, 16) for n in range(4)), depth=rng.choice([0, 1, 3]), limits=limits
    )
    for node in range(4):
        cluster.running(rng.randint(1, 7), rng.randint(1, 5), on=node)
    for _ in range(40):
        size = {"cores": rng.choice([1, 2, 7, 8, 8, 8]), "gigabytes": rng.randint(1, 12)}
        who = {"owner": Owner(rng.choice("aab"), "project"), "waited": rng.random()}
        cluster.submit(walltime=rng.randint(1, 6), tasks=rng.choice([1, 1, 3]), **size, **who)
    return cluster


@pytest.mark.parametrize("seed", range(30))
def test_slices_start_the_jobs_of_a_whole_plan_in_the_same_places(small_slices, seed):
    cluster = random_cluster(seed)
    whole = cluster.plan().starts
    assert places(all_slices(cluster, SlicedPlanner(cluster.backlog))) == places(whole)


@pytest.mark.parametrize("seed", range(10))
def test_an_owners_own_list_of_classes_changes_no_decision(monkeypatch, seed):
    def starts():
        cluster = random_cluster(seed)
        cluster.backlog.set_factors({Owner("a", "project"): 0.002, Owner("b", "project"): 0.001})
        return [start.job for start in cluster.plan().starts]

    expected = starts()
    monkeypatch.setattr(backlog, "MAX_SHARED_CLASSES", 2)
    assert starts() == expected


def test_a_large_array_starts_a_few_tasks_in_each_slice(small_slices):
    cluster = Scenario(8, 8)
    cluster.submit(tasks=100)
    planner = SlicedPlanner(cluster.backlog)
    assert len(one_slice(cluster, planner)) == 3
    assert planner.has_unfinished_work
    assert len(all_slices(cluster, planner)) == 13


@pytest.mark.parametrize(("tasks", "starts_early"), [(150, True), (200, False)])
def test_a_later_job_does_not_wait_for_the_starts_of_an_array_that_leaves_room_for_it(
    monkeypatch, tasks, starts_early
):
    monkeypatch.setattr(slicing, "MAX_STARTS", 3)
    cluster = Scenario(80, 80)
    cluster.submit(tasks=tasks, owner=HOG, waited=1)
    later = cluster.submit(owner=BYSTANDER)
    planner = SlicedPlanner(cluster.backlog)
    started = [start.job for _ in range(6) for start in one_slice(cluster, planner)]
    assert (later in started) == starts_early
    assert len(started + all_slices(cluster, planner)) == min(tasks + 1, 160)


def test_an_early_start_that_comes_late_delays_no_backfill_reservation(monkeypatch):
    monkeypatch.setattr(slicing, "MAX_STARTS", 1)
    monkeypatch.setattr(slicing, "MAX_EARLY_STARTS", 0)
    cluster = Scenario(64)
    cluster.running(2, 2)
    cluster.submit(tasks=50, walltime=1, owner=HOG, waited=2)
    cluster.submit(64, owner=HOG, waited=1)
    later = cluster.submit(walltime=1.5, owner=BYSTANDER)
    planner = SlicedPlanner(cluster.backlog)
    for _ in range(6):
        one_slice(cluster, planner)
    cluster.now += 3600
    monkeypatch.setattr(slicing, "MAX_EARLY_STARTS", 1)
    assert later not in [start.job for start in one_slice(cluster, planner)]


def with_jobs_that_all_differ(count):
    """Two of eight cores are free for two hours, and each waiting job needs more."""
    cluster = Scenario(host(0, 8), queues=[QueueRule("urgent", tier=1)], depth=1)
    cluster.running(6, 2)
    for number in range(count):
        cluster.submit(8, owner=HOG, gigabytes=1 + number, waited=1)
    return cluster, SlicedPlanner(cluster.backlog)


@pytest.mark.parametrize("count", [50, 500])
def test_a_bystander_starts_in_one_short_slice_behind_jobs_that_all_differ(
    small_slices, considered, count
):
    cluster, planner = with_jobs_that_all_differ(count)
    assert not all_slices(cluster, planner)
    too_long = cluster.submit(walltime=3, owner=BYSTANDER)  # It would delay the first job.
    short = cluster.submit(walltime=1, owner=BYSTANDER)
    planner.note_arrival(too_long)
    planner.note_arrival(short)
    considered.clear()
    assert [start.job for start in one_slice(cluster, planner)] == [short]
    assert len(considered) < 15


def test_a_later_job_does_not_take_what_was_freed_from_one_that_no_slice_has_reached(small_slices):
    cluster, planner = with_jobs_that_all_differ(50)
    ending = cluster.running(2, 1)
    earlier = cluster.submit(2, owner=HOG, waited=0.5)
    later = cluster.submit(2, owner=BYSTANDER)
    assert not all_slices(cluster, planner)
    cluster.resource_map.remove(ending)
    first_slice = planner.slice_number + 1
    assert not one_slice(cluster, planner)
    assert planner.decided_until < first_slice
    assert [start.job for start in all_slices(cluster, planner)] == [earlier]
    assert planner.decided_until >= first_slice
    assert later in cluster.backlog.by_job


def test_a_new_fair_share_does_not_visit_each_class_of_one_owner(small_slices, monkeypatch):
    cluster, _ = with_jobs_that_all_differ(50)
    ranked, rank = [], backlog.JobClassQueue.rank
    monkeypatch.setattr(
        backlog.JobClassQueue, "rank", lambda *args: ranked.append(1) or rank(*args)
    )
    cluster.backlog.set_factors({HOG: 0.5})
    assert len(ranked) == 3
