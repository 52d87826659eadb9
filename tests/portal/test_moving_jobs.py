"""Checkpointing and migrating jobs from the admin and the job's page. Tests give the reports."""

import pytest
from django.contrib.auth.models import User
from django.urls import reverse
from django.utils import timezone

from nodes.models import Node
from scheduling.lifecycle import attempts, loading
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job, Task, Token
from tests.support.history import command, ran, submitted


@pytest.fixture
def job(as_):
    Node.objects.create(name="n02", local=True, cpus=4, mem_bytes=8 << 30)
    Node.objects.update(connected=True)
    ran(job := submitted("owner", "--checkpoint=signal", timezone.now()), timezone.now(), None)
    return job


def report(job, *, saved=False, **end):
    with job_transaction(Actor()) as changes:
        attempt = loading.with_live_tasks(Job.objects.filter(id=job))[job].live_tasks[0].attempt
        if saved:
            report = {"occasion": "periodic", "count": 1, "directory": "/saved/1.1", "at": 0}
            attempts.record_checkpoint(changes, attempt, report)
        attempts.record_end(changes, attempt, end)
    return Task.objects.get(job=job)


def test_an_admin_migrates_a_job_and_it_avoids_its_node_for_a_while(as_, job):
    action = {"action": "migrate", "_selected_action": job, "confirmed": job}
    as_("boss").post(reverse("admin:scheduling_job_changelist"), action)
    task = report(job, saved=True, cause="requeue")
    assert (task.state, task.migration_constraint["avoid"], task.checkpoint) == (
        "queued",
        ["n01"],
        "/saved/1.1",
    )
    assert task.migration_constraint["until"] > timezone.now().timestamp()


def test_the_api_names_the_nodes_and_passes_over_no_slip(client, job):
    def migrate(body, content_type="application/json"):
        token = Token.issue(User.objects.get(username="owner"))
        headers = {"Authorization": f"Bearer {token}"}
        return client.post(f"/api/v1/jobs/{job}/migrate/", body, content_type, headers=headers)

    for slip in ({"node": "n02"}, {"nodes": "n03"}, {"nodes": "n["}, ["n02"], '{"nodes": '):
        assert migrate(slip).status_code == 400, slip
    assert migrate('{"nodes": "n02"}', "application/x-www-form-urlencoded").status_code == 415
    assert migrate({"nodes": "n01"}).status_code == 409
    assert migrate({"nodes": "n02", "force": True}).status_code == 200
    assert report(job, saved=True, cause="requeue").migration_constraint["to"] == ["n02"]
    shown = "Checkpoint=signal:USR1 CheckpointEvery=NONE LastCheckpoint="
    assert f"{shown}/saved/1.1\n" in command("owner", f"scontrol show job {job}")
    assert f"{shown}(null)\n" in command("outsider", f"scontrol show job {job}")


def test_a_job_that_succeeds_as_it_is_being_moved_is_not_run_again(as_, job):
    as_("owner").post(f"/jobs/{job}/migrate/")
    assert Task.objects.get().state == "exiting"
    task = report(job, cause="", exit_code=0)
    assert (task.state, task.migration_constraint) == ("completed", None)


def test_only_losses_that_saved_nothing_count_towards_giving_up(job):
    states = []
    for saved in (True, True, True, False, False, False, False, False):
        states.append(report(job, saved=saved, cause="lost").state)
        if states[-1] == "queued":
            ran(job, timezone.now(), None)
    assert states == ["queued"] * 7 + ["failed"]
