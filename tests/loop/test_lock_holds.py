"""Admins can see who holds the scheduler lock, in the metrics and in the log."""

import signal
import threading
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from portal.monitoring import lock_monitor
from scheduling.db import lock_holds, lock_watcher
from scheduling.db.locking import scheduler_lock
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop import job_errors
from scheduling.loop.dispatcher import Dispatcher
from tests.portal.test_monitoring import samples, scrape
from tests.support.history import command


class Stopwatch:
    """The clock by which holds are timed. Only `spend` moves it."""

    def __init__(self):
        self.now = 100.0

    def spend(self, seconds):
        self.now += seconds


@pytest.fixture
def stopwatch(loop, monkeypatch, caplog):
    stopwatch = Stopwatch()
    for module in (lock_holds, lock_watcher):
        monkeypatch.setattr(module, "perf_counter", lambda: stopwatch.now)
    caplog.set_level("INFO")
    lock_holds.take_totals()
    return stopwatch


def before_each(monkeypatch, owner, name, action):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *values: (action(*values), real(*values))[1])


def new_sampler():
    thread_id = threading.get_ident()
    return lock_watcher.Sampler(thread_id, lock_holds.holds_by_thread[thread_id])


def test_holds_are_counted_by_operation_and_long_ones_name_user_and_job(
    loop, stopwatch, monkeypatch, caplog, api, client
):
    first, second = loop.submit("-H"), loop.submit("-H")
    before_each(monkeypatch, JobChangeSet, "save", lambda _: stopwatch.spend(2))
    command("owner", f"scancel {first}")
    lock_monitor.publish()
    assert api("post", "jobs/", {"script": "true"}, "lead").status_code == 201
    command("owner", f"scancel {second}")
    lock_monitor.publish()

    record = next(r for r in caplog.records if r.message.startswith("scancel held"))
    assert (record.levelname, record.user, record.job) == ("WARNING", "owner", str(first))
    found = samples(scrape(client, "boss").text)
    assert found["fairway_lock_hold_seconds_sum", "scancel"] == 4
    assert found["fairway_lock_hold_seconds_bucket", "1.0", "scancel"] == 0
    assert found["fairway_lock_hold_seconds_bucket", "5.0", "scancel"] == 2
    assert found["fairway_lock_wait_seconds_bucket", "0.01", "scancel"] == 2
    longest = [set(key) for key in found if key[0] == "fairway_lock_longest_hold_seconds"]
    assert len(longest) == 3
    assert any({"/api/v1/jobs/", "lead", str(second + 1)} < labels for labels in longest)
    assert "longest_hold" not in scrape(client, "outsider").text
    loop._clock.shift(lock_monitor.RECENT + timedelta(seconds=1))
    assert "longest_hold_seconds{" not in scrape(client, "boss").text


def test_a_hold_that_fails_is_logged_once_however_it_is_nested(stopwatch, caplog):
    def fail():
        with scheduler_lock(), scheduler_lock():
            lock_holds.name_jobs(range(1, 1001))
            stopwatch.spend(0.5)
            raise KeyError

    with pytest.raises(KeyError), lock_holds.operation("import", lambda: "boss"):
        fail()
    [message] = caplog.messages
    assert message.startswith("import held the scheduler lock for 0.50 s, step test_a_hold_that")
    assert message.endswith("user boss, job 1 2 3 4 5 and 995 more, and failed with KeyError")


def test_a_short_hold_writes_and_logs_nothing(stopwatch, caplog):
    with CaptureQueriesContext(connection) as queries, scheduler_lock():
        pass
    assert {query["sql"].split()[0] for query in queries} <= {"SAVEPOINT", "SELECT", "RELEASE"}
    assert caplog.messages == []


def test_a_hold_that_goes_on_is_logged_with_its_step_and_stack(stopwatch, caplog):
    def stuck_step(sampler):
        stopwatch.spend(3)
        sampler.sample()

    with lock_holds.operation("loop"), scheduler_lock():
        sampler = new_sampler()
        for _ in range(5):
            stuck_step(sampler)
        assert [message.split()[7] for message in caplog.messages] == ["6.00", "12.00"]
        assert "stuck_step, and is still at:" in caplog.messages[0]
        assert "sampler.sample()" in caplog.messages[0]


def test_a_long_pass_names_the_slowest_job_and_its_owner(loop, stopwatch, monkeypatch, caplog):
    def work_on(_, job, *rest):
        sampler = new_sampler()
        stopwatch.spend(1 if job.id == slow else 0.01)
        sampler.sample()

    _, slow, _ = loop.submit("-c 1"), loop.submit("-c 1", "lead"), loop.submit("-c 1")
    before_each(monkeypatch, Dispatcher, "_update_job", work_on)
    with lock_holds.operation("loop"):
        loop.run_until_idle()
    message = next(message for message in caplog.messages if message.startswith("loop held"))
    assert message.endswith(f", user lead, job {slow}")


def test_a_job_that_hangs_a_pass_is_set_aside(loop, monkeypatch, caplog, request):
    def hang(_, job, *rest):
        sampler = new_sampler()
        while job.id == hanging and job.live_tasks[0].state == "queued":
            sampler.sample()

    request.addfinalizer(lambda: signal.signal(signal.SIGUSR2, signal.SIG_DFL))
    lock_watcher.interrupt_hung_jobs()
    monkeypatch.setattr(lock_watcher, "HUNG_JOB_SECONDS", 0.01)
    hanging, other = loop.submit("-c 1"), loop.submit("-c 1")
    before_each(monkeypatch, Dispatcher, "_update_job", hang)
    assert loop.states(hanging, other) == ["held", "running"]
    assert job_errors.jobs_set_aside() == [hanging]
    assert "HungError" in caplog.text


def test_a_subcommand_leaves_no_thread_that_writes(db):
    earlier = set(threading.enumerate())
    with lock_monitor.watching_subcommand("doctor"):
        [publisher] = [t for t in set(threading.enumerate()) - earlier if t.name == "publisher"]
    publisher.join(lock_monitor.PUBLISH_SECONDS / 2)
    assert not publisher.is_alive()
