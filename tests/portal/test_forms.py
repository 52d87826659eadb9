"""No form loses, doubles or undoes anything, however stale it is or however often it is sent."""

import random
import re
from datetime import timedelta
from pathlib import Path

import pytest
from auditlog.models import LogEntry
from django.conf import settings
from django.contrib import admin
from django.contrib.auth.models import Group, User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db.models import F
from django.utils import timezone

from nodes.models import Node
from portal.pages.idempotency import ANSWERED_COOKIE
from portal.sign_on.models import GroupRule, Identity
from scheduling import models as m
from scheduling import retention
from scheduling.accounting import requests
from scheduling.admin.base import AuditedAdmin, ReadOnlyMixin
from tests.portal.test_console import apply, queue, submit, url
from tests.support.forms import form_with, forms_of

pytestmark = pytest.mark.django_db
CONFLICT = "This was changed after you opened the page"


def user(name):
    return User.objects.get(username=name)


def opened(client, row):
    return form_with(client.get(url(row, "add" if isinstance(row, type) else "change")), "_save")


def row_of(form, member):
    """The prefix of a membership's row."""
    found = (
        n
        for n, v in form.data.items()
        if re.fullmatch(r"memberships-\d+-id", n) and v == [str(member.pk)]
    )
    return next(found).removesuffix("id")


def member(name):
    return m.Membership.objects.get(user__username=name)


def _reservation():
    start = {"starts_at_0": timezone.localdate() + timedelta(days=2), "starts_at_1": "12:00"}
    return start | {"cores": 1, "duration_seconds": "01:00:00"}


def time_passes(**span):
    m.SentForm.objects.update(sent_at=F("sent_at") - timedelta(**span))


def drop_the_answer(client):
    """As a browser does at the second click of a double click."""
    del client.cookies[ANSWERED_COOKIE]
    client.cookies.pop("messages", None)
    m.SentForm.objects.update(sent_at=timezone.now() + timedelta(hours=1))


def test_every_form_that_posts_has_the_tag_that_gives_it_an_id():
    seen = 0
    for path in Path(settings.TEMPLATES[0]["DIRS"][0]).rglob("*.html"):
        text = path.read_text()
        assert "hx-post" not in text, path
        for form in re.findall(r"""<form[^>]*method=["']?post[^>]*>\s*.{16}""", text, re.I | re.S):
            assert form.endswith("{% csrf_token %}"), path
            seen += 1
    assert seen > 20


def test_every_page_of_the_admin_that_edits_is_one_that_merges():
    for page in admin.site._registry.values():
        assert isinstance(page, AuditedAdmin | ReadOnlyMixin), page
        assert not page.list_editable, "Its rows would need a baseline: see form_merging.py."


@pytest.mark.slow
def test_a_stale_form_of_any_kind_in_the_admin_undoes_nothing(as_):
    """Each column in turn is changed behind an open form, which is then saved untouched."""
    client, ocean, now = as_("boss"), m.Project.objects.get(), timezone.now().replace(microsecond=0)
    apply(limits=[{"name": "cap", "user": "owner", "cores": 2}], qos=[{"name": "long"}])
    m.Template.objects.create(owner=user("owner"), name="t", script="a\nb\n", arguments=["x"])
    m.Announcement.objects.create(title="News", text="a\nb", starts_at=now)
    Group.objects.create(name="clerks")
    Identity.objects.create(user=user("outsider"), kind="ldap", name="outsider")
    GroupRule.objects.create(kind="ldap", group="sea", project=ocean)
    opened(client, m.Reservation).send(_reservation())
    tried = set()
    for model, page in admin.site._registry.items():
        if isinstance(page, ReadOnlyMixin) or model is m.Token:
            continue
        row = user("owner") if model is User else model.objects.first()
        assert row, f"Make a {model.__name__} above."
        form, stored = opened(client, row), model.objects.filter(pk=row.pk)
        assert {"form_id", "baseline"} <= form.data.keys()
        before = stored.values().get()
        for field in model._meta.concrete_fields:
            old, kind = before[field.attname], field.get_internal_type()
            if field.primary_key:
                continue
            if kind == "BooleanField":
                new = not old
            elif kind.endswith("IntegerField"):
                new = (old or 0) + (1024 if field.name.endswith("_bytes") else 1)
            elif kind == "DateTimeField":
                new = now + timedelta(days=1)
            elif field.name in ("name", "title", "comment", "description", "script", "text"):
                new = f"{old}x"
            elif field.name in ("facts", "features"):
                new = {"cpus": 4} if field.name == "facts" else ["fast"]
            else:
                continue
            stored.update(**{field.attname: new})
            answer = form.send(form_id=None)
            assert stored.values().get() == before | {field.attname: new}, (model, field)
            assert CONFLICT not in answer.text
            tried.update([model] * (answer.status_code == 302))
            stored.update(**{field.attname: old})
        assert model in tried, answer.context["errors"]


