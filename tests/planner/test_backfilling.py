"""Priority, backfilling, advance reservations, limits and allocations."""

import pytest

from scheduling.core.charging import Cost
from scheduling.core.limit_types import CORES, RUNNING_JOBS
from scheduling.core.units import GB
from scheduling.planner.cluster import (
    INFINITE_SECONDS,
    AdvanceReservation,
    LimitRule,
    Owner,
    QueueRule,
)
from tests.planner.scenario import NOW, Scenario, hours

FIRST, SECOND = Owner("a", "first"), Owner("b", "second")


@pytest.mark.parametrize(("walltime", "starts"), [(4, True), (4.999, True), (5, False), (6, False)])
def test_a_job_backfills_only_if_it_ends_strictly_before_the_backfill_reservation(walltime, starts):
    cluster = Scenario(128)
    cluster.backlog.set_factors({FIRST: 1.0, SECOND: 0.75})
    cluster.running(cores=68, hours_left=5)
    short = cluster.submit(cores=40, walltime=walltime, owner=SECOND)
    big = cluster.submit(cores=128, walltime=10, owner=FIRST)

    assert cluster.starts() == [short] * starts
    assert cluster.planned_start(big)[:2] == (NOW + hours(5), True)


def test_a_long_job_may_use_what_the_protected_one_leaves_over():
    cluster = Scenario(10)
    cluster.running(cores=5, hours_left=5)
    cluster.submit(cores=8)
    fits, _ = cluster.submit(cores=2, walltime=99), cluster.submit(cores=1, walltime=99)
    assert cluster.starts() == [fits]


@pytest.mark.parametrize(("depth", "starts"), [(0, False), (5, True), (6, False)])
def test_the_depth_is_how_many_blocked_jobs_are_protected(depth, starts):
    cluster = Scenario(10, depth=depth)
    cluster.running(cores=8, hours_left=1)
    for _ in range(5):
        cluster.submit(cores=8)
    sixth = cluster.submit(cores=10)
    long = cluster.submit(cores=2, walltime=50)
    assert cluster.starts() == [long] * starts
    assert cluster.planned_start(sixth).protected == (depth == 6)


def test_with_no_backfilling_a_blocked_job_closes_only_its_own_nodes():
    cluster = Scenario(4, 4, depth=0)
    cluster.running(cores=2, hours_left=5, on=0)
    cluster.submit(cores=4, hosts=["n0"])
    cluster.submit(cores=1)
    assert cluster.placed() == {"n1": 1}


def test_priority_is_fair_share_plus_age_plus_queue():
    cluster = Scenario(5, queues=[QueueRule("fast", priority=2000)])
    cluster.backlog.set_factors({FIRST: 1.0, SECOND: 0.5})
    days = {
        "lesser, 3 days": (SECOND, 72),
        "better, new": (FIRST, 0),
        "lesser, 4 days": (SECOND, 96),
    }
    jobs = {cluster.submit(owner=who, waited=age): name for name, (who, age) in days.items()}
    jobs[cluster.submit(owner=SECOND, queue="fast")] = "fast"
    assert [jobs[job] for job in cluster.starts()] == [
        "fast",
        "lesser, 4 days",
        "better, new",
        "lesser, 3 days",
    ]


def test_a_waiting_job_is_told_what_would_start_now():
    cluster = Scenario(128)
    cluster.running(cores=68, hours_left=5)
    big, late = cluster.submit(cores=128, walltime=4), cluster.submit(cores=40, walltime=6)
    assert cluster.planned_start(big).advice == "It would start now with 60 cores"
    assert cluster.planned_start(late) == (
        NOW + hours(9),
        True,
        "It would start now with a walltime of 04:59:00",
    )
    assert [cluster.reason(job).code for job in (big, late)] == ["resources", "priority"]


