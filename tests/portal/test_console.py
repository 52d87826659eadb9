"""The admin: contradictions, the audit log, deleting, lesser staff. No loop runs here."""

from datetime import timedelta
from unittest.mock import Mock

import pytest
from auditlog.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone

from nodes.models import Node
from portal.client import wire
from portal.commands import server
from portal.commands.common.call import Call
from scheduling import models as m
from scheduling.admin.base import CappedPaginator
from scheduling.config import validation
from scheduling.loop.node_manager import NodeManager
from scheduling.sitefile import applying, schema
from tests.portal.conftest import SITE

pytestmark = pytest.mark.django_db


def url(row, page="change"):
    keys = [] if isinstance(row, type) else [row.pk]
    return reverse(f"admin:{row._meta.app_label}_{row._meta.model_name}_{page}", args=keys)


def edit(client, row, **changes):
    """Send the page's form back, as a browser would, with these changes."""
    address = url(row, "add" if isinstance(row, type) else "change")
    context, data = client.get(address).context, {}
    sets = [inline.formset for inline in context["inline_admin_formsets"]]
    for form in [context["adminform"].form, *(f for s in sets for f in (s.management_form, *s))]:
        data |= {f.html_name: f.value() for f in form if f.value() not in (None, False)}
        data |= {f.html_name: 0 for f in form if f.value() == 0 and f.value() is not False}
    return client.post(address, {k: v for k, v in (data | changes).items() if v is not None})


def act(client, action, *rows, **more):
    data = {"action": action, "_selected_action": [row.pk for row in rows], **more}
    return client.post(url(type(rows[0]), "changelist"), data, follow=True)


def apply(**tables):
    applying.apply(schema.SiteFile.model_validate(tables))


def queue(name):
    return m.Queue.objects.get(name=name)


def submit(as_):
    as_("owner").post("/jobs/new/", {"script": "true"})
    return m.Job.objects.latest("id")


def last_entry():
    entry = LogEntry.objects.latest("id")
    return entry.additional_data["who"], entry.additional_data["through"], entry.changes


@pytest.mark.parametrize(
    ("tables", "text"),
    [
        ({"queues": [{"name": "entry", "nodes": ["n01"]}]}, "either nodes or routes"),
        (
            {
                "queues": [
                    {"name": "entry", "min_walltime": "02:00:00"},
                    {"name": "cpu", "max_walltime": "01:00:00"},
                ]
            },
            "no walltime is within",
        ),
        (
            {"queues": [{"name": "entry", "users": ["lead"]}, {"name": "cpu", "users": ["owner"]}]},
            "nobody has access to both",
        ),
        (
            {
                "queues": [
                    {"name": "entry", "default_walltime": "02:00:00"},
                    {"name": "cpu", "max_walltime": "01:00:00"},
                ]
            },
            "gets 02:00:00, which none",
        ),
        ({"queues": [{"name": "b"}, {"name": "entry", "route_to": ["cpu", "b"]}]}, "comes first"),
        ({"queues": [{"name": "b"}, {"name": "cpu", "enabled": False}]}, "cpu, is closed"),
        ({"defaults": {"mem": "9GB"}}, "that a job gets by default"),
        ({"parallel_environments": [{"name": "mpi", "queues": ["entry"]}]}, "only in routing"),
        ({"limits": [{"name": "a", "queue": "entry", "cores": 1}]}, "only passes jobs on"),
        ({"limits": [{"name": "a", "running_jobs": 0}]}, "refuses every job"),
        ({"limits": [{"name": "a", "cores": 5}]}, "of only 4"),
        (
            {"limits": [{"name": "a", "project": "ocean", "user": "outsider", "cores": 1}]},
            "not in the project",
        ),
        (
            {"limits": [{"name": "a", "cores": 2}, {"name": "b", "user": "owner", "cores": 3}]},
            "b can never bind: a covers",
        ),
        ({"limits": [{"name": "a", "cores": 2, "per": "user"}, {"name": "b", "cores": 3}]}, None),
        ({"limits": [{"name": "a", "gpus": 0}, {"name": "b", "user": "lead", "cores": 0}]}, None),
        ({"queues": [{"name": "cpu", "enabled": False}]}, None),
    ],
)
def test_a_site_file_with_a_contradiction_applies_and_it_is_found(as_, tables, text):
    apply(**tables)
    assert [text in found.text for found in validation.find_contradictions()] == [True] * bool(text)