def test_hours_a_cap_and_a_drain_outlast_the_saving_of_an_older_form(as_):
    client, ocean = as_("boss"), m.Project.objects.get()
    project, node = opened(client, ocean), opened(client, Node.objects.get())
    grant = m.Allocation.objects.get()
    asked = requests.ask(
        ocean, user("lead"), justification="Tides", core_hours=70, enlarges=grant.pk
    )
    requests.approve(asked, user("boss"), 70, 0, "")
    m.Membership.objects.filter(user__username="owner").update(max_cores=2)
    apply(nodes=[{"name": "n01", "drained": True, "comment": "fan"}])
    changes = {"description": "Seas", f"{row_of(project, member('owner'))}shares": 5}
    assert (project.send(changes).status_code, node.send(cpus=8).status_code) == (302, 302)
    assert (m.Project.objects.get().description, m.Allocation.objects.get().core_hours) == (
        "Seas",
        5070,
    )
    assert (member("owner").max_cores, member("owner").shares) == (2, 5)
    assert Node.objects.values_list("drained", "comment", "cpus").get() == (True, "fan", 8)
    assert list(LogEntry.objects.latest("id").changes) == ["cpus"]


def test_a_conflict_in_a_long_text_shows_where_the_two_differ(as_):
    head, long = "#!/bin/sh\n" + "module load tides\n" * 30, "run " + "x" * 300
    row = m.Template.objects.create(owner=user("owner"), name="t", script=f"{head}{long} 1\nend\n")
    form = form_with(as_("owner").get(f"/templates/{row.pk}/edit/"), "script")
    m.Template.objects.update(script=f"{head}{long} 2\nend\necho <b>\n")
    text = form.send(script=f"{head}{long} 3\nend\n".replace("\n", "\r\n")).text
    assert re.search("At line 32 it has “…x+ 2” where you have “…x+ 3”", text)
    assert "At line 34 it has “echo &lt;b&gt;” where you have nothing" in text


def test_a_conflict_saves_nothing_keeps_what_was_typed_and_can_be_overruled(as_):
    form = opened(as_("boss"), m.Project.objects.get())
    m.Allocation.objects.update(core_hours=6000, gpu_hours=3)
    answer = form.send({"allocations-0-core_hours": 4000, "description": "Seas"})
    assert f"{CONFLICT}, and is now “6000”" in answer.text
    assert m.Project.objects.get().description == ""
    assert form_with(answer, "_save").send().status_code == 302
    assert m.Allocation.objects.values_list("core_hours", "gpu_hours").get() == (4000, 3)
    assert m.Project.objects.get().description == "Seas"


def test_a_form_shown_again_for_an_error_is_not_stale_either(as_):
    form = opened(as_("boss"), queue("cpu"))
    apply(queues=[{"name": "cpu", "priority": 7}])
    again = form_with(form.send(max_walltime_seconds="soon", urgent="on"), "_save")
    apply(queues=[{"name": "cpu", "started": False}])
    again.send(max_walltime_seconds="01:00:00")
    cpu = queue("cpu")
    assert (cpu.priority, cpu.started, cpu.urgent, cpu.max_walltime_seconds) == (
        7,
        False,
        True,
        3600,
    )


