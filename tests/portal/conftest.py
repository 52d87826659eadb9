from datetime import UTC, datetime

import pytest
import time_machine
from django.contrib.auth.models import User
from django.db import connection
from playwright.sync_api import expect, sync_playwright

from scheduling.models import Token
from tests.support import needs
from tests.support.clock import frozen_at
from tests.support.site_rows import apply_to_empty_site

expect.set_options(timeout=30_000)
NOW = datetime(2026, 6, 10, 12, tzinfo=UTC)
SITE = {
    "nodes": [{"name": "n01", "local": True, "cpus": 4, "mem": "8GB"}],
    "queues": [{"name": "cpu"}, {"name": "entry", "route_to": ["cpu"]}],
    "parallel_environments": [{"name": "mpi"}],
    "resources": [{"name": "licence", "total": 2}],
    "projects": [{"name": "ocean", "core_hours": 5000, "leads": ["lead"], "members": ["owner"]}],
    "users": [{"name": "outsider"}, {"name": "boss", "admin": True}],
}
RESTART_COUNTERS = """
    SELECT setval(sequencename::text, 1, false) FROM pg_sequences
    WHERE sequencename ~ '^(scheduling|nodes|auth_user)_'
    AND sequencename !~ '_(site|turn|outlook)_'
"""


@pytest.fixture
def as_(client, db):
    """Django's test client, signed in as a user of SITE. No loop runs.

    The clock runs from NOW, so that no test meets midnight or a new year by chance.
    """

    def as_(name):
        client.force_login(User.objects.get(username=name))
        return client

    if connection.vendor == "postgresql":  # Its counters outlast a test's transaction.
        connection.cursor().execute(RESTART_COUNTERS)
    with frozen_at(NOW):
        apply_to_empty_site(SITE)
    with time_machine.travel(NOW):
        yield as_


@pytest.fixture
def api(as_, client):
    def call(method, path, body=None, user="boss"):
        headers = {"Authorization": f"Bearer {Token.issue(User.objects.get(username=user))}"}
        options = {"content_type": "application/json", "headers": headers}
        return getattr(client, method)(f"/api/v1/{path}", body, **options)

    return call


@pytest.fixture(scope="module")
def chromium():
    # Playwright's event loop would otherwise make Django refuse to touch the database.
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        yield playwright.chromium.launch(
            executable_path=needs.chromium(), args=["--no-proxy-server"]
        )


@pytest.fixture
def browser(chromium):
    """A page in Chromium, which must end with no script error and nothing blocked."""
    context, problems = chromium.new_context(), []
    page = context.new_page()
    page.on("pageerror", problems.append)
    page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    context.close()
    assert problems == []


@pytest.fixture
def page(browser, sh):
    """The browser, signed in as the admin of the shared site."""
    site = sh.site
    if not hasattr(site, "cookies"):
        browser.goto(site.fairway("login-link", sh.account).stdout)
        site.cookies = browser.context.cookies()
    browser.context.add_cookies(site.cookies)
    browser.goto(f"{site.url}/jobs/")
    return browser
