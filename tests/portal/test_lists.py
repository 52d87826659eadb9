"""The dashboard, the job list and the profile page, with the API for each. No loop runs here."""

import re

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.test.utils import CaptureQueriesContext

from scheduling.models import Job, Mail, Token


@pytest.fixture
def api(as_, client):
    def call(method, path, body=None, user="owner", secret=None):
        headers = {
            "Authorization": f"Bearer {secret or Token.issue(User.objects.get(username=user))}"
        }
        options = {"content_type": "application/json", "headers": headers}
        url = path if path.startswith("http") else f"/api/v1/{path}"
        return getattr(client, method)(url, body, **options)

    return call


def submit(api, *names, user="owner", **fields):
    jobs = [{"script": "true", "name": name, **fields} for name in names]
    return [job["id"] for job in api("post", "jobs/", jobs, user).json()]


def listed(client, query):
    return list(dict.fromkeys(map(int, re.findall(r'href="/jobs/(\d+)/"', client.get(query).text))))


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("q=TIDE", [2, 1]),
        ("q=3.fairway", [3]),
        ("q=%25", []),
        ("state=held", [3]),
        ("state=held&state=queued", [4, 3, 2, 1]),
        ("state=held&state=failed&state=", [3]),
        ("state=&user=", [4, 3, 2, 1]),
        ("user=nobody", []),
        ("user=lead&project=ocean&queue=cpu", [4]),
        ("user=owner&since=2001-01-01&until=9999-12-31", [3, 2, 1]),
        ("until=2001-01-01", []),
    ],
)
def test_the_page_and_the_api_take_the_same_filters(as_, api, query, wanted):
    (
        submit(api, "tide", "spring-tide"),
        submit(api, "wind", hold=True),
        submit(api, "x", user="lead"),
    )
    assert listed(as_("owner"), f"/jobs/?who=all&{query}") == wanted
    assert [job["id"] for job in api("get", f"jobs/?{query}").json()] == wanted


def test_a_filter_that_makes_no_sense_is_named(as_, api):
    assert "Enter a valid date" in as_("owner").get("/jobs/?since=soon").text
    assert list(api("get", "jobs/?since=soon").json()) == ["since"]
    assert list(api("get", "jobs/?state=lost&state=held").json()) == ["state"]


def test_links_lead_through_every_page(as_, api):
    ids, found, url = submit(api, *"a" * 55), [], "jobs/?limit=20&state=queued"
    while url:
        answer = api("get", url)
        found += [job["id"] for job in answer.json()]
        url = "".join(re.findall(r'<(.*)>; rel="next"', answer.headers.get("Link", "")))
    assert found == ids[::-1]
    assert 'href="?before=6"' in as_("owner").get("/jobs/").text
    assert listed(as_("owner"), "/jobs/?before=6") == [5, 4, 3, 2, 1]


def test_lists_make_a_fixed_number_of_queries(as_, api):
    def counts():
        found, client, secret = [], as_("owner"), Token.issue(User.objects.get(username="owner"))
        for path in (
            "/",
            "/jobs/?who=all",
            "/cluster/",
            "/api/v1/jobs/",
        ) * 2:  # The first round fills caches.
            with CaptureQueriesContext(connection) as queries:
                assert (
                    client.get(path, headers={"Authorization": f"Bearer {secret}"}).status_code
                    == 200
                )
            found.append(len(queries))
        return found[4:]

    submit(api, "first")
    few = counts()
    submit(api, *"a" * 20), submit(api, *"b" * 20, user="lead", hold=True)
    assert counts() == few


def test_many_jobs_are_changed_at_once_but_only_ones_own(as_, api):
    own, others = submit(api, "a", "b"), submit(api, "c", user="lead")
    page = as_("owner").post("/jobs/", {"verb": "hold", "job": own + others}, follow=True).text
    assert "2 jobs held" in page and "Not held: job 3 belongs to lead" in page
    assert api("post", "jobs/actions/", {"action": "cancel", "ids": [2, 99, 3]}).json() == [
        {"id": 2, "changed": True, "refusal": None},
        {"id": 99, "changed": False, "refusal": "there is no job 99"},
        {"id": 3, "changed": False, "refusal": "job 3 belongs to lead"},
    ]
    assert [job.state for job in Job.objects.order_by("id")] == ["held", "cancelled", "queued"]


def test_a_token_is_shown_once_kept_as_a_hash_and_revoked(as_, api):
    page = as_("owner").post("/profile/", {"new_token": "", "name": "laptop"}).text
    secret, token = re.search(r'id="secret".*?>(\w+)', page)[1], Token.objects.get()
    assert secret not in as_("owner").get("/profile/").text and secret != token.digest
    [shown] = api("get", "tokens/", secret=secret).json()
    assert (shown["name"], shown["secret"], bool(shown["used_at"])) == ("laptop", None, True)
    second = api("post", "tokens/", {"name": "ci"}, secret=secret).json()
    assert as_("lead").post(f"/profile/tokens/{token.id}/revoke/").status_code == 404
    assert api("delete", f"tokens/{token.id}/", user="boss").status_code == 404
    as_("owner").post(f"/profile/tokens/{token.id}/revoke/")
    assert api("get", "me/", secret=secret).status_code == 401
    assert api("get", "me/", secret=second["secret"]).json()["name"] == "owner"


def test_pages_follow_the_time_zone_and_mail_the_address(as_, api):
    settings = {"time_zone": "Asia/Kathmandu", "mail_events": ["e"], "mail_to": "me@example.org"}
    as_("owner").post("/profile/", settings)
    assert api("patch", "me/", {"time_zone": "Mars"}).status_code == 400
    assert api("patch", "me/", {"admin": True, "account": "root"}).json() == {
        **{"name": "owner", "email": "", "account": "owner", "admin": False},
        **{**settings, "mail_events": "e"},
    }
    [job_id] = submit(api, "a", mail="a")
    Job.objects.update(submitted_at="2020-01-01T00:00:00Z")
    assert "Jan 1, 2020, 05:45" in as_("owner").get("/jobs/").text
    as_("boss").post(f"/jobs/{job_id}/cancel/")
    assert Mail.objects.get().recipients == ["me@example.org"]


def test_too_many_requests_are_refused_with_the_time_to_wait(api, settings):
    settings.API_REQUESTS_A_MINUTE = 0
    refused = api("get", "jobs/")
    assert (refused.status_code, int(refused["Retry-After"]) <= 60) == (429, True)