def test_the_advised_walltime_is_one_to_type_and_one_that_the_queue_takes():
    def advice(hours_left, walltime, least=0):
        cluster = Scenario(4, queues=[QueueRule("q", min_walltime_seconds=hours(least))])
        cluster.running(cores=2, hours_left=hours_left)
        cluster.submit(cores=4, waited=1)
        return cluster.planned_start(cluster.submit(walltime=walltime)).advice.rpartition(" ")[2]

    assert advice(600_000, INFINITE_SECONDS / 3600) == "24:00:00"
    assert advice(600_000, INFINITE_SECONDS / 3600, least=30) == "30:00:00"
    assert advice(600_000, 700_000) == "720:00:00"
    assert advice(100.5, 200) == "100:00:00"
    assert (advice(5, 8, least=4), advice(5, 8, least=6)) == ("04:59:00", "")


def test_each_other_kind_of_wait_has_its_reason():
    cluster = Scenario(4, 8, queues=[QueueRule("stopped", started=False)])
    del cluster.available[1]
    jobs = [cluster.submit(8), cluster.submit(9), cluster.submit(queue="stopped")]
    assert [cluster.reason(job).code for job in jobs] == ["unavailable", "never", "queue"]
    assert {cluster.planned_start(job).start for job in jobs} == {None}


def test_jobs_backfill_before_a_reservation_and_only_its_own_run_in_it():
    window = AdvanceReservation(
        "R7", ((NOW + hours(2), NOW + hours(4)),), {0: {"cpus": 6, "mem": 10 * GB}}
    )
    cluster = Scenario(8, reservations={"7": window})
    inside, long = (
        cluster.submit(cores=6, walltime=2, reservation="7"),
        cluster.submit(cores=4, walltime=3),
    )
    short, beside = cluster.submit(cores=6), cluster.submit(cores=2, walltime=9)
    assert cluster.starts() == [short, beside]
    assert [cluster.planned_start(job).start for job in (inside, long)] == [
        NOW + hours(2),
        NOW + hours(4),
    ]
    assert cluster.plan().next_pass_at == NOW + hours(2)
    cluster.now += hours(2) + 5
    assert [(s.job, s.seconds) for s in cluster.plan().starts] == [
        (inside, hours(2) - 5),
        (beside, hours(9)),
    ]


def test_limits_count_for_each_user_or_for_all():
    limits = (
        LimitRule("each", per="user", caps={RUNNING_JOBS: 2}),
        LimitRule("all", project="second", caps={CORES: 3}),
    )
    cluster = Scenario(16, limits=limits)
    cluster.running(cores=2, hours_left=3, owner=Owner("c", "second"))
    array = cluster.submit(owner=FIRST, tasks=5)
    wide, narrow = cluster.submit(cores=2, owner=SECOND), cluster.submit(owner=SECOND)
    assert cluster.starts() == [array, array, narrow]
    assert cluster.reason(wide).text == "It would pass the limit of 3 cores in the project second"
    assert cluster.planned_start(wide).start == NOW + hours(3)


def test_a_job_that_has_waited_a_day_at_a_limit_is_no_longer_overtaken():
    cluster = Scenario(16, limits=(LimitRule("cap", caps={CORES: 4}),))
    cluster.running(cores=2, hours_left=3)
    cluster.submit(cores=4, waited=25)
    cluster.submit(cores=1)
    assert cluster.starts() == []


def test_a_jobs_whole_request_is_reserved_from_the_allocation():
    cluster = Scenario(16)
    cluster.balances["first"] = Cost(hours(10), 0)
    cluster.running(cores=1, hours_left=1, ran=2, owner=FIRST)
    dear, fits, over = (cluster.submit(cores=2, walltime=n, owner=FIRST) for n in (6, 3, 1))
    free = cluster.submit(cores=2, walltime=99, owner=SECOND)
    assert cluster.starts() == [fits, free]
    assert (
        cluster.reason(dear).text
        == "It needs 12 core-hours, and the allocation of first has too few left"
    )
    assert cluster.planned_start(over).start is None