def test_lists_of_rows_are_merged_but_never_emptied_by_two_halves(as_):
    client, keys = as_("boss"), dict(User.objects.values_list("username", "pk"))
    apply(queues=[{"name": "cpu", "users": ["owner", "lead"]}])
    form = opened(client, queue("cpu"))
    apply(queues=[{"name": "cpu", "users": ["owner", "outsider"]}])
    form.send(users=[keys["lead"], keys["boss"]])
    assert {str(each) for each in queue("cpu").users.all()} == {"outsider", "boss"}
    form = opened(client, queue("cpu"))
    apply(queues=[{"name": "cpu", "users": ["boss"]}])
    assert f"{CONFLICT}, and is now “boss”" in form.send(users=[keys["outsider"]]).text


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 12))]
)
def test_rows_that_are_added_changed_and_deleted_on_both_sides(as_, seed):
    chance, ocean, names = random.Random(seed), m.Project.objects.get(), [f"u{n}" for n in range(4)]
    apply(projects=[{"name": "ocean", "members": names}])
    form = opened(as_("boss"), ocean)
    changes, wanted, has_conflict = {}, {"owner": (1, None), "lead": (1, None)}, False
    for name in names:
        prefix, rows = row_of(form, member(name)), m.Membership.objects.filter(user__username=name)
        mine = chance.choice(["", "shares", "DELETE"])
        theirs = chance.choice(["", "shares", "max_cores", "DELETE"])
        changes |= {prefix + mine: "on" if mine == "DELETE" else 5} if mine else {}
        _ = rows.delete() if theirs == "DELETE" else theirs and rows.update(**{theirs: 3})
        has_conflict |= mine == "shares" and theirs in ("shares", "DELETE")
        if mine == "shares" or "DELETE" not in (mine, theirs):
            shares = 5 if mine else 3 if theirs == "shares" else 1
            wanted[name] = (shares, 3 if theirs == "max_cores" else None)
    apply(projects=[{"name": "ocean", "members": ["outsider"]}])
    changes |= {"memberships-TOTAL_FORMS": 7, "memberships-6-user": user("boss").pk}
    answer = form.send(changes | {"memberships-6-shares": 2})
    assert answer.status_code == (200 if has_conflict else 302)
    if has_conflict:
        assert "after you opened the page" in answer.text
        assert form_with(answer, "_save").send().status_code == 302
    found = {str(each.user): (each.shares, each.max_cores) for each in ocean.memberships.all()}
    assert found == wanted | {"outsider": (1, None), "boss": (2, None)}


def test_a_saved_form_that_is_changed_after_back_saves_just_that_change(as_):
    form = opened(as_("boss"), m.Project.objects.get())
    form.data |= {"allocations-TOTAL_FORMS": 2, "allocations-1-core_hours": 9}
    form.data |= {"allocations-1-starts_on": "2999-01-01"}
    for shares in (4, 5, 4, 1):
        assert form.send(shares=shares).status_code == 302
        assert (m.Project.objects.get().shares, m.Allocation.objects.count()) == (shares, 2)
    assert "You have saved this row already" in form.send({"allocations-1-core_hours": 8}).text


