"""Mass changes, large arrays and a new leader's load, which are all done in slices."""

import logging
import random

import pytest
from django.contrib.auth.models import User
from django.db import OperationalError, connection
from django.db.models import signals
from django.test.utils import CaptureQueriesContext

from scheduling.db import slices
from scheduling.indices import IndexSet
from scheduling.lifecycle import action_slices, change_set, live_tasks, modify
from scheduling.loop import due_actions, job_loader
from scheduling.loop.scheduler import Scheduler
from scheduling.models import Job, Membership, Queue, Task
from tests.support.commands import Commands


@pytest.fixture
def cli(loop):
    return Commands("owner", loop)


@pytest.fixture
def between_slices(loop, monkeypatch):
    """Make slices tiny, with the scheduler and these further functions running between them."""
    functions = [loop.run_until_idle]
    monkeypatch.setattr(action_slices, "SLICE_WEIGHT", 2)
    monkeypatch.setattr(slices, "between_slices", lambda: [function() for function in functions])
    return functions


def task_states(job_id):
    rows = Task.objects.filter(job=job_id)
    return {index: (row.state, row.holds, row.runs) for row in rows for index in row.indices}


def ids(job_id, indices):
    return " ".join(f"{job_id}_{index}" for index in indices)


def test_task_ids_cost_no_more_queries_than_one_range(loop, cli):
    few, many = (loop.submit("-H -a 1-10000") for _ in range(2))
    counts = []
    for job, indices in ((few, range(1, 20, 2)), (many, range(1, 10000, 2))):
        with CaptureQueriesContext(connection) as queries:
            Commands("owner")(f"scancel {ids(job, indices)}")
        counts.append(len(queries))
        rows = Task.objects.filter(job=job, state="cancelled")
        assert IndexSet.union(row.indices for row in rows) == IndexSet([indices])
    assert counts[1] <= counts[0]


def test_each_task_id_keeps_its_own_answer(loop, cli):
    job = loop.submit("-H -a 1-6")
    cli(f"scancel {job}_2")
    done = cli.run(f"qdel {job}[1] {job}[2] {job}[3] {job}[9]")
    assert [line.split()[-1].split(".")[0] for line in done.stderr.splitlines()] == [
        f"{job}[9]",
        f"{job}[2]",
    ]
    assert loop.job(job).cancelled_count == 3


@pytest.mark.parametrize("seed", range(2))
def test_a_request_in_slices_does_what_it_does_at_once(loop, monkeypatch, seed):
    loop.apply(nodes=[{"name": "n01", "local": True, "cpus": 64, "mem": "64GB"}])
    monkeypatch.setattr(slices, "PAUSE_SECONDS", 0)

    def history():
        choices = random.Random(seed)
        cli = Commands("owner", loop)
        job = loop.submit("-a 1-60%9 -t 60 --mem 1M")
        seen = []
        for _ in range(14):
            first, step = choices.randint(1, 40), choices.randint(1, 4)
            named = choices.choice(
                [job, f"{job}_[{first}-60:{step}]", ids(job, choices.sample(range(1, 61), 12))]
            )
            verb = choices.choice(
                ["hold", "release", "requeue", "suspend", "resume", "requeuehold"]
            )
            line = choices.choice(
                [f"scontrol {verb} {named}"] * 4
                + [f"scancel {job}_[{first}-60:7]", f"scontrol update job={job} TimeLimit=-1"]
                + [f"scontrol update job={job} TimeLimit=-5"]
            )
            done = cli.run(line)
            runs = sorted(
                loop.runs(job), key=lambda run: run.request["environment"]["SLURM_ARRAY_TASK_ID"]
            )
            for run in runs[: choices.randrange(4)]:
                run.end(exit_code=choices.randrange(3))
            loop.run_until_idle()
            row = loop.job(job)
            summary = (row.state, row.reason, row.exit_status, row.finished_count)
            walltimes = {run.walltime_seconds for run in loop.runs(job)}
            seen.append((done.returncode, summary, walltimes, task_states(job)))
            loop.advance(1)
        cli.run(f"scancel {job}")
        return seen

    at_once = history()
    monkeypatch.setattr(action_slices, "SLICE_WEIGHT", 3)
    monkeypatch.setattr(change_set, "MAX_RANGES_PER_ROW", 2)
    monkeypatch.setattr(live_tasks, "INDEX_FROM", 2)
    monkeypatch.setattr(modify, "MAX_ROWS_AT_ONCE", 2)
    assert history() == at_once


