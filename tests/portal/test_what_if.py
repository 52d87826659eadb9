"""Try before saving. Without a site, the test itself carries each replay out."""

import os
import signal
from datetime import timedelta

import psutil
import pytest
from django.contrib.auth.models import User
from django.utils import timezone
from playwright.sync_api import expect

from scheduling.config import audit
from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.models import Attempt, Job, Limit, Project, Queue, Replay, Token
from scheduling.simulation import comparison, replays
from scheduling.sitefile import applying, schema
from tests.portal.conftest import NOW
from tests.support import history
from tests.support.axe import serious_faults
from tests.support.clock import frozen_at
from tests.support.waiting import until

START = NOW - timedelta(days=9)
SITE = {
    "queues": [
        {"name": "short", "max_walltime": "4:00:00"},
        {"name": "long", "max_walltime": "100:00:00"},
        {"name": "any", "route_to": ["short", "long"]},
    ],
    "projects": [{"name": "ice", "members": ["outsider"]}],
}


@pytest.fixture
def boss(as_):
    applying.apply(schema.SiteFile.model_validate(SITE))
    return as_("boss")


def past(user, options, hours=1, tasks=1):
    job = history.submitted(user, options + f" -a 1-{tasks}" * (tasks > 1), START)
    for _ in range(tasks):
        history.ran(job, START, hours * 3600)
    return job


def tried(client, fields):
    answer = client.post("/admin/what-if/", fields)
    assert answer.status_code == 302, answer.context["form"].errors
    replays.run_replay((replay := Replay.objects.latest("pk")).pk)
    replay.refresh_from_db()
    assert replay.state == "done", replay.error
    assert client.get(answer.url).status_code == 200
    return replay


def waits(replay, side):
    return {project["name"]: project[side]["mean_wait_s"] for project in replay.result["projects"]}


def test_more_shares_shorten_a_projects_waits_and_are_saved_only_when_asked(boss):
    past("owner", "-p short -c 4 -t 60", tasks=8)
    past("outsider", "-p short -c 4 -t 60", tasks=8)
    replay = tried(boss, {"project:ice:shares": "100"})
    before, after = waits(replay, "present"), waits(replay, "changed")
    assert sum(before.values()) == sum(after.values()) == 15 * 3600  # 16 hours, one by one.
    assert abs(before["ice"] - before["ocean"]) <= 3600
    assert after["ice"] <= 4.5 * 3600  # Only one task of ocean goes ahead.
    assert Project.objects.get(name="ice").shares == 1

    boss.post(replay.get_absolute_url(), {"save": ""})
    assert Project.objects.get(name="ice").shares == 100
    entry = audit.history(Project.objects.get(name="ice")).latest("pk")
    assert (entry.actor.username, entry.changes) == ("boss", {"shares": ["1", "100"]})
    assert "saved already" in boss.post(replay.get_absolute_url(), {"save": ""}, follow=True).text


def test_jobs_that_would_have_fared_otherwise_are_named(boss):
    refused, moved = past("owner", "-p short -t 180"), past("owner", "-p any -t 180")
    cut, _ = past("owner", "-p short", hours=3), past("owner", "-p any -t 60")
    # As another system's history may be: too large for any node here, and with no placement.
    job = Job.objects.get(pk=(foreign := past("owner", "-p long -t 60")))
    job.spec.chunks[0].ncpus, job.spec.queues, job.spec.walltime_seconds = 512, [], None
    job.set_spec(job.spec)
    job.save()
    Attempt.objects.filter(job=job).update(placement=[], node=None)
    result = tried(boss, {"queue:short:max_walltime_seconds": "2:00:00"}).result
    kinds = ("refused", "rerouted", "cut_short", "left_out")
    named = [[job["id"] for job in result[kind]["jobs"]] for kind in kinds]
    assert named == [[refused], [moved], [cut], [foreign]]
    assert result["rerouted"]["jobs"][0]["why"] == "from short to long"
    assert (result["present"]["jobs"], result["changed"]["jobs"]) == (4, 3)


def test_an_imported_parallel_job_is_laid_over_its_nodes(boss):
    second = {"name": "n02", "local": True, "cpus": 4, "mem": "8GB"}
    applying.apply(schema.SiteFile.model_validate({"nodes": [second]}))
    for job in Job.objects.filter(pk__in=[past("owner", "-p long") for _ in range(2)]):
        job.set_spec(JobSpec("slurm", queues=["long"], chunks=[Chunk(ncpus=7)], min_nodes=2))
        job.save()
    assert waits(tried(boss, {"project:ice:shares": "2"}), "present") == {"ocean": 1800}


