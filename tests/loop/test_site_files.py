"""Host lists in the site's settings, and previewing and pruning a site file."""

from itertools import product

import pytest
from auditlog.models import LogEntry
from django.contrib.auth.models import User
from hypothesis import given
from hypothesis import strategies as st

from nodes.models import Node
from portal.sign_on.models import Grant
from scheduling.admin import site_changes
from scheduling.dialects import hostlist
from scheduling.models import Membership, Project, Queue
from scheduling.sitefile import exporting, schema
from tests.portal.test_console import edit
from tests.support.history import command

SIZE = {"cpus": 4, "mem": "8GB"}


def change(file, prune=True, dry_run=False):
    return site_changes.apply(schema.parse(file), prune=prune, dry_run=dry_run)


def without(file, section, name):
    return file | {section: [entry for entry in file[section] if entry["name"] != name]}


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 11)), min_size=1, max_size=3))
def test_several_brackets_give_every_combination_in_order(ranges):
    text = "".join(f"x[{first:02}-{first + more:02}]" for first, more in ranges)
    numbers = product(*(range(first, first + more + 1) for first, more in ranges))
    assert hostlist.expand(text) == ["".join(f"x{n:02}" for n in each) for each in numbers]


@pytest.mark.parametrize("text", ["a[1-999]b[1-999]", "a[1]" * 5000, "a[1-2]b[", "a[[1]]"])
def test_a_huge_or_broken_host_list_is_refused(text):
    with pytest.raises(ValueError, match=r"at most|expected"):
        hostlist.expand(text)


def test_one_table_makes_many_nodes_each_with_its_address(loop, api, as_):
    nodes = [
        {"name": "r[1-2]n[1-2]", "ssh": "root@{name}.invalid", **SIZE},
        {"name": "g[1-2]", "ssh": "root@ib[08-09].invalid:2222"},
        {"name": "r2n2", "cpus": 8},
    ]
    loop.apply(nodes=nodes, queues=[{"name": "cpu", "nodes": ["r1n[1-2]", "n01"]}])
    found = {node.name: (node.ssh, node.cpus) for node in Node.objects.all()}
    assert found["r2n1"] == ("root@r2n1.invalid", 4)
    assert found["r2n2"] == ("root@r2n2.invalid", 8)
    assert found["g2"] == ("root@ib09.invalid:2222", None)
    assert change({"nodes": nodes}, prune=False).changes == []
    queue = Queue.objects.get(name="cpu")
    assert queue.nodes.count() == 3

    page = as_("boss").get("/admin/nodes/node/", {"q": "r[1-2]n1"})
    assert [node.name for node in page.context["cl"].result_list] == ["r1n1", "r2n1"]
    command("boss", "pbsnodes -o r[1-2]n2")
    assert [node.name for node in Node.objects.filter(drained=True)] == ["r1n2", "r2n2"]
    assert api("delete", "site/nodes/g[1-3]/").status_code == 404
    assert api("delete", "site/nodes/r1n[1-2],n01/").status_code == 409
    assert api("delete", "site/nodes/g[1-2]/").status_code == 204
    assert Node.objects.count() == 5


def test_the_admins_form_adds_a_host_list_to_a_queue(loop, as_):
    loop.apply(nodes=[{"name": "m[1-3]", "local": True, **SIZE}])
    queue = Queue.objects.get(name="cpu")
    assert "There is no node m4" in edit(as_("boss"), queue, host_list="m[2-4]").text
    edit(as_("boss"), queue, host_list="m[2-3]")
    assert [node.name for node in queue.nodes.all()] == ["m2", "m3"]


@pytest.mark.parametrize(
    ("nodes", "error"),
    [
        ([{"name": "a[1-3]", "ssh": "root@one"}], "an address for each of its 3 nodes"),
        ([{"name": "a[1-3", "local": True}], "expected nodes such as"),
        ([{"name": "a[1-3]", "cpus": 1}, {"name": "a[3-5]", "cpus": 2}], "a3 has a different cpus"),
    ],
)
def test_a_slip_in_a_host_list_is_refused(loop, nodes, error):
    with pytest.raises(schema.SiteFileError, match=error):
        loop.apply(nodes=nodes)


def test_a_preview_lists_what_applying_then_does_and_changes_nothing(loop, api):
    before, entries = exporting.sections(), LogEntry.objects.count()
    file = without(exporting.sections(), "queues", "entry")
    file["nodes"] += [{"name": "m[1-3]", "local": True, **SIZE}]
    file["queues"][0] |= {"max_walltime": "01:00:00", "nodes": ["m[1-3]"]}
    file["projects"][0]["members"].remove("owner")
    preview = api("patch", "site/?dry_run=true&prune=true", file).json()["changes"]
    assert api("patch", "site/?dryrun=true", file).status_code == 400
    assert exporting.sections() == before
    assert LogEntry.objects.exclude(content_type__model="token").count() == entries
    assert {
        "add node m[1-3]",
        "change queue cpu: max walltime (none) -> 01:00:00",
        "change queue cpu: nodes added: m[1-3]",
        "remove queue entry",
        "remove membership owner in ocean",
    } <= set(preview)
    assert change(file).changes == preview
    assert change(file).changes == []


def test_only_pruning_removes_and_only_from_the_files_sections(loop):
    loop.apply(projects=[{"name": "ocean", "members": ["outsider"]}])
    Grant.objects.create(membership=Membership.objects.get(user__username="outsider"), made=True)
    file = {"projects": [{"name": "ocean", "members": ["lead"]}]}
    assert change(file, prune=False).changes == []
    assert change(exporting.sections()).changes == []
    change(file)
    members = Membership.objects.values_list("user__username", "lead")
    assert set(members) == {("lead", False), ("outsider", False)}
    assert (Node.objects.count(), Queue.objects.count()) == (1, 2)
    assert Project.objects.get().allocations.count() == 1


@pytest.mark.parametrize(
    ("section", "name"), [("queues", "old"), ("projects", "ice"), ("nodes", "m1")]
)
def test_what_is_in_use_is_refused_and_its_history_is_kept(loop, section, name):
    loop.apply(
        nodes=[{"name": "m1", "local": True, **SIZE}],
        queues=[{"name": "old"}],
        projects=[{"name": "ice", "members": ["owner"]}],
    )
    job = loop.submit("-p old -A ice -w m1 -t 10")
    before = exporting.sections()
    file = without(before, section, name) | {"site": {"backfill_depth": 9}}
    for _ in ("waiting", "running"):
        with pytest.raises(schema.SiteFileError, match=f'"{name}" cannot be removed'):
            change(file)
        assert exporting.sections() == before
        loop.advance(60)
    loop.end(job)
    change(file)
    assert loop.states(job) == ["completed"]
    assert loop.job(job).attempts.get().node_names == ["m1"]
    assert {
        "queues": not Queue.objects.get(name="old").enabled,
        "projects": not Project.objects.get(name="ice").memberships.exists(),
        "nodes": not Node.objects.filter(name="m1").exists(),
    } == {each: each == section for each in ("queues", "projects", "nodes")}
    assert change(file).changes == []


def test_a_user_is_disabled_but_never_the_last_admin(loop):
    change(without(exporting.sections(), "users", "outsider"))
    assert not User.objects.get(username="outsider").is_active
    with pytest.raises(schema.SiteFileError, match="no active admin"):
        change(without(exporting.sections(), "users", "boss"))
