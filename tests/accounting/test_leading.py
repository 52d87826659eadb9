"""What leads do: members, caps and requests for hours. No loop runs; the planner is asked."""

import tomllib
from datetime import date, timedelta

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from scheduling import planner_input
from scheduling.accounting import allocation_alerts, balances, corrections, days, requests
from scheduling.config import cluster_config
from scheduling.core.errors import RequestError
from scheduling.loop.accounting_cache import AccountingCache
from scheduling.models import (
    Allocation,
    AllocationRequest,
    Job,
    Limit,
    Mail,
    Membership,
    Profile,
    Project,
    Token,
)
from scheduling.planner.backlog import Backlog, PendingJob
from scheduling.planner.forecast import forecast
from scheduling.planner.plan import plan
from scheduling.planner.search import Snapshot
from scheduling.sitefile import applying, exporting, schema
from tests.support.clock import frozen_at
from tests.support.history import ran, submitted

API, JSON = "/api/v1/projects/ocean", {"content_type": "application/json"}


@pytest.fixture
def as_(as_):
    """Signed in to the API as well."""

    def with_token(name):
        client = as_(name)
        client.defaults["HTTP_AUTHORIZATION"] = f"Bearer {Token.issue(user(name))}"
        return client

    return with_token


def configure(**sections):
    return applying.apply(schema.SiteFile.model_validate(sections))


def user(name):
    return User.objects.get(username=name)


def member(name, project="ocean"):
    return Membership.objects.get(user__username=name, project__name=project)


def job(options, owner="owner"):
    return submitted(owner, options, timezone.now())


def outcome():
    """The queued jobs that start, and the reason of each before any has."""
    config, now, accounting = cluster_config.current(), timezone.now(), AccountingCache()
    backlog = Backlog(config.cluster)
    for each in Job.objects.filter(state="queued"):
        backlog.put(
            job_class := planner_input.to_job_class(each, config), PendingJob(each.id, each.id, 1)
        )
        accounting.owners.add(job_class.owner)
    accounting.refresh_budgets(now)
    resource_map = planner_input.to_resource_map(planner_input.open_attempts(), config, now)
    up = {host.id: {} for host in config.cluster.hosts}
    snapshot, stamp = (
        Snapshot(resource_map, up, accounting.budgets()),
        int(now.timestamp()),
    )
    reasons = forecast(snapshot, backlog, stamp).reasons
    texts = {
        n: reasons[class_queue.job_class].text for n, (class_queue, _) in backlog.by_job.items()
    }
    return [start.job for start in plan(snapshot, backlog, stamp).starts], texts


def mailed():
    found = [(m.recipients[0].partition("@")[0], m.subject) for m in Mail.objects.order_by("id")]
    Mail.objects.all().delete()
    return found


def spend(cores, gpus=0):
    project, signed = Project.objects.get(name="ocean"), {"reason": "x", "author": user("boss")}
    corrections.correct(project, user("owner"), cores * 3600, gpus * 3600, **signed)


def test_a_cap_on_cores_holds_beside_an_admins_limit(as_):
    address = f"{API}/members/{member('owner').pk}/"
    assert as_("lead").patch(address, {"max_cores": 2}, **JSON).json()["max_cores"] == 2
    with pytest.raises(
        RequestError, match="alone is over the lead's cap of 2 cores for the user owner"
    ):
        job("-c 3")
    first, second, third, others = job("-c 1"), job("-c 1"), job("-c 1"), job("-c 1", "lead")
    assert outcome()[0] == [first, second, others]
    for each in (first, second):
        ran(each, timezone.now(), None)
    assert "pass the lead's cap of 2 cores" in outcome()[1][third]

    configure(limits=[{"name": "owner", "user": "owner", "project": "ocean", "cores": 2}])
    limits = list(Limit.objects.values())
    for cap in (100, None):
        as_("lead").patch(address, {"max_cores": cap}, **JSON)
        assert "pass the limit of 2 cores" in outcome()[1][third]
    assert list(Limit.objects.values()) == limits


def test_a_cap_on_hours_counts_the_current_period_and_the_reserved_charge(as_):
    today, now = days.today(), timezone.now()
    Allocation.objects.update(starts_on=today - timedelta(days=5))
    ran(job("-c 4 -t 10:00:00"), now - timedelta(days=9), 36000)
    ran(job("-c 4 -t 1:00:00"), now - timedelta(days=2), 3600)
    configure(projects=[{"name": "ocean", "member_core_hours": {"owner": 10}}])
    assert as_("lead").get(f"{API}/members/").json()[-1]["core_seconds"] == 4 * 3600
    with pytest.raises(RequestError, match="needs 11 core-hours, over the lead's cap of 10"):
        job("-t 11:00:00")
    big, fits, later, last = (job(f"-t {hours}:00:00") for hours in (7, 4, 3, 2))
    assert outcome()[0] == [fits, last]
    ran(fits, now, None)
    starts, reasons = outcome()
    assert starts == [last]
    assert reasons[big].endswith("of 10 for the user owner in the project ocean has too few left")
    assert reasons[later].endswith("is set aside for other jobs")


