"""A site file is compared without the scheduler lock, and only what differs is written."""

from contextlib import contextmanager

import pytest
from auditlog.models import LogEntry
from django.contrib.auth.models import User
from django.db import connection
from django.test.utils import CaptureQueriesContext

from nodes.models import Node
from scheduling.config import audit
from scheduling.db.locking import scheduler_lock
from scheduling.models import Allocation, Membership, Project, SchedulerState
from scheduling.sitefile import applying, exporting, schema


def large_site(count, prefix="a", cpus=4):
    names = [f"{prefix}{number}" for number in range(count)]
    return schema.parse(
        {
            "nodes": [{"name": name, "ssh": f"root@{name}", "cpus": cpus} for name in names],
            "projects": [{"name": prefix, "members": names, "core_hours": 10}],
            "queues": [{"name": prefix, "nodes": names, "projects": [prefix]}],
            "limits": [{"name": name, "user": name, "cores": 2} for name in names],
        }
    )


def queries_under_the_lock(file):
    captured = CaptureQueriesContext(connection)

    @contextmanager
    def lock():
        with scheduler_lock(), captured:
            yield

    applying.apply(file, lock=lock)
    return len(captured)


def test_an_unchanged_file_takes_no_lock_and_changes_no_version(as_):
    applying.apply_file(large_site(3))
    before = SchedulerState.objects.get().settings_version, LogEntry.objects.count()
    for file in (large_site(3), schema.parse(exporting.sections())):
        applying.apply(file, lock=lambda: pytest.fail("it took the lock"))
    assert (SchedulerState.objects.get().settings_version, LogEntry.objects.count()) == before


def test_the_queries_under_the_lock_do_not_grow_with_the_file(as_):
    queries_under_the_lock(large_site(1, "warm"))
    for cpus in (4, 8):
        small, large = large_site(2, "a", cpus), large_site(20, "b", cpus)
        assert queries_under_the_lock(small) == queries_under_the_lock(large)
    assert Node.objects.filter(cpus=8).count() == 22


def test_rows_written_in_bulk_have_the_audit_entries_that_saving_them_makes(as_):
    def entry(row):
        found = LogEntry.objects.get_for_object(row).get()
        return found.action, sorted(found.changes), sorted(found.additional_data), found.object_id

    applying.apply(large_site(1))
    project = Project.objects.get(name="a")
    applied = project.memberships.get()
    saved = Membership.objects.create(project=project, user=User.objects.get(username="lead"))
    assert entry(applied) == (*entry(saved)[:-1], applied.pk)
    assert "a0 in a" in [each.object_repr for each in audit.history(project)]
    applying.apply(large_site(1, cpus=8))
    assert audit.history(Node.objects.get(name="a0")).latest("pk").changes == {"cpus": ["4", "8"]}


def test_what_others_change_between_the_comparison_and_the_lock_is_kept(as_):
    others = [
        lambda: applying.apply(schema.parse({"projects": [{"name": "a", "core_hours": 7}]})),
        lambda: (User.objects.create(username="a1"), Node.objects.update(comment="kept")),
    ]

    def lock():
        if others:
            others.pop(0)()
        return scheduler_lock()

    file = large_site(2)
    file.nodes.append(schema.NodeTable(name="n01", cpus=2))
    applying.apply(file, lock=lock)
    assert Allocation.objects.get(project__name="a").core_hours == 10
    assert Membership.objects.filter(project__name="a").count() == 2
    assert Node.objects.values_list("cpus", "comment").get(name="n01") == (2, "kept")