def test_the_portals_own_forms_save_only_what_was_changed(as_):
    client, terms = as_("lead"), m.Membership.objects.filter(user__username="lead")
    form = form_with(client.get("/projects/ocean/members/"), "shares")
    terms.update(max_cores=2)
    form.send(shares=3)
    assert terms.values_list("shares", "max_cores").get() == (3, 2)
    assert CONFLICT in form.send(shares=3, max_cores=9).text

    form = form_with(client.get("/profile/"), "mail_to")
    m.Preferences.objects.create(user=user("lead"), time_zone="UTC", mail_events="a")
    form.send(mail_to="a@example.org", mail_events=["e"])
    stored = m.Preferences.objects.values_list("time_zone", "mail_events", "mail_to").get()
    assert stored == ("UTC", "ae", "a@example.org")

    address = client.post("/templates/new/", {"name": "t", "script": "a\nb\n"}).url
    form = form_with(client.get(f"{address}edit/"), "script")
    m.Template.objects.update(script="new\n", arguments=["a b"])
    form.send(name="u")
    assert m.Template.objects.values_list("name", "script", "arguments").get() == (
        "u",
        "new\n",
        ["a b"],
    )
    assert CONFLICT in form.send(name="u", script="mine").text
    m.Template.objects.all().delete()
    form_with(form.send(script="mine"), "script").send()
    assert m.Template.objects.get().script == "mine"


def test_a_what_if_sent_without_scripts_tries_only_what_was_changed(as_):
    form = form_with(as_("boss").get("/admin/what-if/"), "project:ocean:shares")
    apply(queues=[{"name": "cpu", "priority": 7, "max_walltime": "01:00:00"}])
    form.send({"project:ocean:shares": 2})
    assert [change["setting"] for change in m.Replay.objects.get().changes] == ["shares"]
    m.Replay.objects.all().delete()
    form.send({"project:ocean:shares": 2, "site::backfill_depth": 0})  # After Back.
    assert len(m.Replay.objects.get().changes) == 2


def _correction():
    keys = {"project": m.Project.objects.get().pk, "user": user("owner").pk}
    return keys | {"reason": "Lost", "core_hours": 2}


