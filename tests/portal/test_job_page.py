"""The job page and its API. No loop runs: the tests give the agents' reports themselves."""

import re

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.test.utils import CaptureQueriesContext

from nodes.user_io.operations import Excerpt
from portal.pages.jobs import job_logs
from scheduling.accounting import usage_samples
from scheduling.core.units import GB, MB
from scheduling.execution import output
from scheduling.indices import IndexSet
from scheduling.lifecycle import attempts
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.transactions import job_transaction
from scheduling.loop.multinode_results import MultinodeResult
from scheduling.models import Attempt, Job, Queue, Samples, Token
from scheduling.reports import task_grid, workflow
from tests.support.history import start_next_task

RECORDS = ("events", "tasks", "attempts", "samples", "dependencies", "script", "diagnosis")


@pytest.fixture
def api(as_, client):
    def call(method, path, body=None, user="owner", **headers):
        headers["Authorization"] = f"Bearer {Token.issue(User.objects.get(username=user))}"
        options = {"content_type": "application/json", "headers": headers}
        return getattr(client, method)(f"/api/v1/jobs/{path}", body, **options)

    return call


@pytest.fixture
def submit(api):
    def submit(options="", user="owner", mark="#SBATCH"):
        script = f"#!/bin/sh\n{mark} {options}\necho private words\n"
        return api("post", "", {"script": script}, user).json()["id"]

    return submit


def run(job_id, **report):
    """Start the job's next task and, if there is a report, end it with that."""
    with job_transaction(Actor()) as changes:
        attempt = start_next_task(changes, job_id)
        attempts.record_start(
            changes, attempt, {"started_at": changes.now.timestamp(), "stdout": "/dev/null"}
        )
        if report:
            attempts.record_end(changes, attempt, {"cause": "", **report})
    return attempt


@pytest.mark.parametrize(
    ("options", "report", "words", "size"),
    [
        ("--mem 3G", {"cause": "memory"}, "out of memory", (6 * GB, None)),
        ("--mem 6G", {"cause": "memory"}, "try 8 GB", (8 * GB, None)),
        ("--mem 8G", {"cause": "memory"}, "No node of the queue cpu has more", (None, None)),
        ("-t 90", {"cause": "walltime"}, "out of time", (None, 3 * 3600)),
        ("-t 8:00:00", {"cause": "walltime"}, "try 10:00:00", (None, 10 * 3600)),
        ("-t 10:00:00", {"cause": "walltime"}, "allows no longer", (None, None)),
        ("-t 5", {"exit_code": 127}, "command was not found", (None, None)),
        ("-t 5", {"exit_code": 139}, "A program in it was killed by SIGSEGV", (None, None)),
        ("-t 5", {"signal": 4}, "newer processor", (None, None)),
        ("-t 5", {"signal": 40}, "killed by a signal", (None, None)),
        ("-t 5", {"exit_code": 3}, "Exited with status 3", (None, None)),
        ("--no-requeue", {"cause": "lost"}, "node was lost", (None, None)),
        ("-t 5", {"cause": "launch", "message": "cannot run zsh"}, "cannot run zsh", (None, None)),
        (
            "--mem 8G -t 10:00:00",
            {"exit_code": 0, "peak_mem_bytes": 1200 * MB, "running_seconds": 1700},
            "It used 1.2 GB of its 8 GB of memory, and 00:28:20",
            (2 * GB, 2700),
        ),
    ],
)
def test_an_end_is_explained_and_the_suggested_size_is_taken(
    as_, api, submit, options, report, words, size
):
    Queue.objects.filter(name="cpu").update(max_walltime_seconds=10 * 3600)
    Queue.objects.get(name="cpu").save()
    run(job := submit(options), **report)
    found = api("get", f"{job}/diagnosis/").json()
    assert (found["mem_bytes"], found["walltime_seconds"]) == size
    client = as_("owner")
    page = client.get(f"/jobs/{job}/").text
    assert words in page and ('id="resubmit"' in page) == any(size)
    if any(size):
        address = re.search(r'formaction="([^"]*resubmit[^"]*)"', page)[1].replace("&amp;", "&")
        urls = {client.post(address, {"key": "one page"}).url for _ in range(2)}
        old, new = Job.objects.order_by("id")
        assert urls == {new.get_absolute_url()}
        assert new.mem_bytes == (size[0] or old.mem_bytes)
        assert new.walltime_seconds == (size[1] or old.walltime_seconds)


