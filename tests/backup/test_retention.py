"""Old records go when the site asks, and the ledger stays whole."""

from datetime import timedelta

import pytest
from auditlog.models import LogEntry
from django.contrib.sessions.models import Session
from django.utils import timezone

from scheduling import retention
from scheduling.accounting import balances, days, fair_share, usage_samples
from scheduling.config import cluster_config
from scheduling.models import Attempt, Event, Mail, Samples
from scheduling.sitefile import applying, exporting, schema
from tests.support.history import command, ran, submitted


def keep(**days):
    applying.apply(schema.SiteFile.model_validate({"site": days}))


def test_retention_removes_old_records_and_leaves_the_ledger_whole(as_, monkeypatch):
    monkeypatch.setattr(retention, "BATCH_SIZE", 2)
    monkeypatch.setattr(retention, "PAUSE_SECONDS", 0)
    now, day, client = timezone.now(), timedelta(days=1), as_("boss")
    long_ago = now - 60 * day
    ran(running := submitted("owner", "", long_ago), long_ago, None)
    ran(ended_lately := submitted("owner", "", long_ago), long_ago, 59 * 86400)
    old = submitted("lead", "-a 1-3 -c 2", long_ago)
    for _ in range(3):
        ran(old, long_ago, 3600)
    ran(new := submitted("owner", "", now - day), now - day, 60)
    usage_samples.store([(a.pk, usage_samples.Point(5, 1, 1)) for a in Attempt.objects.all()])
    for made, due in ((long_ago, None), (long_ago, now), (now, None)):
        Mail.objects.create(recipients=[], created_at=made, due_at=due)
    Session.objects.create(session_key="expired", expire_date=long_ago)
    LogEntry.objects.update(timestamp=long_ago)

    def accounting():
        since = f"{long_ago - day:%Y-%m-%d}"
        return [
            balances.by_project(days.today()),
            fair_share.load(cluster_config.current(), [], [], now),
            command("boss", f"sacct -a -S {since} -s CD -o JobID,State,CPUTimeRAW,MaxRSS"),
            command("boss", f"qacct -j {old}"),
            client.get("/projects/ocean/usage.csv").getvalue(),
        ]

    def counts():
        return [model.objects.count() for model in (Event, Samples, Mail, LogEntry)]

    before, had, pruner = accounting(), counts(), retention.Pruner()
    kept = list(Event.objects.exclude(job=old))
    pruner.work()
    assert counts() == had
    assert [s.pk for s in Session.objects.all()] == [client.session.session_key]

    keep(keep_events_days=30, keep_samples_days=30, keep_mail_days=30, keep_audit_days="For ever")
    assert "keep_events_days = 30" in exporting.export()
    monkeypatch.setattr(retention, "WORK_SECONDS", 0)  # Each call takes one step.
    pruner.work()
    assert Event.objects.filter(job=old).exists()
    for _ in range(40):
        pruner.work()
    assert list(Event.objects.all()) == kept
    assert {s.attempt.job_id for s in Samples.objects.all()} == {running, ended_lately, new}
    assert [(mail.created_at, mail.due_at) for mail in Mail.objects.order_by("id")] == [
        (long_ago, now),
        (now, None),
    ]
    assert LogEntry.objects.count() == had[3] + 1
    assert accounting() == before
    for path in (f"/jobs/{old}/", f"/jobs/{old}/?task=2", "/projects/ocean/", "/admin/overview/"):
        assert client.get(path).status_code == 200
    notices = [b"keeps it for 30 days" in client.get(f"/jobs/{n}/").content for n in (old, new)]
    assert notices == [True, False]
    assert f"Job: {old}" in command("boss", f"tracejob {old}")

    keep(keep_audit_days=30)
    for _ in range(80):
        pruner.work()
    assert LogEntry.objects.count() == 2


@pytest.mark.parametrize(("value", "text"), [(0, "greater than or equal to 1"), ("30", "quotes")])
def test_a_period_that_is_no_number_of_days_is_refused(db, value, text):
    with pytest.raises((schema.SiteFileError, ValueError), match=text):
        keep(keep_events_days=value)