def test_a_cap_is_tried_made_and_removed(boss, monkeypatch):
    past("owner", "-p short -t 60", tasks=4)
    replay = tried(boss, {"queue:short:running_jobs": "1", "queue:short:cores": "3"})
    assert (waits(replay, "present"), waits(replay, "changed")) == ({"ocean": 0}, {"ocean": 5400})
    assert not Limit.objects.exists()
    boss.post(replay.get_absolute_url(), {"save": ""})
    assert list(Limit.objects.values_list("queue__name", "running_jobs", "cores")) == [
        ("short", 1, 3)
    ]
    monkeypatch.setattr(comparison, "MAX_RUNS", 2)
    replay = tried(boss, {"queue:short:running_jobs": "", "queue:short:cores": ""})
    assert (replay.result["is_whole"], waits(replay, "present")) == (False, {"ocean": 1800})
    boss.post(replay.get_absolute_url(), {"save": ""})
    assert not Limit.objects.exists()


def test_priority_and_backfill_depth(boss):
    past("owner", "-p short -c 3 -t 60", tasks=2)
    past("outsider", "-p long -c 1 -t 60")
    replay = tried(boss, {"site::backfill_depth": "0"})
    assert (waits(replay, "present")["ice"], waits(replay, "changed")["ice"]) == (0, 3600)
    replay = tried(boss, {"site::backfill_depth": "0", "queue:long:priority": "9000"})
    assert waits(replay, "changed")["ice"] == 0


def test_a_setting_that_changed_since_is_not_overwritten(boss):
    replay = tried(boss, {"project:ice:shares": "5", "queue:long:priority": "7"})
    Queue.objects.filter(name="long").update(priority=3)
    assert "replay again" in boss.post(replay.get_absolute_url(), {"save": ""}, follow=True).text
    assert (Project.objects.get(name="ice").shares, Replay.objects.get().saved_at) == (1, None)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "Nothing differs"),
        ({"project:ice:shares": "-1"}, "Project ice, shares"),
        ({"project:ice:shares": "9" * 30}, "Project ice, shares"),
        ({"project:ice:shares": ""}, "required"),
        ({"queue:short:min_walltime_seconds": "5:00:00"}, "below the minimum"),
        ({"queue:short:max_walltime_seconds": "soon"}, "correct the values"),
    ],
)
def test_bad_settings(boss, fields, words):
    assert words in boss.post("/admin/what-if/", fields).text
    assert not Replay.objects.exists()


def test_the_api_and_a_replay_that_falls_silent(boss):
    headers = {"Authorization": f"Bearer {Token.issue(User.objects.get(username='boss'))}"}
    proposal = {"changes": [{"kind": "project", "name": "ice", "setting": "shares", "new": 4}]}

    def post(path, body=proposal):
        return boss.post(f"/api/v1/replays/{path}", body, "application/json", headers=headers)

    for wrong in ({"kind": "x"}, {"name": "x"}, {"setting": "name"}, {"new": None}):
        assert post("", {"changes": [proposal["changes"][0] | wrong]}).status_code == 400
    first = post("").json()["id"]
    assert post("").status_code == post(f"{first}/save/").status_code == 409
    with frozen_at(timezone.now() + timedelta(seconds=replays.SILENT_SECONDS + 1)):
        assert boss.get("/api/v1/replays/", headers=headers).json()[0]["state"] == "failed"
    assert post(f"{post('').json()['id']}/stop/").json()["state"] == "stopped"
    replays.run_replay(last := post("").json()["id"])
    saved = post(f"{last}/save/").json()
    assert saved["changes"][0]["old"] == 1
    assert saved["result"]["assumptions"]
    assert (ice := Project.objects.get(name="ice")).shares == 4
    assert audit.history(ice).latest("pk").actor.username == "boss"


def test_an_admin_tries_a_change_and_a_killed_replay_shows_as_failed(page, sh):
    sh.finish("sbatch --wrap true")
    page.goto(f"{sh.site.url}/admin/scheduling/queue/1/change/")
    page.get_by_role("link", name="Try before saving").last.click()
    page.get_by_label("backfill depth").fill("17")
    assert serious_faults(page, ".admin-report") == []
    page.get_by_role("button", name="Replay the last").click(no_wait_after=True)

    def process():
        family = set(psutil.Process(sh.site.process.pid).children(recursive=True))
        replaying = (p for p in psutil.process_iter(["cmdline"]) if "replays import" in str(p.info))
        return next((p.pid for p in replaying if p in family), None)

    os.kill(until(process), signal.SIGKILL)
    expect(page.get_by_role("alert")).to_contain_text("killed by signal 9")
    page.get_by_role("link", name="Adjust and replay again").click()
    expect(page.get_by_label("backfill depth")).to_have_value("17")
    page.get_by_role("button", name="Replay the last").click()
    expect(page.get_by_role("button", name="Save these changes")).to_be_visible(timeout=120_000)
    expect(page.get_by_role("row", name="All projects")).to_be_visible()
    assert serious_faults(page, ".admin-report") == []