def test_caps_go_through_the_site_file(as_):
    caps = {"member_cores": {"owner": 0}, "member_core_hours": {"lead": 7}}
    configure(projects=[{"name": "ocean", **caps}])
    exported = tomllib.loads(text := exporting.export())
    assert caps.items() <= exported["projects"][0].items()
    Membership.objects.all().delete()
    configure(**exported)
    assert exporting.export() == text


def test_a_removed_members_jobs_run_on_or_wait(as_):
    running, waiting, admins = job("-c 1"), job("-c 1"), job("-A ocean", "boss")
    ran(running, timezone.now(), None)
    as_("lead").post(f"/projects/ocean/members/{member('owner').pk}/", {"remove": ""})
    starts, reasons = outcome()
    assert (starts, Job.objects.get(id=running).state) == ([admins], "running")
    assert reasons[waiting] == "Its owner is no longer a member of the project ocean"
    with pytest.raises(RequestError, match="no project"):
        job("-A ocean")
    for name, status in (("Owner", 400), ("own", 400), ("owner", 201), ("owner", 409)):
        assert as_("lead").post(f"{API}/members/", {"user": name}, **JSON).status_code == status
    assert outcome()[0] == [waiting, admins]


def test_the_last_lead_stays(as_):
    configure(projects=[{"name": "ocean", "leads": ["gone"]}])
    configure(users=[{"name": "gone", "active": False}])
    address = f"{API}/members/{member('lead').pk}/"
    assert [as_(name).delete(address).status_code for name in ("lead", "boss")] == [409, 409]
    configure(users=[{"name": "gone", "active": True}])
    assert as_("lead").delete(address).status_code == 204


def answer(as_, asked, **fields):
    address = f"/admin/scheduling/allocationrequest/{asked['id']}/change/"
    return as_("boss").post(address, fields, follow=True).text


def test_a_request_is_answered_once(as_):
    def ask(**fields):
        return as_("lead").post(f"{API}/requests/", {"justification": "Tides", **fields}, **JSON)

    own = Allocation.objects.get()
    asked = ask(core_hours=1000, enlarges=own.pk).json()
    assert ask(core_hours=1000, enlarges=own.pk).status_code == 409
    assert mailed() == [("boss", "ocean asks for 1,000 core-hours")]
    assert "needs a note" in answer(as_, asked, answer="refuse")
    assert "no limit on GPU-hours" in answer(as_, asked, answer="approve", gpus=5)
    stale = AllocationRequest.objects.get()
    answer(as_, asked, answer="approve", cores=600, remark="For now")
    assert "approved the request already" in answer(as_, asked, answer="approve", cores=9)
    with pytest.raises(RequestError, match="already"):
        requests.approve(stale, user("boss"), 9, 0)
    assert as_("lead").post(f"{API}/requests/{asked['id']}/withdraw/").status_code == 409
    assert Allocation.objects.get().core_hours == 5600
    assert all(words in Mail.objects.get().body for words in ("granted 600 core-hours", "For now"))
    assert mailed() == [("lead", "ocean: the request for 1,000 core-hours is approved")]

    answer(as_, ask(core_hours=1).json(), answer="refuse", remark="Not this year")
    assert mailed()[-1] == ("lead", "ocean: the request for 1 core-hour is refused")
    as_("lead").post(
        f"/projects/ocean/requests/{(asked := ask(core_hours=2).json())['id']}/withdraw/"
    )
    assert "withdrawn the request already" in answer(as_, asked, answer="approve", cores=2)
    assert "Not this year" in as_("lead").get("/projects/ocean/allocations/").text

    # A new allocation must not lift the limit on GPUs.
    Allocation.objects.update(gpu_hours=10)
    answer(as_, ask(core_hours=5, ends_on="2999-01-01").json(), answer="approve", cores=5)
    assert balances.by_project(days.today())["ocean"] == (5605 * 3600, 10 * 3600)
    for wrong in (
        {},
        {"core_hours": 10**30},
        {"core_hours": 1, "justification": " "},
        {"core_hours": 1, "justification": "a\0"},
        {"core_hours": 1, "ends_on": "2001-01-01"},
        {"core_hours": 1, "starts_on": "2999-01-02", "ends_on": "2999-01-01"},
    ):
        assert ask(**wrong).status_code == 400, wrong


