"""Whose suspension stops a job's clock, and who may undo it. Reports are made up."""

import random
from datetime import timedelta

import pytest
from django.contrib.auth.models import User

from scheduling import planner_input
from scheduling.config import cluster_config
from scheduling.lifecycle import (
    action_runner,
    attempts,
    control,
    loading,
    migration,
    preemption,
    suspension,
)
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.lookup import Selection
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Attempt, Job
from scheduling.planner.cluster import INFINITE_SECONDS
from tests.portal.conftest import NOW
from tests.support.clock import frozen_at
from tests.support.history import command, ran, submitted

START = NOW - timedelta(days=1)


def after(seconds):
    return START + timedelta(seconds=seconds)


def running(user="owner"):
    ran(job := submitted(user, "-n 2 -t 600", START), START, None)
    return job


def act(action, job, user, seconds):
    with frozen_at(after(seconds)):
        actor = Actor(User.objects.get(username=user))
        return action_runner.perform(action, [Selection(job)], actor)[0].refusal


def attempt_of(job):
    return loading.with_live_tasks(Job.objects.filter(id=job))[job].live_tasks[0].attempt


@pytest.mark.parametrize(
    ("owner", "by", "charged"),
    [("owner", "owner", 100), ("lead", "lead", 100), ("owner", "boss", 10)],
)
def test_only_a_suspension_by_someone_else_stops_the_walltime_and_the_charge(
    as_, owner, by, charged
):
    User.objects.filter(username="lead").update(is_superuser=True)
    act(control.suspend(), job := running(owner), by, 10)
    run = planner_input.to_running_job(attempt_of(job), cluster_config.current(), after(100))
    stamp = after(100).timestamp()
    assert run.end == stamp + (36000 - 100 if by == owner else INFINITE_SECONDS)
    elapsed = int(command(owner, f"sacct -nPX -j {job} -o ElapsedRaw"))  # A day has passed.
    assert elapsed >= 86400 if by == owner else elapsed == 10
    act(control.cancel(force=True), job, "boss", 100)
    assert Job.objects.get(id=job).core_seconds == 2 * charged


def test_an_owner_cannot_undo_an_admins_suspension(as_):
    act(control.suspend(), job := running(), "owner", 10)
    assert not act(control.suspend(), job, "boss", 20)
    for action in (control.resume(), control.requeue(), migration.migrate()):
        assert "only an admin may resume it" in str(act(action, job, "owner", 30))
    assert "is suspended" in str(act(control.send_signal("CONT", "all"), job, "owner", 30))
    assert act(control.suspend(), job, "owner", 30)
    assert "Resume" not in as_("owner").get(f"/jobs/{job}/").text
    assert "Resume" in as_("boss").get(f"/jobs/{job}/").text
    assert not act(control.resume(), job, "boss", 40)
    assert attempt_of(job).elapsed_seconds(after(50)) == 30


@pytest.mark.parametrize("seed", range(4))
def test_a_job_runs_when_no_ground_is_left_and_pays_unless_another_stops_it(as_, seed):
    job, chance, grounds, paid = running(), random.Random(seed), set(), 0
    for second in range(1, 30):
        paid += not grounds - {"owner"}
        ground = chance.choice(["owner", "boss", "preempted", "displaced"])
        is_set = ground in grounds
        if ground in ("owner", "boss"):
            refusal = act(control.resume() if is_set else control.suspend(), job, ground, second)
            if refusal:
                assert ground == "owner" and grounds
                continue
            grounds -= {"owner"} if ground == "boss" else set()
        else:
            with frozen_at(after(second)), job_transaction(Actor()) as changes:
                attempt = attempt_of(job)
                if ground == "displaced":
                    change = suspension.unsuspend if is_set else suspension.suspend
                    why = () if is_set else ("Its owner is back",)
                    change(changes, attempt.task, *why, displaced=not is_set)
                else:
                    attempt.preempt_how = "suspend"
                    (preemption.resume if is_set else preemption.enforce)(changes, attempt)
        grounds ^= {ground}
        assert Job.objects.get(id=job).state == ("suspended" if grounds else "running")
    with frozen_at(after(29)), job_transaction(Actor()) as changes:
        control.stop(changes, (attempt := attempt_of(job)).task, "cancelled", "")
        attempts.abandon(changes, attempt)
    assert Attempt.objects.get().charged_seconds == paid