def test_a_job_that_fitted_its_request_gets_no_advice(api, submit):
    run(job := submit("--mem 4G -t 60"), exit_code=0, peak_mem_bytes=2 * GB, running_seconds=1500)
    assert api("get", f"{job}/diagnosis/").status_code == 204


def test_the_api_resubmits_once_for_a_key_and_only_for_the_owner(api, submit):
    path, key = f"{submit('--mem 1G')}/resubmit/", {"Idempotency-Key": "k"}
    first, second = (api("post", path, {"memory": "2GB"}, **key).json() for _ in range(2))
    assert (first["id"], first["mem_bytes"]) == (second["id"], 2 * GB)
    assert api("post", path, {}, "boss").status_code == 403
    for bad in ({"memory": "9TB"}, {"memory": 5}, {"cores": 2}, []):
        assert api("post", path, bad).status_code == 400
    assert Job.objects.count() == 2


@pytest.mark.parametrize("name", ["lead", "outsider"])
def test_others_see_only_the_summary(as_, api, submit, name):
    run(job := submit("-a 1-3"), exit_code=127, peak_mem_bytes=77 * MB)
    run(job)
    # Whole words, since the page has random tokens in which anything short can turn up.
    secrets = r"private|\bn01\b|77 MB|\b127\b|formaction=.*jobs"
    assert {"n01", "77 MB", "127"} <= set(
        re.findall(secrets, as_("owner").get(f"/jobs/{job}/?task=1").text)
    )
    client = as_(name)
    for path in ("", "?task=1", "live/", "live/?task=1", "status/"):
        page = client.get(f"/jobs/{job}/{path}").text
        assert "ocean" in page and not re.search(secrets, page)
    for record in RECORDS:
        assert api("get", f"{job}/{record}/", user=name).status_code == 403
        assert api("get", f"{job}/{record}/").status_code == 200
    for verb in ("rerun-failed", "resubmit", "suspend", "requeue"):
        assert api("post", f"{job}/{verb}/", {}, name).status_code == 403
        assert client.post(f"/jobs/{job}/{verb}/").status_code == 403


def test_a_page_that_is_up_to_date_is_told_so_in_a_few_queries(as_, submit):
    job, client = submit("-H"), as_("owner")
    page = client.get(f"/jobs/{job}/").text
    has = dict(re.findall(r'data-part="(\w+)" data-stamp="(\w+)"', page), attempt=0)
    with CaptureQueriesContext(connection) as queries:
        assert client.get(f"/jobs/{job}/live/", has).status_code == 204
    assert len(queries) <= 7
    client.post(f"/jobs/{job}/release/")
    parts = client.get(f"/jobs/{job}/live/", has).json()["parts"]
    assert "charts" not in parts and ">Hold<" in parts["buttons"]["html"]


def test_the_buttons_follow_the_state(as_, submit):
    job, client = submit("-c c=10", mark="#PBS"), as_("owner")

    def after(verb):
        page = client.post(f"/jobs/{job}/{verb}/", follow=True).text
        assert "Nothing was done" not in page
        return re.findall(rf'formaction="/jobs/{job}/([\w-]+)/', page)

    assert after("hold") == ["release", "cancel"]
    assert after("release") == ["hold", "cancel"]
    run(job)
    assert after("suspend") == ["resume", "cancel"]
    assert after("resume") == after("checkpoint") == ["suspend", "checkpoint", "requeue", "cancel"]
    assert after("requeue") == []


def test_only_the_failed_tasks_of_a_live_grid_engine_array_are_rerun(api, submit):
    job = submit("-t 1-9:2", mark="#$")
    for code in (0, 1, 2):
        run(job, exit_code=code)
    run(job)
    assert "1 other task" in api("get", f"{job}/diagnosis/").json()["detail"]
    assert api("post", f"{job}/rerun-failed/?task=1").status_code == 409
    assert api("post", f"{job}/rerun-failed/?task=5").json()["failed_count"] == 1
    assert Job.objects.get().exit_status == 1
    assert api("post", f"{job}/rerun-failed/").json()["failed_count"] == 0
    assert api("post", f"{job}/rerun-failed/").status_code == 409
    states = {task["indices"]: task["state"] for task in api("get", f"{job}/tasks/").json()}
    assert states == {"1": "completed", "3": "queued", "5": "queued", "7": "running", "9": "queued"}


