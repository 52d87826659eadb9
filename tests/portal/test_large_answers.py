"""Pages and API routes whose cost must not grow with what they leave out."""

import csv
import json
import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.test.utils import CaptureQueriesContext

from portal.api import paging, streaming
from portal.jobs import terminals
from portal.pages import timeline
from portal.pages.jobs import terminal
from portal.pages.projects import ledger, members
from scheduling.accounting import corrections, reports
from scheduling.admin import people
from scheduling.cluster.occupancy import Amounts, Booking, NodeUsage
from scheduling.models import Job, Membership, Project, jobs
from tests.portal.conftest import NOW
from tests.support import history
from tests.support.forms import form_with

EARLIER = NOW - timedelta(hours=1)


def user(name):
    return User.objects.get(username=name)


def queries_of(client, address):
    with CaptureQueriesContext(connection) as queries:
        answer = client.get(address)
        assert answer.status_code == 200
        answer.getvalue()
    return [query["sql"] for query in queries]


def correct(count):
    for number in range(count):
        signature = {"reason": f"reason{number}", "author": user("boss")}
        corrections.correct(Project.objects.get(), user("owner"), 3600, **signature)


@pytest.fixture
def array(as_):
    """An array with one task that has ended, and one that runs."""
    job_id = history.submitted("owner", "-t 120 --array=1-9", EARLIER)
    history.ran(job_id, EARLIER, 60)
    history.ran(job_id, EARLIER, None)
    return job_id


@pytest.mark.parametrize(
    "address",
    [
        "/projects/ocean/",
        "/projects/ocean/ledger/",
        "/projects/ocean/statement/",
        "/projects/ocean/usage.csv",
        "/cluster/",
        *(f"/admin/scheduling/{name}/" for name in ("job", "task", "attempt", "event", "charge")),
    ],
)
def test_a_page_reads_no_specs_and_no_more_often_for_more_tasks(as_, array, address):
    client = as_("boss")
    client.get(address)
    few = queries_of(client, address)
    for seconds in (60, 60, None, None):
        history.ran(array, EARLIER, seconds)

    more = queries_of(client, address)

    assert len(more) == len(few)
    assert not [query for query in more if "spec_json" in query]


def test_a_page_of_large_rows_ends_early_and_links_to_the_rest(api, monkeypatch):
    ids = [history.submitted("owner", "-t 5", EARLIER) for _ in range(5)]
    size = len(Job.objects.first().spec_json)
    for budget, expected in ((2 * size, [2, 2, 1]), (1, [1] * 5), (5 * size, [5])):
        monkeypatch.setattr(paging, "MAX_CHARACTERS", budget)
        pages, route = [], ["jobs/"]
        while route:
            answer = api("get", route[0])
            pages.append([job["id"] for job in answer.json()])
            route = re.findall(r"/api/v1/(.*)>", answer.get("Link", ""))

        assert [len(page) for page in pages] == expected
        assert [job_id for page in pages for job_id in page] == ids[::-1]


def test_a_long_timeline_is_streamed_and_says_the_same(api, array, monkeypatch):
    history.ran(array, EARLIER, None)
    whole = api("get", "timeline/").json()
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 50)

    chunks = list(api("get", "timeline/").streaming_content)

    assert len(chunks) == len(whole) == 2
    streamed = json.loads(b"".join(chunks))
    assert [each | {"ends_at": 0} for each in streamed] == [each | {"ends_at": 0} for each in whole]


def occurrences(number, count, every):
    starts = (NOW + every * n for n in range(count))
    length = timedelta(minutes=1)
    return [Booking("reservation", number, "", "", at, at + length, {"n01": 1}) for at in starts]


@pytest.mark.parametrize(
    ("bookings", "box_count", "is_whole"),
    [
        (occurrences(1, 500, timedelta(hours=1)), 1, True),
        (occurrences(1, 8, timedelta(days=1)), 8, True),
        (occurrences(1, 8, timedelta(days=1)) + occurrences(2, 8, timedelta(days=1)), 10, False),
    ],
)
def test_a_node_has_a_bounded_number_of_boxes(as_, monkeypatch, bookings, box_count, is_whole):
    monkeypatch.setattr(timeline, "MAX_DRAWN", 10)
    node = NodeUsage(1, "n01", "idle", "", [], Amounts(4), Amounts(), None)
    month = timeline.Timeline(720)

    [(_, boxes)] = month.rows([node], bookings)

    assert (len(boxes), month.is_whole) == (box_count, is_whole)
    if is_whole:
        assert max(box.booking.ends_at for box in boxes) == bookings[-1].ends_at


def test_the_list_of_terminals_is_cut_short(as_, monkeypatch):
    monkeypatch.setattr(terminal, "ROWS_SHOWN", 2)
    for _ in range(5):
        terminals.start(user("owner"))

    text = as_("owner").get("/terminal/").text

    assert re.findall(r">Terminal (\d+)<", text) == ["5", "4"]
    assert "And 3 more" in text


def test_a_statement_lists_only_the_first_corrections(as_, monkeypatch):
    monkeypatch.setattr(ledger, "CORRECTIONS_SHOWN", 2)
    correct(5)

    text = as_("lead").get("/projects/ocean/statement/").text

    assert re.findall(r"reason(\d)", text) == ["0", "1"]
    assert "And 3 more" in text


