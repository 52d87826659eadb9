"""No job stops the scheduler."""

import pytest
from django.contrib.auth.models import User
from django.db import DataError, OperationalError

from portal.cli import doctor
from portal.composer.preview import preview
from scheduling.config import cluster_config
from scheduling.lifecycle import attempts, environments
from scheduling.loop import job_errors, reason_updater
from scheduling.loop.dependencies import unblocking
from scheduling.models import Charge, Event, Job, Mail, Payload, SchedulerState
from scheduling.planner import forecast, search
from scheduling.planner.errors import JobError
from tests.support.history import command


def breaks(monkeypatch, owner, name, when, error=ZeroDivisionError):
    real = getattr(owner, name)

    def broken(*arguments):
        if when(*arguments):
            raise error("broken on purpose")
        return real(*arguments)

    monkeypatch.setattr(owner, name, broken)


def assert_set_aside(loop, job_id):
    job = loop.job(job_id)
    assert (job.state, job.reason) == ("held", job_errors.REASON)
    assert job_id in job_errors.jobs_set_aside()
    told = Mail.objects.filter(subject=f"The scheduler has set aside job {job_id}")
    assert [mail.recipients[0].partition("@")[0] for mail in told] == ["boss"]


def test_an_exclusive_job_behind_a_reservation_waits_with_a_reason(loop, caplog):
    command("boss", "scontrol create reservation StartTime=now+30minutes Duration=60 CoreCnt=2")
    job = loop.submit("--exclusive -t 60")
    loop.update_estimates()
    assert loop.job(job).why.endswith("would delay a job of higher priority, or a reservation")
    found = preview(loop.parse("-t 5"), User.objects.get(username="lead"), cluster_config.current())
    assert (found.reason, "Traceback" in caplog.text) == ("", False)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(forecast.ReasonFinder, "reason_for"), (forecast._StartTimeEstimator, "_place")],
)
def test_an_error_in_advice_costs_only_that_advice(loop, monkeypatch, caplog, api, owner, name):
    loop.submit("-c 4 -t 60")
    bad, good = loop.submit("-c 3 -t 60"), loop.submit("-c 2 -t 60")
    breaks(monkeypatch, owner, name, lambda *arguments: arguments[-1].resolved.cpus == 3)
    loop.update_estimates()
    bad, good = (api("get", f"jobs/{job}/").json() for job in (bad, good))
    assert good["reason"].startswith("Waiting for 2 cores") and good["expected_start"]
    assert bad["state"] == "queued" and bad["reason"]
    assert bad["reason"] == forecast.UNEXPLAINED.text or not bad["expected_start"]
    assert api("post", "jobs/estimate/", {"script": "true"}, "lead").json()["expected_start"]
    assert "broken on purpose" in caplog.text


def test_a_forecast_that_fails_whole_stops_no_start_and_no_preview(loop, monkeypatch, api):
    breaks(monkeypatch, forecast, "resume_suspended_jobs", lambda _: True)
    breaks(monkeypatch, reason_updater, "_cache_fields", lambda *_: True)
    first, second = loop.submit("-c 4"), loop.submit("-c 4")
    loop.update_estimates()
    loop.end(first)
    assert loop.states(second) == ["running"]
    answer = api("post", "jobs/estimate/", {"script": "true"}, "lead")
    assert "could not work out" in answer.json()["reason"]


def test_jobs_that_cannot_be_planned_are_set_aside_in_the_same_pass(loop, monkeypatch):
    bad, good = [loop.submit("-c 3") for _ in range(5)], loop.submit("-c 2")
    with monkeypatch.context() as patch:
        breaks(patch, search.Search, "fit_now", lambda _, job, *rest: job in bad)
        assert loop.states(*bad, good) == ["held"] * 5 + ["running"]
    assert_set_aside(loop, bad[0])
    assert (SchedulerState.objects.get().epoch, Mail.objects.count()) == (1, 2)
    loop.end(good)
    with pytest.raises(AssertionError, match="only an admin"):
        command("owner", f"scontrol release {bad[0]}")
    command("boss", f"scontrol release {bad[0]}")
    assert loop.states(bad[0]) == ["running"]
    finding = "The scheduler has set aside 4 jobs; see the log, then release or cancel: 2, 3, 4, 5"
    assert finding in doctor._state_findings({})


