"""Metrics, and the health route."""

import threading
from datetime import timedelta

import pytest
import requests
from django.contrib.auth.models import User
from django.db import OperationalError
from django.db.models import QuerySet
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from nodes.models import Node
from portal.monitoring import health
from scheduling.models import Token
from tests.support import history


def scrape(client, user, **headers):
    headers["Authorization"] = f"Bearer {Token.issue(User.objects.get(username=user))}"
    return client.get("/metrics", headers=headers)


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


def test_metrics(as_, client, django_assert_max_num_queries):
    start = timezone.now() - timedelta(hours=1)
    history.ran(history.submitted("owner", "-c 2", start - timedelta(seconds=100)), start, 600)
    history.ran(history.submitted("owner", "-c 3", start), start, None)
    history.submitted("owner", "-c 2", start)
    Node.objects.update(connected=True)
    assert client.get("/metrics").status_code == as_("boss").get("/metrics").status_code == 401
    with django_assert_max_num_queries(24):
        found = samples(scrape(client, "boss", Accept="text/plain").text)
    expected = {
        ("fairway_nodes", "mixed"): 1,
        ("fairway_cores", "used"): 3,
        ("fairway_cores", "free"): 1,
        ("fairway_jobs", "cpu", "queued"): 1,
        ("fairway_jobs", "cpu", "running"): 1,
        ("fairway_jobs", "cpu", "held"): 0,
        ("fairway_wait_seconds_bucket", "60.0", "cpu"): 0,
        ("fairway_wait_seconds_bucket", "900.0", "cpu"): 1,
        ("fairway_wait_seconds_sum", "cpu"): 100,
        ("fairway_project_core_seconds", "ocean"): 1200,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["fairway_oldest_queued_job_seconds", "cpu"] >= 3600
    assert "ocean" not in scrape(client, "outsider").text
    modern = scrape(client, "boss", Accept="application/openmetrics-text; version=1.0.0")
    assert modern.text.endswith("# EOF\n")


def test_a_running_site_is_healthy(site):
    with requests.Session() as session:
        session.trust_env = False
        answer = session.get(f"{site.url}/health")
    assert (answer.status_code, set(answer.json().values())) == (200, {"ok"})


@pytest.mark.parametrize("trouble", ["old beat", "no beat", "refuses", "hangs"])
def test_health_names_what_fails(client, monkeypatch, trouble):
    """The test has no database, so a request that asked one for its session would raise."""
    over = threading.Event()

    def last_beat(_):
        if trouble == "hangs":
            over.wait()
        if trouble == "refuses":
            raise OperationalError("password=secret")
        return timezone.now() - timedelta(seconds=21) if trouble == "old beat" else None

    monkeypatch.setattr(QuerySet, "first", last_beat)
    monkeypatch.setattr(health, "_probe", None)
    monkeypatch.setattr(health, "TIMEOUT_SECONDS", 0.1 if trouble == "hangs" else 60)
    answer = client.get("/health")
    over.set()
    parts = ("ok", "failing") if "beat" in trouble else ("failing", "unknown")
    assert answer.status_code == 503
    assert answer.json() == {"status": "failing", "database": parts[0], "loop": parts[1]}
