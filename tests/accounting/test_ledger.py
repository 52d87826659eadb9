"""A project's ledger gives the same figures, however it is read."""

import csv
import io
import random
import re
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.contrib.auth.models import User
from django.urls import reverse
from django.utils import timezone

from scheduling.accounting import balances, days, fair_share, reports
from scheduling.config import cluster_config
from scheduling.models import Allocation, Charge, Project, Token
from scheduling.sitefile import applying, schema
from tests.support.history import command, ran, submitted

ZONE = "Europe/Zagreb"  # Its clocks went back on 27 October 2024.


@pytest.fixture
def api(as_, client):
    def call(path, user="lead", body=None):
        headers = {"Authorization": f"Bearer {Token.issue(User.objects.get(username=user))}"}
        send, url = client.get if body is None else client.post, f"/api/v1/projects/{path}"
        return send(url, body, content_type="application/json", headers=headers)

    return call


def table(answer):
    return list(csv.DictReader(io.StringIO(answer.getvalue().decode("utf-8-sig"), newline="")))


def random_history(dice):
    """For each run: its job, user, local start, cores, seconds and pause."""
    runs = []
    for _ in range(25):
        user, cores, tasks = (
            dice.choice(("owner", "lead")),
            dice.randint(1, 4),
            dice.choice((1, 1, 3)),
        )
        day = datetime(2024, 10, dice.choice((26, 27, 31, 31)), 21, tzinfo=UTC)
        moment = day + timedelta(seconds=dice.randrange(6 * 3600))
        job = submitted(user, f"-c {cores}" + f" -a 1-{tasks}" * (tasks > 1), moment)
        for _ in range(tasks):
            for cause in (*dice.choice(((), (), ("requeue",), ("requeue", "requeue"))), ""):
                moment += timedelta(seconds=dice.randrange(2000))
                seconds, paused = dice.uniform(0, 9000), dice.choice((0, 0, 4000))
                ran(job, moment, seconds, paused=paused, cause=cause)
                start = moment.astimezone(ZoneInfo(ZONE))
                runs.append((job, user, start, cores, seconds, paused))
                moment += timedelta(seconds=seconds + paused)
    return runs


def test_page_csv_api_qacct_and_sacct_agree_to_the_second(as_, api, settings, monkeypatch):
    settings.TIME_ZONE = ZONE
    monkeypatch.setattr(reports, "JOBS_PER_QUERY", 7)
    runs = random_history(random.Random(8))
    as_("lead").post("/profile/", {"time_zone": "Pacific/Auckland"})  # The ledger keeps the site's.
    printed = command("lead", "sacct -nPXD -a -A ocean -S 2024-01-01 -o Start,CPUTimeRAW", ZONE)
    of_sacct = [line.split("|") for line in printed.split()]
    for first, last in (
        ("10-01", "12-30"),
        ("10-01", "10-31"),
        ("11-01", "11-30"),
        ("10-27", "10-27"),
    ):
        after = datetime.fromisoformat(f"2024-{last}") + timedelta(days=1)
        edges = (datetime.fromisoformat(f"2024-{first}"), after)
        edges = [edge.replace(tzinfo=ZoneInfo(ZONE)).timestamp() for edge in edges]
        by_job, begun = Counter(), 0
        for job, user, start, cores, seconds, paused in runs:
            parts = [
                min(max((edge - start.timestamp()) / (seconds + paused), 0), 1) for edge in edges
            ]
            by_job[job, user] += cores * (
                round(int(seconds) * parts[1]) - round(int(seconds) * parts[0])
            )
            begun += cores * int(seconds) * (first <= f"{start:%m-%d}" <= last)
        total, query = by_job.total(), f"?since=2024-{first}&until=2024-{last}"
        page = as_("lead").get(f"/projects/ocean/{query}").text
        rows = table(as_("lead").get(f"/projects/ocean/usage.csv{query}"))
        period = f"-b 2024{first.replace('-', '')}0000 -e {after:%Y%m%d}0000"
        by_slots = command("lead", f"qacct -P ocean -slots {period}", ZONE).splitlines()[2:]
        assert total > 0
        assert {
            "page": int(re.search(r'id="total" title="(\d+)', page)[1]),
            "csv": sum(int(row["core_seconds"]) for row in rows),
            "api": api(f"ocean/usage/{query}").json()["total"]["core_seconds"],
            "ledger": sum(
                e["core_seconds"] for e in api(f"ocean/ledger/{query}&limit=1000").json()
            ),
            "qacct": sum(int(line.split()[1]) * int(line.split()[2]) for line in by_slots),
            "sacct": sum(int(n) for start, n in of_sacct if first <= start[5:10] <= last),
        } == dict.fromkeys(("page", "csv", "api", "ledger"), total) | {
            "qacct": begun,
            "sacct": begun,
        }
        assert begun == total or (first, last) != ("10-01", "12-30")
        assert (
            f"{total:,} core-seconds" in as_("lead").get(f"/projects/ocean/statement/{query}").text
        )
        assert [((int(r["job"]), r["user"]), int(r["core_seconds"])) for r in rows] == [
            *(+by_job).items()
        ]


