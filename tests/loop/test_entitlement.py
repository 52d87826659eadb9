"""Age, limits on tasks, disabled users, and preemption of jobs that run only once."""

import pytest
from django.contrib.auth.models import User

from scheduling.config import cluster_config
from scheduling.core.errors import RequestError
from scheduling.lifecycle.admission import admit
from tests.support.history import command

WEEK = 7 * 86400


def age_points(job):
    return int(command("owner", f"sprio -h -j {job} -o %A"))


@pytest.mark.parametrize("options", ["-H", "--begin now+4weeks", "-d afterany:1"])
def test_a_job_does_not_age_while_it_could_not_start(loop, options):
    first, parked = loop.submit("-c 4 -t 40-0"), loop.submit(f"-c 4 -t 10 {options}")
    loop.advance(3 * WEEK)
    patient = loop.submit("-c 4 -t 10")
    loop.advance(WEEK)
    command("owner", f"scontrol release {parked}")
    loop.end(first)
    assert loop.states(parked, patient) == ["queued", "running"]
    assert age_points(parked) == 0


def test_age_is_kept_through_a_hold_and_a_run_and_a_new_leader(loop):
    first, job = loop.submit("-c 4 -t 40-0"), loop.submit("-c 1 -t 40-0")
    loop.advance(WEEK)
    command("owner", f"scontrol hold {job}")
    loop.advance(WEEK)
    command("owner", f"scontrol release {job}")
    loop.advance(WEEK)
    loop.end(first)
    loop.advance(WEEK)
    loop.apply(queues=[{"name": "cpu", "started": False}])
    command("owner", f"scontrol requeue {job}")
    loop.run_until_idle()
    loop.stop_scheduler()
    assert (loop.states(job), age_points(job)) == (["queued"], 2000)


def test_a_limit_on_tasks_counts_each_task_of_an_array(loop):
    loop.apply(limits=[{"name": "few", "per": "user", "queued_jobs": 2, "queued_tasks": 60_000}])
    first = loop.submit("-H -a 1-50000")
    with pytest.raises(RequestError, match="limit of 60,000 queued tasks for the user owner"):
        loop.submit("-H -a 1-50000")
    loop.submit("-H -a 1-50000", "lead")
    command("owner", f"scancel {first}_[1-40000]")
    loop.submit("-H -a 1-50000")


def test_each_user_has_a_million_tasks_by_default(loop):
    jobs = [loop.submit("-H -a 1-100000") for _ in range(10)]
    loop.submit("-H -a 1-100000", "lead")
    with pytest.raises(
        RequestError, match="1,000,000 queued tasks for each user; you have 1,000,000"
    ):
        loop.submit("-H")
    command("owner", f"scancel {jobs[0]}_1")
    loop.submit("-H")


def test_a_job_cannot_be_moved_past_a_limit_on_the_queue(loop):
    loop.apply(
        queues=[{"name": "other"}], limits=[{"name": "one", "queue": "cpu", "queued_jobs": 1}]
    )
    there, job = loop.submit("-H -p cpu"), loop.submit("-H -p other")
    with pytest.raises(AssertionError, match="limit of 1 queued job in the queue cpu"):
        command("owner", f"qalter -q cpu {job}")
    command("owner", f"scontrol update JobId={there} NumCPUs=2")


@pytest.mark.parametrize("leader_is_away", [False, True])
def test_a_disabled_users_jobs_are_held_until_they_are_enabled(loop, leader_is_away):
    running, waiting, held = loop.submit("-c 4"), loop.submit("-c 4"), loop.submit("-H")
    loop.run_until_idle()
    if leader_is_away:
        loop.stop_scheduler()
    loop.apply(users=[{"name": "owner", "active": False}])
    loop.run_until_idle()
    loop.end(running, cause="lost")
    command("boss", f"scontrol release {waiting}")
    assert loop.states(running, waiting) == ["held", "held"]
    assert loop.job(waiting).reason == "Held while its owner is disabled"
    assert " H " in command("boss", f"qstat {waiting}")
    if leader_is_away:
        loop.stop_scheduler()
    loop.apply(users=[{"name": "owner", "active": True}])
    assert loop.states(running, waiting, held) == ["running", "queued", "held"]


def test_a_job_that_cannot_be_requeued_is_cancelled_for_an_urgent_one(loop):
    queues = [{"name": "cpu", "preemption": "requeue"}, {"name": "now", "urgent": True}]
    loop.apply(queues=queues)
    submission = loop.parse("--no-requeue")
    admit(submission, User.objects.get(username="owner"), cluster_config.current())
    assert "cancelled if it is preempted in cpu" in submission.warnings[0]
    once, again = loop.submit("--no-requeue -c 2"), loop.submit("-c 2")
    loop.advance(60)
    urgent = loop.submit("-p now -c 4 -t 60")
    loop.advance(600, 60)
    assert loop.states(once, again, urgent) == ["cancelled", "queued", "running"]
    assert loop.job(once).reason == f"Preempted for job {urgent}"