MAKERS = {
    "correction": ("boss", "/admin/scheduling/charge/add/", m.Charge, "reason", _correction),
    "announcement": ("boss", "/admin/scheduling/announcement/add/", m.Announcement, "title", dict),
    "popup": (
        "boss",
        "/admin/scheduling/announcement/add/?_popup=1",
        m.Announcement,
        "title",
        dict,
    ),
    "reservation": (
        *("boss", "/admin/scheduling/reservation/add/", m.Reservation, "name"),
        _reservation,
    ),
    "template": ("owner", "/templates/new/", m.Template, "name", dict),
    "token": ("owner", "/profile/", m.Token, "name", lambda: {"new_token": ""}),
    "job": ("owner", "/jobs/new/", m.Job, "name", dict),
    "request": (
        *("lead", "/projects/ocean/allocations/", m.AllocationRequest, "justification"),
        lambda: {"core_hours": 5},
    ),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_form_that_is_sent_twice_acts_once(as_, kind):
    name, address, model, field, more = MAKERS[kind]
    client = as_(name)

    def fresh():
        form = form_with(client.get(address), field)
        form.data |= more() | {field: "first"}
        return form

    form = fresh()
    first = form.send()
    drop_the_answer(form.client)
    second = form.send()
    assert model.objects.count() == 1
    assert (second.status_code, second.get("Location")) == (
        first.status_code,
        first.get("Location"),
    )
    assert second.text == first.text
    time_passes(days=30)
    retention.Pruner().work()
    assert "You had sent this already" in client.get(form.send().url).text
    assert model.objects.count() == 1
    if kind in ("reservation", "request"):  # They refuse a twin in any case.
        model.objects.all().delete()
    count = model.objects.count()
    fresh().send()
    form.send({field: "second", "core_hours": 6})
    assert model.objects.count() == count + 2
    plain = {field: "third", "core_hours": 7, "form_id": None, "key": None}
    assert form.send(plain).status_code == first.status_code
    assert model.objects.count() == count + 3


def test_the_repeat_of_a_double_click_brings_the_first_message(as_):
    form = form_with((client := as_("owner")).get("/templates/new/"), "script")
    form.send(name="t")
    drop_the_answer(client)
    assert client.get(form.send(name="t").url).text.count("The template is saved") == 1


def test_a_repeat_whose_first_answer_was_seen_claims_no_success_however_soon_it_comes(as_):
    form = form_with((client := as_("lead")).get("/projects/ocean/members/"), "user")
    assert "Added outsider" in client.get(form.send(user="outsider").url).text
    member("outsider").delete()
    m.SentForm.objects.update(sent_at=timezone.now() + timedelta(hours=1))
    text = client.get(form.send(user="outsider").url).text
    assert "You had sent this already" in text and "Added outsider" not in text


def test_a_tokens_secret_is_shown_again_only_to_its_maker_and_is_not_stored(as_):
    form = form_with(as_("owner").get("/profile/"), "new_token")
    secret = form.send(name="ci", new_token="").context["secret"]
    m.SentForm.objects.update(sent_at=timezone.now() + timedelta(hours=1))
    reloaded = form.client.get(form.send(name="ci", new_token="").url).text
    assert "You had sent this already" in reloaded and secret not in reloaded
    drop_the_answer(form.client)
    again = form.send(name="ci", new_token="")
    assert secret in again.text and "no-store" in again["Cache-Control"]
    stored = str(list(m.SentForm.objects.values()))
    assert secret not in stored and form.data["form_id"][0] not in stored
    as_("lead")
    assert secret not in form.send(name="ci", new_token="").text


def test_an_import_that_is_confirmed_twice_shows_its_report_twice(as_):
    upload = form_with(as_("boss").get("/admin/import/"), "kind")
    preview = upload.send(kind="users", files=SimpleUploadedFile("a.csv", b"name\nnewcomer\n"))
    form = form_with(preview, "token")
    first = form.send()
    drop_the_answer(form.client)
    second = form.send()
    assert first.context["report"].is_applied and second.text == first.text


def test_a_form_that_was_refused_can_act_later(as_):
    form = form_with((client := as_("lead")).get("/projects/ocean/members/"), "user")
    assert "Nobody was added" in form.send(user="late").text
    apply(users=[{"name": "late"}])
    client.logout()
    assert form.send(user="late").url.startswith("/login/")
    as_("lead")
    form.send(user="late")
    leaving = form_with(client.get("/projects/ocean/members/"), "remove")
    leaving.send(remove="")
    m.Membership.objects.filter(pk=member("late").pk).update(lead=True)
    leaving.send(remove="")
    assert not m.Membership.objects.filter(user__username="lead").exists()


def test_an_old_button_that_is_sent_again_does_not_undo_what_came_after(as_):
    job, client = submit(as_), as_("owner")
    hold = next(form for form in forms_of(client.get(job.get_absolute_url())) if "key" in form.data)
    hold.action += "hold/"
    hold.send()
    client.post(f"/jobs/{job.id}/release/")
    hold.send()
    assert m.Job.objects.get().state == "queued"


def test_a_repeat_of_a_form_that_never_got_its_answer_does_not_act(as_):
    form = form_with(as_("owner").get("/templates/new/"), "script")
    form.send(name="t")
    m.SentForm.objects.update(location=None)
    time_passes(minutes=5)
    assert (form.send(name="t").status_code, m.Template.objects.count()) == (409, 1)


def test_a_confirmed_action_spares_older_jobs_that_have_come_to_match_its_filter(as_):
    first, second = submit(as_), submit(as_)
    (client := as_("boss")).post(f"/jobs/{second.id}/hold/")
    form = form_with(client.get(url(m.Job, "changelist") + "?state=held"), "action")
    question = form.send(action="cancel", select_across=1, _selected_action=second.id, index=0)
    client.post(f"/jobs/{first.id}/hold/")
    form_with(question, "confirmed").send()
    assert [job.state for job in m.Job.objects.order_by("id")] == ["held", "cancelled"]


def test_a_form_may_have_as_many_fields_as_a_large_site_has_nodes(as_):
    form = opened(as_("boss"), m.Project.objects.get())
    assert form.send({f"field-{n}": "" for n in range(16_000)}, shares=2).status_code == 302