@pytest.mark.parametrize("array", ["1-100000", "0-99999:7", "3,5,900-2000,70000", "1-501"])
def test_the_grid_counts_each_task_once_and_leads_to_any(as_, api, submit, array):
    job_id, indices = submit(f"-a {array}"), IndexSet.parse(array)
    run(job_id, exit_code=0), run(job_id, exit_code=1)
    api("post", f"{job_id}/hold/?task={indices.last}")
    cells = task_grid.cells(job := Job.objects.get())
    assert len(cells) <= task_grid.MAX_CELLS and cells[0].state == "failed"
    totals = {"failed": 1, "held": 1, "queued": len(indices) - 3, "completed": 1}
    assert task_grid.totals(cells) == totals
    for cell in (cells[0], cells[len(cells) // 2], cells[-1]):
        inner = task_grid.cells(job, cell.first, cell.last)
        assert task_grid.totals(inner) == cell.counts
    assert inner[-1] == (indices.last, indices.last, {"held": 1})
    client = as_("owner")
    assert len(client.get(f"/jobs/{job_id}/").content) < 100_000
    assert client.get(f"/jobs/{job_id}/?task={indices.last + 1}").status_code == 404


def test_a_wide_workflow_is_cut_short_but_keeps_what_the_job_waits_for(as_, api, submit):
    first = submit("-J first")
    middle = submit(f"-d afterok:{first}")
    api("post", "", [{"script": f"#!/bin/sh\n#SBATCH -d afterany:{middle}\ntrue"}] * 40)
    found = api("get", f"{middle}/dependencies/").json()
    assert (len(found["jobs"]), found["is_whole"]) == (workflow.MAX_JOBS, False)
    assert found["links"][0] == {"job": middle, "target": first} | {
        "kind": "afterok",
        "task_by_task": False,
    }
    assert as_("owner").get(f"/jobs/{middle}/").text.count("<rect") == workflow.MAX_JOBS


def test_a_month_keeps_a_few_hundred_samples_with_its_peak_and_its_work(submit):
    attempt, sampler, taken = run(submit()), usage_samples.Sampler(), []
    for seconds in range(30, 31 * 86400, 30):
        now = usage_samples.Point(seconds, 1.5 * seconds, 3 * GB if seconds == 900_000 else GB)
        if point := sampler.take(now, 0):
            taken.append((attempt.pk, point))
    usage_samples.store(taken)
    uses = usage_samples.intervals_of(attempt)
    assert len(taken) < 3000 and 150 <= len(uses) <= usage_samples.MAX_POINTS
    assert len(Samples.objects.get().points) <= 8000
    assert {use.cores for use in uses} == {1.5}
    [peak] = [use for use in uses if use.mem_bytes > GB]
    assert peak.mem_bytes == 3 * GB and 0 <= peak.running_seconds - 900_000 < 86400 / 4


def test_a_parallel_job_is_sampled_once_all_its_nodes_have_reported():
    parts = MultinodeResult(Attempt(placement=[{"node": 1, "name": "a"}, {"node": 2, "name": "b"}]))
    report = {"running_seconds": 30, "cpu_seconds": 20, "mem_bytes": 5, "peak_mem_bytes": 5}
    points = [parts.sample(node, parts.add_usage(node, report)) for node in (1, 1, 2)]
    assert points == [None, None, (30, 40, 10)]


def test_a_log_is_followed_across_half_a_character_a_flood_and_a_new_beginning(monkeypatch):
    def follow(content, offset):
        def read(attempt, stream, start, limit, user):
            start = max(len(content) + start, 0) if start < 0 else min(start, len(content))
            return Excerpt(content[start : start + limit], start, len(content))

        monkeypatch.setattr(output, "read", read)
        return job_logs.follow(Attempt(), "stdout", offset, False, None)[:4]

    assert follow("aé".encode()[:2], None) == ("a", 0, 1, True)
    assert follow("aé".encode(), 1) == ("é", 0, 3, False)
    tail = job_logs.TAIL_BYTES
    assert follow(b"x" * MB, 3) == ("x" * tail, MB - tail - 3, MB, False)
    assert follow(b"new", MB) == ("new", 0, 3, True)
