"""The clock steps back, or stands so still that two runs of a task share an instant."""

import json
from importlib import import_module

from django.apps import apps

from scheduling.lifecycle import loading
from scheduling.models import Job
from tests.support.commands import Commands


def cores_asked(loop, job):
    return [attempt.request.ncpus for attempt in loop.job(job).attempts.order_by("id")]


def test_a_requeued_run_gives_no_exit_status_to_its_array(loop):
    cli = Commands("owner", loop)
    job = cli.begin("sbatch -a 1-2 -t 60 --wrap true")
    cli(f"scontrol requeue {job}_1")
    loop.end(job)

    cli(f"scontrol requeue {job}_2")

    assert loop.job(job).exit_status == 0


def test_a_task_that_is_cancelled_in_the_queue_shows_no_run(loop):
    cli = Commands("owner", loop)
    job = cli.begin("sbatch -t 60 --wrap true")
    cli(f"scontrol requeuehold {job}")

    cli(f"scancel {job}")

    [task] = loading.tasks_of({job: loop.job(job)}, Job.objects.filter(id=job))
    assert task.attempt is None


def resize_between_two_runs(loop, clock_step_seconds):
    cli = Commands("owner", loop)
    job = cli.begin("sbatch -c 1 -t 60 --wrap true")
    cli(f"scontrol requeuehold {job}")
    cli(f"scontrol update JobId={job} CPUsPerTask=2")
    loop.step_clock(clock_step_seconds)
    cli(f"scontrol release {job}")
    return job


def test_each_run_keeps_its_request_when_the_clock_steps_back(loop):
    job = resize_between_two_runs(loop, -5)

    assert cores_asked(loop, job) == [1, 2]


def test_a_request_that_was_stored_with_a_time_is_migrated(loop):
    changed_at = loop.now.timestamp() + 0.5
    job = resize_between_two_runs(loop, 5)
    spec = json.loads(loop.job(job).spec_json)
    spec["earlier"][0][0] = changed_at
    Job.objects.filter(id=job).update(spec_json=json.dumps(spec))

    import_module("scheduling.migrations.0028_earlier_requests").replace_times(apps, None)

    assert cores_asked(loop, job) == [1, 2]


def test_a_reservation_holds_again_once_a_wrong_clock_is_set_back(loop):
    admin = Commands("boss", loop)
    admin("scontrol create reservation StartTime=now Duration=60 Nodes=ALL Flags=maint")
    loop.step_clock(7200)
    loop.apply(site={"backfill_depth": 3})
    loop.run_until_idle()

    loop.step_clock(-7200)

    assert loop.states(loop.submit("-t 10")) == ["queued"]