def test_nothing_that_is_being_cancelled_starts_between_the_slices(loop, cli, between_slices):
    running = [loop.submit("-c 1") for _ in range(3)]
    array = loop.submit("-a 1-50")
    loop.run_until_idle()
    waiting = [loop.submit("-c 1") for _ in range(6)]
    waiting += [loop.submit(f"-d afterany:{job}") for job in (*running, array, *waiting)]
    cli("scancel --me")
    assert set(loop.states(array, *running, *waiting)) == {"cancelled"}
    assert [job.attempts.count() for job in Job.objects.order_by("id")][:5] == [1, 1, 1, 1, 0]
    assert not Job.objects.filter(id__in=waiting, attempts__isnull=False).exists()


def test_a_job_that_waits_for_a_later_one_is_cancelled_before_it(loop, cli, between_slices):
    first, second, *_, last = (loop.submit("-H") for _ in range(8))
    for job, awaited in ((second, last), (first, second)):
        cli(f"scontrol update job={job} Dependency=afterany:{awaited}")
        cli(f"scontrol release {job}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(action_slices, "SLICE_WEIGHT", 1)
        cli("scancel --me")
    assert not Job.objects.filter(attempts__isnull=False).exists()


@pytest.mark.parametrize(
    "line", ["scontrol update TimeLimit=5 job={}", "scontrol requeue {}", "scancel {}"]
)
def test_waiting_and_cancelled_jobs_are_read_a_slice_at_a_time(loop, line):
    counts = []
    for size in (2, 2, 12):
        named = ",".join(str(loop.submit("-H")) for _ in range(size))
        if "update" not in line:
            Commands("owner")(f"scancel {named}")
        with CaptureQueriesContext(connection) as queries:
            Commands("owner").run(line.format(named))
        counts.append(len(queries))
    assert counts[2] <= counts[1]


def test_one_refusal_in_a_mass_change_leaves_the_others_changed(loop, cli):
    running = cli.begin("sbatch --wrap true")
    waiting = [loop.submit(options) for options in ("-H", "-H -a 1-3", "-H")]
    done = cli.run(f"scontrol update job={running},{','.join(map(str, waiting))} NumCPUs=2")
    assert (done.returncode, done.stderr.count("is running")) == (1, 1)
    assert [loop.job(job).ncpus for job in (running, *waiting)] == [1, 2, 2, 2]


def test_a_mass_change_stops_when_its_user_is_disabled(loop, cli, between_slices):
    for _ in range(6):
        loop.submit("-H")
    owner = User.objects.get(username="owner")
    owner.is_active = False
    between_slices.append(owner.save)
    done = cli.run("scancel --me")
    assert "stopped after 2 of 6 jobs" in done.stderr
    assert "owner is disabled" in done.stderr


def test_a_job_that_starts_meanwhile_is_not_cancelled_as_pending(loop, cli, between_slices):
    blocker = loop.submit("-c 4")
    first, *others = (loop.submit("-c 4") for _ in range(6))
    loop.run_until_idle()
    between_slices.append(lambda: loop.runs(blocker) and loop.end(blocker))
    cli("scancel --me --state=PENDING")
    assert loop.states(first, *others) == ["running"] + ["cancelled"] * 5


@pytest.mark.parametrize(
    "line", ["scancel --me", "scancel -n again", "qdel -u owner", "qdel 'ag*'"]
)
def test_a_job_that_is_submitted_during_a_cancel_is_cancelled_too(loop, between_slices, line):
    for _ in range(4):
        loop.submit("-J again")
    late = []
    between_slices.append(lambda: len(late) < 3 and late.append(loop.submit("-J again")))
    Commands("owner", loop, FAIRWAY_FLAVOUR="sge")(line)
    assert late
    assert not Job.objects.filter(ended_at=None).exists()


def test_a_cancelled_job_can_neither_submit_nor_requeue(loop, cli):
    earlier = cli.finish("sbatch --wrap true")
    job = cli.begin("sbatch --wrap true")
    inside = Commands("owner", FAIRWAY_JOB_ATTEMPT=str(loop.runs(job)[0].attempt_id))
    inside("sbatch -H --wrap true")
    cli(f"scancel {job}")
    for line in ("sbatch --wrap true", "qsub -- /bin/true", f"scontrol requeue {earlier}"):
        done = inside.run(line)
        assert done.returncode
        assert f"job {job}, which has been cancelled" in done.stderr
    assert Job.objects.filter(ended_at=None).count() == 1


def test_an_interrupted_cancel_says_how_far_it_got(loop, cli, between_slices, caplog):
    for _ in range(7):
        loop.submit("-H")

    def fail_at_the_second_pause():
        if Job.objects.filter(state="cancelled").count() == 4:
            raise OperationalError("the connection is lost")

    between_slices.append(fail_at_the_second_pause)
    with caplog.at_level(logging.WARNING):
        done = cli.run("scancel --me")
    assert done.returncode == 1
    assert "stopped after 4 of 7 jobs" in done.stderr
    assert "owner@head stopped after 4 of 7 jobs" in caplog.text
    cli("scancel --me")
    assert Job.objects.filter(state="cancelled").count() == 7


@pytest.mark.parametrize(
    ("close", "message"),
    [
        (lambda loop: loop.apply(queues=[{"name": "cpu", "users": ["lead"]}]), "is not open to"),
        (lambda loop: Queue.objects.update(enabled=False), "takes no new jobs"),
        (lambda loop: Membership.objects.filter(user__username="owner").delete(), "no project"),
        (lambda loop: loop.apply(site={"max_queued_tasks": 2}), "limit of 2 queued tasks"),
        (lambda loop: loop.apply(limits=[{"name": "few", "queued_tasks": 2}]), "limit of 2"),
    ],
)
def test_a_finished_job_is_admitted_again_when_it_is_requeued(loop, cli, close, message):
    job = cli.finish("sbatch -a 1-3 --wrap true")
    close(loop)
    loop.apply(users=[{"name": "another"}], queues=[{"name": "another"}])
    done = cli.run(f"scontrol requeue {job}")
    assert f"job {job} cannot run again" in done.stderr
    assert message in done.stderr
    assert len(loop.runs(job)) == (2 if "limit" in message else 0)


def test_a_start_rewrites_few_of_an_arrays_ranges(loop):
    indices = ",".join(f"{first}-{first + 1}" for first in range(1, 30000, 3))
    job = loop.submit(f"-a {indices}%1")
    loop.run_until_idle()
    with CaptureQueriesContext(connection) as queries:
        loop.end(job)
    assert sum(len(query["sql"]) for query in queries) < len(indices) / 2
    assert len(task_states(job)) == 20000
    assert loop.job(job).array == indices


def test_a_change_to_one_task_reads_few_of_an_arrays_rows(loop, cli):
    loop.apply(nodes=[{"name": "n01", "local": True, "cpus": 100, "mem": "64GB"}])
    job = loop.submit("-a 1-200 --mem 1M")
    loop.run_until_idle()
    read = []

    def count(instance, **_):
        read.append(instance)

    signals.post_init.connect(count, Task)
    cli(f"scancel {job}_50")
    signals.post_init.disconnect(count, Task)
    assert len(read) < 10
    assert (len(loop.runs(job)), loop.job(job).cancelled_count) == (100, 1)


def test_a_new_leader_starts_one_users_job_before_it_has_read_all_of_anothers(loop, monkeypatch):
    monkeypatch.setattr(job_loader, "ROWS_PER_PASS", 2)
    running = [loop.submit("-c 1") for _ in range(3)]
    for _ in range(20):
        loop.submit("-H")
    loop.run_until_idle()
    bystander = loop.submit("-c 1", user="lead")
    too_large = loop.submit("-c 2", user="lead")

    scheduler = loop.scheduler = Scheduler(loop.links.open)
    while not loop.runs(bystander):
        scheduler.receive_messages()
        scheduler.run_pass()
    assert len(scheduler.active_jobs.jobs) < 20
    assert loop.states(*running, too_large) == ["running"] * 3 + ["queued"]
    assert len(scheduler.active_jobs.jobs) == 25


def test_a_new_leader_reads_first_the_job_with_the_backfill_reservation(loop, monkeypatch):
    monkeypatch.setattr(job_loader, "ROWS_PER_PASS", 1)
    loop.submit("-c 3 -t 60")
    for _ in range(10):
        loop.submit("-H")
    large = loop.submit("-c 4 -t 60")
    loop.advance(60)
    small = loop.submit("-c 1 -t 600 --nice=10000", user="lead")
    loop.update_estimates()
    loop.stop_scheduler()
    assert loop.states(large, small) == ["queued", "queued"]


def test_automatic_changes_are_spread_over_passes(loop, monkeypatch):
    monkeypatch.setattr(due_actions, "ROWS_PER_PASS", 2)
    jobs = [loop.submit("--begin now+60") for _ in range(9)]
    bystander = loop.submit("--begin now+60", user="lead")
    loop.run_until_idle()
    loop._clock.shift(60)
    loop.scheduler.run_pass()
    assert Task.objects.filter(state="deferred").count() == 8
    assert loop.runs(bystander)

    loop.run_until_idle()
    owner = User.objects.get(username="owner")
    owner.is_active = False
    owner.save()
    loop.end(bystander)
    assert loop.states(*jobs) == ["running"] * 3 + ["held"] * 6