def test_every_figure_opens_onto_the_entries_behind_it(as_):
    random_history(random.Random(9))
    client = as_("lead")
    page = client.get("/projects/ocean/").text
    links = re.findall(r'href="([^"]*ledger/[^"]*)"[^>]* title="(\d+) core-seconds', page)
    assert len(links) == 6  # The total, two months, two members and a queue.
    for link, seconds in links:
        behind = client.get(link.replace("&amp;", "&")).text
        assert sum(map(int, re.findall(r'title="(\d+) core-seconds', behind))) == int(seconds)
    for link, count in re.findall(r'href="([^"]*wait=\w+)">(\d+)', page):
        assert client.get(link).text.count(" core-seconds") == int(count)


def test_what_is_used_reserved_and_left_and_when_it_runs_out(as_, api):
    now, today = timezone.now(), days.today()
    ran(
        submitted("owner", "-J idle -c 4", then := now - timedelta(days=9)),
        then,
        200 * 3600,
        busy=0.25,
    )
    ran(submitted("lead", "-c 2 -t 100:00:00", now), now, None)
    runs_out = today + timedelta(days=(5000 - 800) // 80)
    assert api("ocean/", "owner").json()["cores"] == {
        **{"allocated": 5000 * 3600, "used": 800 * 3600, "set_aside": 200 * 3600},
        **{"left": 4000 * 3600, "runs_out_on": str(runs_out)},
    }
    page = as_("lead").get("/projects/ocean/").text
    assert f"run out on {runs_out:%b} {runs_out.day}, {runs_out.year}" in page
    assert re.search(r"1 idle</a>.*>600<.*>75%<", page)
    Allocation.objects.update(ends_on=today + timedelta(days=5))
    assert "last until the allocation ends" in as_("lead").get("/projects/ocean/").text
    applying.apply(schema.SiteFile.model_validate({"projects": [{"name": "ice", "shares": 3}]}))
    share = api("ocean/").json()["fair_share"]
    assert (share["target"], share["used"], share["place"]) == (0.25, 1, 2)
    assert (
        "more than its share. When jobs must wait, the jobs of another project go"
        in share["meaning"]
    )


def test_members_see_totals_and_their_own_and_leads_no_other_project(as_, api):
    then = timezone.now() - timedelta(days=1)
    for user in ("owner", "lead"):
        ran(submitted(user, f"-J of-{user}", then), then, 3600, busy=0.5)
    applying.apply(schema.SiteFile.model_validate({"projects": [{"name": "ice"}]}))
    member = as_("owner")
    assert 'title="7200 core-seconds"' in member.get("/projects/ocean/").text
    for path in ("", "ledger/", "statement/", "usage.csv"):
        text = as_("owner").get(f"/projects/ocean/{path}").getvalue().decode()
        assert "of-lead" not in text and "<td>lead</td>" not in text
        assert as_("owner").get(f"/projects/ocean/{path}?user=lead").status_code == 403
        assert as_("outsider").get(f"/projects/ocean/{path}").status_code == 403
        assert as_("lead").get(f"/projects/ice/{path}").status_code == 403
    assert list(api("ocean/usage/", "owner").json()["by_user"]) == ["owner"]
    for path in ("", "usage/", "usage.csv", "ledger/"):
        assert api(f"ice/{path}").status_code == 403
    assert [project["name"] for project in api("").json()] == ["ocean"]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-2", "@SUM(A1)"])
def test_a_cell_never_becomes_a_formula(as_, name):
    ran(submitted("owner", f"--job-name='{name}'", timezone.now()), timezone.now(), 1)
    [row] = table(as_("lead").get("/projects/ocean/usage.csv"))
    assert row["name"] == f"'{name}"


def test_a_period_that_makes_no_sense_is_named(as_):
    client, query = as_("lead"), "?since=2025-02-01&until=2025-01-01"
    assert "ends before it begins" in client.get(f"/projects/ocean/{query}").text
    assert client.get(f"/projects/ocean/usage.csv{query}").status_code == 400
    assert client.get("/projects/ocean/ledger/?until=9999-12-31&page=x").status_code == 200


def test_refunds_and_corrections_are_new_entries_with_a_reason(as_, api):
    then = timezone.now() - timedelta(days=3)
    ran(job := submitted("owner", "-c 2", then), then, 3600)
    original, refund = Charge.objects.values().get(), {"job": job, "reason": "=a faulty node"}
    assert api("ocean/ledger/", "lead", refund).status_code == 403
    assert api("ocean/ledger/", "boss", refund).json()[0]["core_seconds"] == -7200
    assert api("ocean/ledger/", "boss", refund).status_code == 409
    usage = fair_share.load(cluster_config.current(), (), (), timezone.now()).usage
    assert (sum(usage.values()), balances.by_project(days.today())["ocean"][0]) == (0, 5000 * 3600)

    admin, url = as_("boss"), reverse("admin:scheduling_charge_add")
    form = {"project": Project.objects.get().pk, "user": original["user_id"], "core_hours": "1.5"}
    assert "required" in admin.post(url, form).text
    assert "no charge to give back" in admin.post(url, {"refund": job, "reason": "again"}).text
    assert admin.post(url, form | {"reason": "Ran outside the queue"}).status_code == 302
    for change in ("change", "delete"):
        address = reverse(f"admin:scheduling_charge_{change}", args=[original["id"]])
        assert admin.post(address, {"post": "yes", "core_seconds": 1}).status_code == 403
    assert (Charge.objects.count(), Charge.objects.values().first()) == (3, original)
    rows = table(as_("lead").get("/projects/ocean/usage.csv"))
    assert [(row["job"], row["core_seconds"], row["note"]) for row in rows] == [
        *((str(job), "0", "'=a faulty node"), ("", "5400", "Ran outside the queue"))
    ]
    assert "Ran outside the queue" in as_("lead").get("/projects/ocean/statement/").text


def test_refunding_an_entry_of_an_earlier_release_takes_back_its_fair_share_usage(api):
    then = timezone.now() - timedelta(days=3)
    ran(job := submitted("owner", "-c 2", then), then, 600)
    Charge.objects.update(weight=None)  # Earlier releases kept weights only in the daily sums.
    assert api("ocean/ledger/", "boss", {"job": job, "reason": "a faulty node"}).status_code < 300
    usage = fair_share.load(cluster_config.current(), (), (), timezone.now()).usage
    assert sum(usage.values()) == pytest.approx(0, abs=0.01)