def test_the_admin_refuses_a_new_contradiction_whole_and_lives_with_an_old_one(as_):
    client, node = as_("boss"), Node.objects.get()
    apply(queues=[{"name": "entry", "min_walltime": "02:00:00"}, {"name": "spare"}])
    entries = LogEntry.objects.count()
    page = edit(client, queue("cpu"), max_walltime_seconds="01:00:00").text
    assert "No job could take the route from entry to cpu" in page and 'value="01:00:00"' in page
    assert "either nodes or routes" in edit(client, queue("entry"), nodes=[node.pk]).text
    assert "refuses every job" in edit(client, m.Limit, name="a", cores=0).text
    assert "Nothing was closed. The default queue" in act(client, "close", queue("cpu")).text
    assert (queue("cpu").max_walltime_seconds, queue("cpu").enabled) == (None, True)
    assert (LogEntry.objects.count(), m.Limit.objects.count()) == (entries, 0)
    assert "2 queues closed" in act(client, "close", queue("cpu"), queue("spare")).text
    apply(limits=[{"name": "old", "cores": 0}])
    assert edit(client, queue("cpu"), priority=3).status_code == 302
    assert "The limit old refuses every job" in client.get("/admin/").text


def test_a_queue_with_jobs_is_not_renamed_or_given_routes(as_):
    submit(as_)
    apply(queues=[{"name": "spare"}])
    assert "know it by this name" in edit(as_("boss"), queue("cpu"), name="other").text
    route = {"routes-TOTAL_FORMS": 1, "routes-0-position": 0}
    route["routes-0-destination"] = queue("spare").pk
    assert "has unfinished jobs" in edit(as_("boss"), queue("cpu"), **route).text


def test_the_audit_log_names_the_source_of_every_change(as_):
    client, node, boss = as_("boss"), Node.objects.get(), User.objects.get(username="boss")
    edit(client, queue("cpu"), max_walltime_seconds="12:00:00")
    assert last_entry() == ("boss", "admin", {"max_walltime_seconds": ["None", "43200"]})
    assert "<td>12:00:00</td>" in client.get(url(queue("cpu"), "history")).text
    act(client, "drain", node, reason="<b>fan")
    assert last_entry()[2] == {"drained": ["False", "True"], "comment": ["", "<b>fan"]}
    assert "&lt;b&gt;fan" in client.get(url(LogEntry.objects.latest("id"))).text
    call = {"name": b"scontrol", "arguments": b"update\0NodeName=n01\0State=RESUME\0"}
    server.respond(Call(wire.unpack(wire.pack(list(call.items()))), boss))
    assert last_entry()[:2] == ("boss", "scontrol")
    NodeManager.drain(Mock(changed_nodes=set()), node.pk, "the prolog failed")
    changes = {"drained": ["False", "True"], "comment": ["", "The prolog failed"]}
    assert last_entry() == ("Fairway", "scheduler", changes)
    headers = {"Authorization": f"Bearer {m.Token.issue(boss)}"}
    client.logout()
    template = {"name": "t", "script": "true", "site_wide": True}
    client.post("/api/v1/templates/", template, "application/json", headers=headers)
    assert last_entry()[:2] == ("boss", "API")
    apply(queues=[{"name": "entry", "route_to": []}])
    assert last_entry()[1].startswith("fairway")
    assert "deleted route entry to cpu" in as_("boss").get(url(queue("entry"), "history")).text


def test_the_log_has_no_secrets_and_no_noise_and_cannot_be_changed(as_):
    entries = LogEntry.objects.count()
    apply(**SITE)
    submit(as_)
    as_("owner").post("/templates/new/", {"name": "mine", "script": "private"})
    node = Node.objects.get()
    node.facts, node.connected = {"load": 1}, True
    node.save()
    assert (LogEntry.objects.count(), m.Template.objects.count()) == (entries, 1)
    user = User.objects.get(username="owner")
    user.set_password("a long new one")
    user.save()
    assert last_entry()[2] == {"password": ["(hidden)", "(hidden)"]}
    digest = m.Token.digest_of(m.Token.issue(user))
    assert digest not in str(list(LogEntry.objects.values()))
    assert user.password[-20:] not in as_("boss").get(url(user)).text
    for page in ("change", "delete"):
        address = url(LogEntry.objects.first(), page)
        assert as_("boss").post(address, {"post": "yes"}).status_code == 403