def test_an_older_site_file_does_not_undo_what_was_granted(as_):
    def hours():
        return list(Allocation.objects.values_list("core_hours", "gpu_hours"))

    def file(core_hours, gpu_hours=10):
        dated = {"core_hours": 7, "gpu_hours": gpu_hours, "ends_on": date(2999, 1, 1)}
        return [{"name": "ocean", "core_hours": core_hours, "allocations": [dated]}]

    assert configure(projects=file(4000)) == []
    ocean, own = Project.objects.get(name="ocean"), Allocation.objects.first()
    asked = requests.ask(ocean, user("lead"), "Tides", core_hours=600, enlarges=own.pk)
    requests.approve(asked, user("boss"), 600, 0)
    asked = requests.ask(ocean, user("lead"), "Waves", gpu_hours=5, ends_on=date(2999, 1, 1))
    requests.approve(asked, user("boss"), 0, 5)
    cores, gpus = configure(projects=file(4000))
    assert cores.startswith("ocean keeps 4,600 core-hours, not the file's 4,000, since boss")
    assert gpus.startswith("ocean keeps 15 GPU-hours")
    assert configure(**tomllib.loads(exporting.export())) == []
    assert hours() == [(4600, None), (7, 15)]
    assert (configure(projects=file(9000, 20)), hours()) == ([], [(9000, None), (7, 20)])


def test_leads_are_warned_once_and_again_after_an_enlargement(as_):
    def warnings():
        allocation_alerts.send_due()
        allocation_alerts.send_due()
        found = mailed()
        assert {name for name, _ in found} <= {"lead"}
        return [subject.removeprefix("ocean: ") for _, subject in found]

    last = days.today() + timedelta(days=15)
    Allocation.objects.update(core_hours=100, gpu_hours=10, ends_on=last)
    spend(79, 7)
    assert warnings() == []
    spend(1)
    assert warnings() == ["80% of its core-hours are used"]
    spend(20, 3)
    assert warnings() == ["100% of its core-hours are used", "100% of its GPU-hours are used"]
    spend(-10)
    assert warnings() == []
    Allocation.objects.update(core_hours=200)
    assert warnings() == []
    spend(70)
    assert warnings() == ["80% of its core-hours are used"]
    with frozen_at(timezone.now() + timedelta(days=2)):
        assert warnings() == [f"an allocation expires on {last}"]
    with frozen_at(timezone.now() + timedelta(days=20)):
        assert warnings() == []


def test_a_lead_reaches_no_other_project_staff_right_or_unix_account(as_):
    ice = {"name": "ice", "core_hours": 9, "leads": ["rival"], "members": ["lead", "skater"]}
    configure(projects=[ice], users=[{"name": "unbound", "account": ""}])
    ice, theirs = Project.objects.get(name="ice"), member("skater", "ice").pk
    asked, hours = requests.ask(ice, user("rival"), "Floes", core_hours=1), ice.allocations.get().pk

    def guarded():
        rows = (User.objects.values("username", "is_staff", "is_superuser", "groups"),)
        rows += (Profile.objects.values(), Project.objects.values(), Allocation.objects.values())
        rows += (ice.memberships.values(), ice.requests.values(), Limit.objects.values())
        rows += (Membership.objects.filter(lead=True).values(),)
        return [list(each.order_by("pk")) for each in rows]

    before, client = guarded(), as_("lead")
    forged = {"user": "unbound", "shares": 5, "core_hours": 3, "justification": "x", "lead": True}
    forged |= {"project": ice.pk, "project_id": ice.pk, "id": theirs, "account": "root"}
    forged |= {"is_staff": True, "is_superuser": True, "state": "approved", "answer": "approve"}

    def statuses(path):
        sent = (getattr(client, m) for m in ("post", "patch", "delete"))
        found = {send(f"/api/v1/projects/{path}", forged, **JSON).status_code for send in sent}
        for address in (f"/api/v1/projects/{path}", f"/projects/{path}"):
            found.add(client.get(address).status_code)
        for fields in (forged, forged | {"remove": ""}):
            found.add(client.post(f"/projects/{path}", fields).status_code)
        return found

    by_id = (f"members/{theirs}/", f"requests/{asked.pk}/withdraw/")
    for path in ("members/", "allocations/", "requests/", *by_id):
        assert statuses(f"ice/{path}") <= {403, 404, 405}, path
    for path in by_id:
        assert statuses(f"ocean/{path}") <= {404, 405}, path
    elsewhere = forged | {"enlarges": hours}
    assert client.post(f"{API}/requests/", elsewhere, **JSON).status_code == 400
    assert "valid choice" in client.post("/projects/ocean/allocations/", elsewhere).text
    for path in ("members/", "allocations/", "requests/"):
        statuses(f"ocean/{path}")
    statuses(f"ocean/members/{member('unbound').pk}/")
    own = AllocationRequest.objects.get(project__name="ocean")
    assert own.state == "pending"
    with pytest.raises(RequestError, match="only an admin"):
        requests.approve(own, user("lead"), 3, 0)
    client.post("/profile/", forged)
    client.patch("/api/v1/profile/", forged, **JSON)
    for path in (
        f"scheduling/allocationrequest/{own.pk}/change/",
        f"scheduling/project/{ice.pk}/change/",
        f"auth/user/{user('lead').pk}/change/",
    ):
        for sent in (client.get(f"/admin/{path}"), client.post(f"/admin/{path}", forged)):
            assert "login" in sent.url
    assert guarded() == before
