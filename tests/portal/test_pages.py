"""Who sees what on the pages, and Django admin. No loop runs here."""

import pytest
from django.contrib import admin
from django.urls import reverse

from nodes.models import Node
from scheduling.models import Job, Project, Queue, Reservation, Route, Token

pytestmark = pytest.mark.django_db


@pytest.fixture
def job(as_):
    as_("owner").post("/jobs/new/", {"script": "echo private words", "name": "visible"})
    return Job.objects.get()


@pytest.mark.parametrize(
    ("name", "allowed"), [("owner", 1), ("boss", 1), ("lead", 0), ("outsider", 0)]
)
def test_the_script_and_control_are_for_the_owner_and_admins(as_, job, name, allowed):
    client = as_(name)
    page = client.get(f"/jobs/{job.id}/").text
    assert ("visible" in page, "private words" in page) == (True, allowed)
    assert "visible" in client.get("/jobs/?who=all").text
    assert client.get(f"/jobs/{job.id}/output/stdout/").status_code == (200 if allowed else 403)
    client.post(f"/jobs/{job.id}/cancel/")
    assert Job.objects.get().state == ("cancelled" if allowed else "queued")


def test_someone_in_no_project_is_told_so(as_):
    assert "in no project" in as_("outsider").post("/jobs/new/", {"script": "true"}).text


def test_every_page_needs_a_sign_in(client):
    for path in ("/jobs/", "/jobs/new/", "/jobs/1/", "/jobs/1/status/", "/projects/", "/admin/"):
        assert "/login/" in client.get(path).url


def test_a_form_sent_twice_makes_one_job_and_a_changed_one_another(as_):
    client = as_("owner")
    for script in ("true", "true", "false"):
        client.post("/jobs/new/", {"script": script, "key": "same"})
    assert Job.objects.count() == 2


def test_the_forms_fields_beat_the_directives(as_):
    script = "#!/bin/sh\n#SBATCH -J inner -n 2 --mem 2G -t 30\n"
    as_("owner").post("/jobs/new/", {"script": script, "cores": "3", "walltime": "01:00:00"})
    job = Job.objects.get()
    assert (job.name, job.ncpus, job.mem_bytes, job.walltime_seconds) == ("inner", 3, 2 << 30, 3600)


def test_every_admin_page_opens(as_, job):
    client = as_("boss")
    Token.issue(job.owner)
    for model in admin.site._registry:
        name = f"admin:{model._meta.app_label}_{model._meta.model_name}"
        assert client.get(reverse(f"{name}_changelist"), {"q": "x"}).status_code == 200
        assert client.get(reverse(f"{name}_changelist")).status_code == 200
        assert client.get(reverse(f"{name}_add")).status_code in (200, 403)
        for row in model.objects.all():
            assert client.get(reverse(f"{name}_change", args=[row.pk])).status_code == 200


def test_an_admin_edits_a_queue_in_plain_units_and_cannot_make_a_loop(as_):
    client, cpu = as_("boss"), Queue.objects.get(name="cpu")
    url = reverse("admin:scheduling_queue_change", args=[cpu.pk])
    form = {"name": "cpu", "max_walltime_seconds": "12:00:00", "enabled": "on", "started": "on"}
    form |= {"priority": 0, "placement": "pack", "preemption_grace_seconds": "00:00:00"}
    form |= {"routes-TOTAL_FORMS": 0, "routes-INITIAL_FORMS": 0}
    assert client.post(url, form).status_code == 302
    assert 'value="12:00:00"' in client.get(url).text
    refused = as_("owner").post("/jobs/new/", {"script": "true", "walltime": "13:00:00"})
    assert "above the maximum of the queue cpu, 12:00:00" in refused.text
    form |= {"routes-TOTAL_FORMS": 1, "routes-0-position": 0}
    form["routes-0-destination"] = Queue.objects.get(name="entry").pk
    assert "cpu to entry to cpu" in as_("boss").post(url, form).text
    assert Route.objects.count() == 1


def test_an_admin_adds_a_node_drains_it_and_holds_a_job(as_, job):
    client = as_("boss")
    form = {"name": "n02", "ssh": "root@n02", "mem_bytes": "1.5GB", "gpus": 0, "scratch": "/tmp"}
    form["jobs_per_core"] = 1
    assert client.post(reverse("admin:nodes_node_add"), form).status_code == 302
    node = Node.objects.get(name="n02")
    client.post(
        reverse("admin:nodes_node_changelist"), {"action": "drain", "_selected_action": node.pk}
    )
    assert (node.mem_bytes, Node.objects.get(name="n02").drained) == (3 << 29, True)
    client.post(
        reverse("admin:scheduling_job_changelist"), {"action": "hold", "_selected_action": job.id}
    )
    assert Job.objects.get().why == "Held by an admin"
    client.post(reverse("admin:scheduling_project_delete", args=[job.project_id]), {"post": "yes"})
    assert Project.objects.count() == 1


def test_an_admin_makes_a_reservation_and_is_told_of_a_conflict(as_):
    client, url = as_("boss"), reverse("admin:scheduling_reservation_add")
    form = {"starts_at_0": "2099-01-05", "starts_at_1": "08:00", "duration_seconds": "04:00:00"}
    assert (
        client.post(url, form | {"cores": 3, "recurrence": "FREQ=WEEKLY;COUNT=4"}).status_code
        == 302
    )
    made = Reservation.objects.get()
    assert (made.cores, len(made.times), made.owner.username) == (3, 4, "boss")
    assert (
        "3 cores and 6 GB of memory on n01"
        in client.get(reverse("admin:scheduling_reservation_change", args=[made.pk])).text
    )
    refused = client.post(url, form | {"starts_at_0": "2099-01-12", "nodes": Node.objects.get().pk})
    assert f"it conflicts with the reservation {made}" in refused.text
    refused = as_("owner").post("/jobs/new/", {"script": f"#PBS -q {made}\n"})
    assert "is not open to owner" in refused.text
