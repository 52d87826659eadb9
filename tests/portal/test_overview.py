"""The admins' overview, against sums made here. No loop runs."""

import html
import random
import re
from collections import Counter
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock
from zoneinfo import ZoneInfo

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from nodes.models import Node
from scheduling.accounting import daily_rollups
from scheduling.cluster import draining
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt, Charge, Event, Mail, RollupCursor, Token
from scheduling.reports import overview
from scheduling.sitefile import applying, schema
from tests.support import history
from tests.support.clock import frozen_at

ZONE = ZoneInfo("Europe/Berlin")
BEGIN = datetime(2025, 10, 23, tzinfo=UTC)  # The clocks go back on the 26th.


@pytest.fixture
def ask(as_, settings):
    settings.TIME_ZONE = ZONE.key
    headers = {"Authorization": f"Bearer {Token.issue(User.objects.get(username='boss'))}"}
    return lambda query="": as_("boss").get(f"/api/v1/overview/?{query}", headers=headers)


def test_time_counts_on_the_days_on_which_it_ran(ask, monkeypatch):
    monkeypatch.setattr(daily_rollups, "BATCH_SIZE", 4)
    chance, expected, waits, now = random.Random(1), Counter(), [], BEGIN + timedelta(days=7)
    for number in range(13):
        start = BEGIN + timedelta(hours=chance.randrange(96))
        cores, hours, wait = chance.randint(1, 4), chance.randint(1, 60), chance.randrange(9000)
        job = history.submitted("owner", f"-c {cores}", start - timedelta(seconds=wait))
        if number == 12:
            history.ran(job, start, None)
            hours = (now - start) // timedelta(hours=1)
        else:
            history.ran(job, start, hours * 3600)
            waits.append(wait)
        for hour in range(hours):
            expected[str((start + timedelta(hours=hour)).astimezone(ZONE).date())] += cores * 3600
        if number == 5:
            ask()  # What has been summed once is not summed again.
        if number == 10:
            monkeypatch.setattr(daily_rollups, "MAX_ENTRIES_PER_UPDATE", 3)
            before = RollupCursor.objects.get().entry
            daily_rollups.update_rollups()
            assert RollupCursor.objects.get().entry == before + 3
    with frozen_at(now):
        found, part = ask().json(), ask("since=2025-10-26&until=2025-10-26").json()
    used = {day["day"]: round(day["core_seconds"]) for day in found["days"] if day["core_seconds"]}
    assert used == expected
    assert part["total"]["utilisation"] == pytest.approx(expected["2025-10-26"] / (4 * 25 * 3600))
    assert found["days"][-1]["core_capacity_seconds"] == 4 * 3600
    [queue], [project] = found["queues"], found["projects"]
    assert (queue["started"], queue["mean_wait_seconds"]) == (12, sum(waits) / 12)
    assert (project["name"], project["core_seconds"]) == ("ocean", sum(expected.values()))


def test_failing_nodes_and_mail_and_their_links(ask, as_):
    names = ("sound", "flaky", "off", "sick", "serviced", "lossy")
    nodes = [{"name": name, "local": True, "cpus": 4, "mem": "8GB"} for name in names]
    applying.apply(schema.SiteFile.model_validate({"nodes": nodes}))
    start = timezone.now() - timedelta(hours=2)
    for node, causes in (("sound", [""] * 12 + ["signal"]), ("flaky", ["signal"] * 6)):
        job = history.submitted("owner", f"-w {node} -a 1-{len(causes)}", start)
        for cause in causes:
            history.ran(job, start, 60, cause=cause)
    history.ran(history.submitted("owner", "-w sound,lossy -N 2", start), start, 60, cause="lost")
    Attempt.objects.filter(cause="lost").update(node=Node.objects.get(name="sound"))
    Event.objects.filter(text__startswith="Lost").update(text="Lost on the node lossy: silent")
    Node.objects.exclude(name__in=("off", "serviced")).update(connected=True)
    NodeManager.drain(
        Mock(changed_nodes=set()), Node.objects.get(name="sick").pk, "its check failed"
    )
    draining.set_drained([Node.objects.get(name="serviced").pk], True, "New disks")
    Mail.objects.create(recipients=[], due_at=start, error="refused")
    Mail.objects.create(recipients=[], sent_at=start)

    found = ask().json()
    signs = ("down", "drained_by_fairway", "lost", "faults", "unusual")
    assert {n["name"]: [s for s in signs if n[s]] for n in found["failing_nodes"]} == {
        "off": ["down"],
        "sick": ["drained_by_fairway"],
        "lossy": ["lost"],
        "flaky": ["unusual"],
    }
    assert (found["mail"]["count"], found["mail"]["last_error"]) == (1, "refused")
    page = as_("boss").get("/admin/overview/").text.partition('class="admin-report"')[2]
    assert "100%, against 7% elsewhere" in page
    for link in {html.unescape(link) for link in re.findall(r'href="(/[^"]*)"', page)}:
        if "flaky" not in link and "sick" not in link:
            assert as_("boss").get(link).status_code == 200, link


@pytest.mark.parametrize(
    "query", ["since=x", "since=1971-01-01", "since=8000-01-01", "until=0001-01-01"]
)
def test_a_period_that_makes_no_sense(ask, as_, query):
    assert ask(query).status_code == 400
    assert "The last 30 days are shown" in as_("boss").get(f"/admin/overview/?{query}").text


def test_only_admins(as_):
    headers = {"Authorization": f"Bearer {Token.issue(User.objects.get(username='lead'))}"}
    User.objects.filter(username="lead").update(is_staff=True)
    for address in ("admin/overview", "admin/what-if", "api/v1/overview", "api/v1/replays"):
        assert as_("lead").get(f"/{address}/", headers=headers).status_code == 403


def test_a_visit_adds_up_few_entries_and_says_how_many_are_left(ask, as_, monkeypatch):
    monkeypatch.setattr(overview, "MAX_NEW_ENTRIES", 2)
    for _ in range(7):
        history.ran(history.submitted("owner", "-c 1", BEGIN), BEGIN, 60)
    RollupCursor.objects.create(pk=1, entry=Charge.objects.earliest("id").pk - 1)
    assert ask().json()["uncounted_entries"] == 5
    assert "About 3 ledger entries are still" in as_("boss").get("/admin/overview/").text
    daily_rollups.update_rollups()
    assert ask().json()["uncounted_entries"] == 0