def test_what_has_history_or_holds_other_settings_is_not_deleted(as_):
    as_("owner").post("/jobs/new/", {"script": "#PBS -l licence=1\ntrue"})
    job = m.Job.objects.get()
    m.Usage.objects.create(project=job.project, user=job.owner, day=timezone.localdate())
    apply(
        queues=[{"name": "spare"}, {"name": "own", "users": ["outsider"]}, {"name": "unused"}],
        limits=[{"name": "cap", "queue": "spare", "cores": 1}],
    )
    client = as_("boss")
    for row, advice in [
        (job.owner, "Untick “Active” instead"),
        (job.project, "Remove its members"),
        (job.queue, "Close it instead"),
        (queue("entry"), "There is a route from entry to cpu"),
        (queue("spare"), "The limit cap is about it"),
        (User.objects.get(username="outsider"), "would be open to all"),
        (m.Allocation.objects.get(), "Lower its hours"),
        (m.Resource.objects.get(), "Unfinished jobs ask for it"),
    ]:
        assert advice in client.post(url(row, "delete"), {"post": "yes"}).text
        assert "delete_selected" not in client.get(url(type(row), "changelist")).text
        row.refresh_from_db()
    assert client.post(url(queue("unused"), "delete"), {"post": "yes"}).status_code == 302


def test_staff_with_every_permission_cannot_raise_their_rights(as_):
    clerk, owner, boss = (User.objects.get(username=n) for n in ("outsider", "owner", "boss"))
    clerk.is_staff = True
    clerk.save()
    clerk.user_permissions.set(Permission.objects.all())
    client, job = as_("outsider"), submit(as_)
    as_("outsider")
    for address in (url(clerk), url(boss), url(User, "add"), "/admin/auth/group/add/"):
        assert client.post(address, {"is_superuser": "on"}).status_code == 403
    assert client.get(f"/admin/auth/user/{owner.pk}/password/").status_code == 403
    assert client.get("/admin/django_q/schedule/add/").status_code == 404
    assert client.get(url(LogEntry, "changelist")).status_code == 403
    assert edit(client, owner, is_superuser="on", username="root").status_code == 302
    assert edit(client, m.Site.objects.get(), prolog="id").status_code == 302
    assert edit(client, Node.objects.get(), submit_host="on").status_code == 302
    joining = {"memberships-TOTAL_FORMS": 3, "memberships-2-user": clerk.pk}
    joining |= {"memberships-2-shares": 1, "memberships-2-lead": "on"}
    assert "their own memberships" in edit(client, job.project, **joining).text
    assert "belongs to owner" in act(client, "hold", job).text
    assert not User.objects.get(username="owner").is_superuser
    assert (m.Site.objects.get().prolog, Node.objects.get().submit_host) == ("", False)


def test_cancelling_asks_first_and_spares_jobs_that_came_since(as_):
    first = submit(as_)
    page = act(as_("boss"), "force_cancel", first, select_across=1)
    assert "Forcibly cancel 1 job?" in page.text and m.Job.objects.get().state == "queued"
    submit(as_)
    as_("boss").post(url(m.Job, "changelist"), dict(page.context["carried"]))
    assert [job.state for job in m.Job.objects.order_by("id")] == ["cancelled", "queued"]


def test_long_lists_make_a_fixed_number_of_queries_and_no_full_count(as_, monkeypatch):
    def queries():
        client = as_("boss")
        with CaptureQueriesContext(connection) as made:
            for model in (m.Job, m.Task, m.Event, LogEntry):
                assert client.get(url(model, "changelist")).status_code == 200
        return [query["sql"] for query in made]

    submit(as_)
    before = queries()
    submit(as_), submit(as_)
    assert len(queries()) == len(before)
    assert all("LIMIT" in sql for sql in before if "COUNT(" in sql)
    monkeypatch.setattr(CappedPaginator, "MAX_ROWS", 2)
    assert "The newest 2 jobs" in as_("boss").get(url(m.Job, "changelist")).text
    for text, count in (("2", 1), ("lead", 0), ("owner", 2), ("9" * 30, 0)):
        page = as_("boss").get(url(m.Job, "changelist"), {"q": text, "state": "waiting"})
        assert page.context["cl"].result_count == count


def test_announcements_show_in_their_period_and_stay_text(as_):
    now, hour = timezone.now(), timedelta(hours=1)
    m.Announcement.objects.create(title="Over", starts_at=now - hour, ends_at=now)
    m.Announcement.objects.create(title="Later", level="urgent", starts_at=now + hour)
    m.Announcement.objects.create(title="New nodes", text="<i>a</i>\nb")
    m.Announcement.objects.create(title="<b>Power cut", level="urgent")
    client = as_("boss")
    assert "&lt;i&gt;a&lt;/i&gt;<br>b" in client.get("/").text
    for path in ("/", "/jobs/", "/admin/"):
        page = client.get(path).text
        assert page.count("&lt;b&gt;Power cut") == 1 and "<b>Over" not in page
        assert ("New nodes" in page, "Later" in page) == (path == "/", False)
    token = m.Token.issue(User.objects.get(username="owner"))
    listed = client.get("/api/v1/announcements/", headers={"Authorization": f"Bearer {token}"})
    assert [each["title"] for each in listed.json()] == ["<b>Power cut", "New nodes"]