@pytest.mark.parametrize("batch", [1, 2, 100])
def test_the_csv_is_the_same_in_batches_of_any_size(as_, array, monkeypatch, batch):
    monkeypatch.setattr(reports, "JOBS_PER_QUERY", batch)
    history.ran(other := history.submitted("owner", "-t 5", EARLIER), EARLIER, 7)
    history.ran(array, EARLIER, 30)
    corrections.refund(Job.objects.get(id=other), reason="sorry", author=user("boss"))
    correct(3)

    text = as_("lead").get("/projects/ocean/usage.csv").getvalue().decode("utf-8-sig")

    rows = csv.DictReader(text.splitlines())
    assert [(row["job"], row["runs"], row["core_seconds"], row["note"]) for row in rows] == [
        (str(array), "2", "90", ""),
        (str(other), "1", "0", "sorry"),
        *(("", "0", "3600", f"reason{number}") for number in range(3)),
    ]


def test_the_ledger_in_the_admin_is_searched_by_exact_id(as_, array):
    correct(1)
    client = as_("boss")

    def found(text):
        return client.get("/admin/scheduling/charge/", {"q": text}).context["cl"].result_count

    assert [found(text) for text in (array, "", "x", "9" * 30)] == [1, 2, 0, 0]
    assert not any("LIKE" in sql for sql in queries_of(client, "/admin/scheduling/charge/?q=1"))


@pytest.fixture
def crowd(as_):
    """The project has five more members, user0 to user4."""
    project = Project.objects.get()
    for number in range(5):
        Membership.objects.create(
            project=project, user=User.objects.create(username=f"user{number}")
        )


def members_on(answer):
    return [member.user.username for member, *_ in answer.context["rows"]]


def test_members_are_paged_and_searched(as_, crowd, monkeypatch):
    monkeypatch.setattr(members, "MEMBERS_SHOWN", 3)
    client, page = as_("lead"), "/projects/ocean/members/"

    assert members_on(client.get(page)) == ["lead", "owner", "user0"]
    assert members_on(client.get(page, {"page": 99})) == ["user4"]
    assert members_on(client.get(page, {"q": "USER", "page": 2})) == ["user3", "user4"]
    assert members_on(client.get(page, {"q": "\0"})) == ["lead", "owner", "user0"]
    assert "No member has such a name" in client.get(page, {"q": "%"}).text


def test_a_change_to_a_member_returns_to_the_same_page(as_, crowd, monkeypatch):
    monkeypatch.setattr(members, "MEMBERS_SHOWN", 3)
    client, page = as_("lead"), "/projects/ocean/members/"
    address = f"{page}{Membership.objects.get(user__username='user4').pk}/"
    assert f'action="{address}?page=3"' in client.get(page, {"page": 3}).text

    assert client.post(f"{address}?page=3", {"shares": 7}).url == f"{page}?page=3"
    assert Membership.objects.get(user__username="user4").shares == 7
    assert "user4" in members_on(client.post(f"{address}?page=1", {"shares": -1}))


def test_the_admin_links_to_the_members_of_a_large_project(as_, crowd, monkeypatch):
    client = as_("boss")
    address = f"/admin/scheduling/project/{Project.objects.get().pk}/change/"
    assert "user4" in client.get(address).text
    monkeypatch.setattr(people, "MAX_INLINE_MEMBERS", 6)

    page = client.get(address)

    assert "user4" not in page.text
    assert "Edit its 7 members" in page.text
    assert form_with(page, "shares").send(shares=9).status_code == 302
    assert (Project.objects.get().shares, Membership.objects.count()) == (9, 7)


def test_a_preview_reads_an_array_once_however_many_tasks_run(api, array, monkeypatch):
    history.ran(array, EARLIER, None)
    history.ran(array, EARLIER, None)
    parsed = []
    parse = jobs.spec_adapter
    monkeypatch.setattr(jobs, "spec_adapter", lambda: parsed.append(1) or parse())

    def parses():
        parsed.clear()
        answer = api("post", "jobs/estimate/", {"script": "#!/bin/sh\n"}, user="owner")
        assert answer.status_code == 200
        return len(parsed)

    parses()
    with_three = parses()
    history.ran(array, EARLIER, None)

    assert parses() == with_three


@pytest.mark.parametrize(
    ("route", "field", "value", "message"),
    [
        ("jobs/", "arguments", ["a"] + [None] * 6000, '{"1":["This field may not be null."]}'),
        ("jobs/actions/", "ids", [None] * 6000, "no more than 5000"),
        ("reservations/", "users", [None] * 6000, "no more than 5000"),
        ("templates/", "parameters", [{}] * 6000, "no more than 50"),
        ("templates/", "arguments", ["x" * 100_000] * 11, "the limit is 1 MB"),
        ("compose/", "changes", dict.fromkeys(map(str, range(6000))), "1,000 keys at most"),
    ],
)
def test_a_long_list_of_bad_items_gets_a_short_refusal(api, route, field, value, message):
    needed = {
        "jobs/actions/": {"action": "hold"},
        "reservations/": {"duration": "1:00:00", "cores": 1},
        "templates/": {"name": "x", "script": "true"},
    }
    answer = api("post", route, needed.get(route, {"script": "true"}) | {field: value})

    assert answer.status_code == 400
    assert list(answer.json()) == [field]
    assert message in answer.text
    assert len(answer.content) < 200
