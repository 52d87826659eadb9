"""What a submission does while it holds the scheduler lock."""

from contextlib import contextmanager

import pytest
from django.contrib.auth.models import User

from scheduling.config import cluster_config
from scheduling.core.errors import RequestError
from scheduling.db import lock_holds
from scheduling.lifecycle import dependencies, queued_limits, submit
from scheduling.lifecycle.admission import admit
from scheduling.models import Dependency, Job
from tests.support.history import command


@pytest.fixture
def counts(monkeypatch):
    """For each count of queued jobs, whether it was taken under the lock."""
    under_lock = []
    count = queued_limits._count

    def noting(counted):
        under_lock.append(bool(lock_holds.holds_by_thread))
        return count(counted)

    monkeypatch.setattr(queued_limits, "_count", noting)
    return under_lock


def just_before_the_lock(monkeypatch, action):
    """Have something happen between the next submission's preparation and its hold."""
    transaction = submit.job_transaction

    @contextmanager
    def late(actor):
        monkeypatch.setattr(submit, "job_transaction", transaction)
        action()
        with transaction(actor) as changes:
            yield changes

    monkeypatch.setattr(submit, "job_transaction", late)


def submit_list(loop, options, length, key=""):
    owner = User.objects.get(username="owner")
    submission = loop.parse(options)
    request = (submission, admit(submission, owner, cluster_config.current()))
    return submit.submit([request] * length, owner, "head", key)


def test_queued_jobs_are_counted_seldom_and_without_the_lock(loop, counts):
    loop.apply(limits=[{"name": "few", "project": "ocean", "queued_jobs": 10}])
    for _ in range(10):
        loop.submit("-H")
    assert counts == [False, False]  # Once for the project's limit, and once for the site's.
    with pytest.raises(RequestError, match="limit of 10 queued jobs"):
        loop.submit("-H")
    command("owner", "scancel 1")
    loop.submit("-H")
    assert not any(counts)


@pytest.mark.parametrize("rival", ["owner", "lead"])
def test_the_last_place_is_given_only_once(loop, monkeypatch, counts, rival):
    loop.apply(limits=[{"name": "few", "user": "owner", "queued_jobs": 1}])
    just_before_the_lock(monkeypatch, lambda: loop.submit("-H", user=rival))
    if rival == "owner":
        with pytest.raises(RequestError, match="limit of 1 queued job"):
            loop.submit("-H")
    else:
        loop.submit("-H")
        assert not any(counts)
    assert Job.objects.filter(owner__username="owner").count() == 1


def test_a_job_that_is_moved_or_requeued_into_a_limit_is_not_missed(loop):
    loop.apply(
        queues=[{"name": "small"}], limits=[{"name": "few", "queue": "small", "queued_jobs": 2}]
    )
    running = loop.submit("-p small --requeue")
    loop.run_until_idle()
    outside = loop.submit("-H -p cpu")
    command("owner", f"scontrol update JobId={outside} Partition=small")
    command("owner", f"scontrol requeuehold {running}")
    loop.run_until_idle()
    with pytest.raises(RequestError, match="limit of 2 queued jobs"):
        loop.submit("-H -p small")


def test_a_repeat_is_answered_even_though_its_jobs_have_reached_a_limit(loop):
    loop.apply(limits=[{"name": "few", "user": "owner", "queued_jobs": 2}])
    assert submit_list(loop, "-H", 2, key="k") == submit_list(loop, "-H", 2, key="k")


def test_the_dependencies_of_a_list_are_stored_together(loop, monkeypatch):
    ids = [job.id for job in submit_list(loop, "-H", 20)]
    inserts = []
    insert = dependencies.insert_values
    monkeypatch.setattr(dependencies, "insert_values", lambda *args: inserts.append(insert(*args)))
    submit_list(loop, f"-d afterok:{':'.join(map(str, ids))}", 10)
    assert (len(inserts), Dependency.objects.count()) == (1, 200)


@pytest.mark.parametrize(
    ("module", "limit", "words"),
    [(dependencies, "MAX_DEPENDENCIES", "5 dependencies"), (submit, "MAX_BYTES", "in all")],
)
def test_a_list_that_is_too_large_in_all_is_refused_whole(loop, monkeypatch, module, limit, words):
    target = loop.submit("-H")
    monkeypatch.setattr(module, limit, 5)
    with pytest.raises(RequestError, match=words):
        submit_list(loop, f"-d afterok:{target}", 6)
    assert Job.objects.count() == 1