@pytest.mark.parametrize(
    "text", ["{", "[1]", '{"dialect": "slurm", "queues": ["cpu"], "workdir": 7}']
)
@pytest.mark.parametrize("options", ["-c 1", "-a 1-3"])
def test_a_job_whose_request_cannot_be_read_is_kept_listed_and_cancelled(loop, as_, text, options):
    bad, good = loop.submit(options), loop.submit("-c 4")
    Job.objects.filter(id=bad).update(spec_json=text)
    assert loop.states(good) == ["running"]
    assert_set_aside(loop, bad)
    assert loop.job(bad).spec_json == text
    assert str(bad) in command("lead", "squeue") and str(bad) in command("lead", "qstat -f")
    assert job_errors.REASON in as_("owner").get(f"/jobs/{bad}/").text
    command("owner", f"scancel {bad}")
    assert loop.states(bad) == ["cancelled"]


@pytest.mark.parametrize("text", ["nope", "[]", '{"arguments": 1}'])
def test_a_job_whose_variables_cannot_be_read_harms_no_listing_and_no_erasing(loop, text):
    bad, good = loop.submit("-a 1-9 -c 2"), loop.submit("-c 4")
    sound = Payload.objects.get(job=bad).launch_json
    Payload.objects.filter(job=bad).update(launch_json=text)
    assert loop.states(bad, good) == ["held", "running"]
    assert (job_errors.jobs_set_aside(), SchedulerState.objects.get().epoch) == ([bad], 1)
    assert str(bad) in command("owner", "qstat -f")
    assert '"erased": true' in environments.without_variables(text, "")
    Payload.objects.filter(job=bad).update(launch_json=sound)
    loop.end(good)
    command("boss", f"scontrol release {bad}")
    assert loop.states(bad) == ["running"]


@pytest.mark.parametrize("step", ["dispatch", "dependencies", "start", "end", "save"])
def test_after_any_other_error_the_next_leader_goes_on_without_the_job(loop, monkeypatch, step):
    first = loop.submit("-c 1")
    bad, good = loop.submit(f"-c 2 -d after:{first}"), loop.submit("-c 1")

    def spoil(task, report):
        task.attempt.peak_mem_bytes = (task.job_id == bad) << 70

    def run():
        loop.advance(10)
        loop.end(bad)

    places = {
        "dispatch": (attempts, "dispatch", lambda _, job, *rest: job.id == bad),
        "dependencies": (unblocking, "apply_verdict", lambda _, job, *rest: job.id == bad),
        "start": (attempts, "record_start", lambda _, attempt, report: attempt.job_id == bad),
        "end": (attempts, "record_end", lambda _, attempt, report: attempt.job_id == bad),
        "save": (attempts, "_describe_restore", spoil),
    }
    breaks(monkeypatch, *places[step])
    with pytest.raises((JobError, OverflowError, DataError)):
        run()
    assert loop.states(first, good) == ["running", "running"]
    assert_set_aside(loop, bad)
    assert loop.states(loop.submit("-c 2")) == ["running"]  # Its cores are free again.
    assert sum(Charge.objects.values_list("core_seconds", flat=True)) == 0


def test_a_database_that_is_away_is_no_jobs_fault(loop, monkeypatch):
    job = loop.submit("-c 1")
    with monkeypatch.context() as patch:
        breaks(patch, attempts, "dispatch", lambda *_: True, OperationalError)
        with pytest.raises(JobError):
            loop.run_until_idle()
    assert loop.states(job) == ["running"]
    assert not Event.objects.filter(kind="held").exists()
