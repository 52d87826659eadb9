"""Every page and API route, with every method, as each kind of caller. No loop runs here."""

import copy
import re

import pytest
from django.apps import apps
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.urls import get_resolver
from django.utils import timezone

from scheduling.models import Job, Token

PUBLIC = {
    "login/",
    "login/<slug:secret>/",
    "login/oidc/start/",
    "login/oidc/callback/",
    "login/password/forgotten/",
    "login/password/<slug:uidb64>/<slug:token>/",
    "admin/login/",
    "logout/",
    "fairway.pyz",
    "api/v1/schema/",
    "api/v1/docs/",
}
MARKUP, SECRET = "<img src=x>", "private words"
VALUES = {
    "verb": ["cancel", "hold", "release", "requeue", "suspend", "checkpoint", "migrate"],
    "stream": ["stdout"],
    "name": ["ocean"],
    "secret": ["wrong"],
    "uidb64": ["MQ", "wrong"],
    "token": ["wrong"],
    "section": ["projects"],
    "key": ["1", "serial"],
}


def routes(patterns=None, prefix=""):
    for entry in get_resolver().url_patterns if patterns is None else patterns:
        route = prefix + str(entry.pattern)
        if route == "admin/":
            yield from ("admin/", "admin/scheduling/job/<int:pk>/change/")
        elif hasattr(entry, "url_patterns"):
            yield from routes(entry.url_patterns, route)
        elif route != "health":  # It answers 503 without a loop: see test_monitoring.py.
            yield route


def addresses(route):
    """Whatever a number names, number 1 is the owner's."""
    if not (found := re.search(r"<(\w+):(\w+)>", route)):
        return [f"/{route}"]
    values = ["1"] if found[1] == "int" else VALUES[found[2]]
    return [each for value in values for each in addresses(route.replace(found[0], value))]


def stored():
    tables = (m for m in apps.get_app_config("scheduling").get_models() if m is not Token)
    rows = {model.__name__: list(model.objects.order_by("pk").values()) for model in tables}
    return rows | {"tokens": list(Token.objects.filter(pk=1).values_list("digest"))}


def writes():
    """A value that differs from the last if anything may have been written since."""
    if connection.vendor == "sqlite":
        return connection.connection.total_changes
    return object()


@pytest.fixture
def owned(as_):
    """Something of every kind that only its owner may see or change."""
    client = as_("owner")
    client.post("/profile/", {"new_token": "", "name": SECRET + MARKUP})
    client.post(
        "/jobs/new/", {"script": f"#!/bin/sh\n#SBATCH -J '{MARKUP}'\necho {SECRET}{MARKUP}"}
    )
    template = {"name": MARKUP, "script": SECRET + MARKUP, "parameters": f"A='{MARKUP}' # {MARKUP}"}
    assert client.post("/templates/new/", template).url == "/templates/1/"
    assert Job.objects.get().name == MARKUP


@pytest.mark.parametrize(
    "who",
    [
        "outsider",
        "anonymous",
        *(pytest.param(who, marks=pytest.mark.slow) for who in ("owner", "lead")),
    ],
)
def test_every_route(as_, owned, client, who):
    client.logout()
    headers, before, seen = {}, stored(), set()
    if who != "anonymous":
        headers["Authorization"] = f"Bearer {Token.issue(User.objects.get(username=who))}"
        Token.objects.update(used_at=timezone.now())
        as_(who)
    cookies = copy.deepcopy(client.cookies)
    for route in routes():
        for address in addresses(route):
            methods = (
                ("get", "post", "put", "patch", "delete") if "api/" in route else ("get", "post")
            )
            for method in methods:
                client.cookies = copy.deepcopy(cookies)  # It may have signed out.
                with transaction.atomic():
                    changes = writes()
                    answer = getattr(client, method)(address, headers=headers)
                    text, where = answer.getvalue().decode(errors="replace"), (method, address)
                    has_written = writes() != changes
                    after = stored() if has_written and who != "owner" else before
                    transaction.set_rollback(True)

                assert answer.status_code < 500 or answer.status_code == 502, where
                assert "unsafe" not in answer["Content-Security-Policy"], where
                assert "default-src 'self'" in answer["Content-Security-Policy"], where
                if "html" in answer.get("Content-Type", ""):
                    assert MARKUP not in text, where
                if who == "anonymous" and route not in PUBLIC:
                    assert answer.status_code == 401 or "login/" in answer.url, where
                if who == "lead" and "/projects/ocean/members/" in address:
                    after = after | {
                        name: before[name] for name in ("Membership", "SchedulerState")
                    }
                # Anyone may make things of their own.
                assert all(row in after[name] for name in before for row in before[name]), where
                seen.update([address] * (SECRET in text))
    assert seen >= {"/jobs/1/", "/profile/", "/api/v1/tokens/"} if who == "owner" else not seen
