"""What a restore does about nodes that are away, or that belong to another home."""

import os
from datetime import timedelta

import pytest
from django.conf import settings
from django.contrib.auth.models import User
from django.utils import timezone

from nodes.agent.protocol import RESTORE_ID_GAP
from nodes.control import restore_query
from nodes.control.links import Links
from nodes.models import Node
from portal.backup import after_restore, file
from portal.sign_on.models import ResetLink
from scheduling.config import cluster_config
from scheduling.loop.node_manager import NodeConnection, NodeManager
from scheduling.models import Attempt, Job, LoginLink, SchedulerState, Site
from tests.support.clock import frozen_at
from tests.support.history import command, ran, submitted
from tests.support.waiting import free_port


@pytest.fixture
def header(as_, tmp_path):
    facts = {"home": str(tmp_path), "time_zone": settings.TIME_ZONE, "secret": "", "ssh_key": ""}
    return file.Header(made_at=timezone.now(), migrations=[], **facts)


def test_numbers_never_meet_though_one_backup_is_restored_twice_and_its_node_is_away(header):
    Node.objects.update(local=False, ssh=f"root@127.0.0.1:{free_port()}")
    now, seen = header.made_at, []
    once, again = (submitted("owner", options, now) for options in ("--no-requeue", ""))
    for hours in (1, 2):
        SchedulerState.objects.update(epoch=3, next_number=again + 1)
        with frozen_at(now + timedelta(hours=hours)):
            notes = after_restore.prepare_for_service(header)
        seen.append(SchedulerState.objects.get())
    assert notes[0].endswith(f"may have been started since: {once}.")
    assert notes[1].startswith("What n01 ran is not known: it cannot be reached")
    assert seen[1].next_number - seen[0].next_number == 3600 * after_restore.JOB_NUMBERS_PER_SECOND
    assert seen[1].epoch > seen[0].epoch + 1000 > 10**15
    ran(again, now, 1)
    assert Attempt.objects.get().pk > seen[1].epoch
    assert "may have been started after the backup" in Job.objects.get(id=once).why
    command("owner", f"qrls {once}")
    assert Job.objects.values_list("state", "reason").get(id=once) == ("queued", "")


def test_numbers_pass_the_nodes_own_when_the_clock_is_behind_and_no_link_works_twice(
    header, monkeypatch
):
    ahead = restore_query.AttemptHistory("", highest_id=5 * 10**15, job_number=10**9)
    monkeypatch.setattr(restore_query, "query_nodes", lambda nodes, *_: dict.fromkeys(nodes, ahead))
    for links in (LoginLink, ResetLink):
        links.issue(User.objects.get(username="owner"))
    assert after_restore.prepare_for_service(header) == []
    assert not LoginLink.objects.exists() and not ResetLink.objects.exists()
    scheduler_state = SchedulerState.objects.get()
    assert (
        scheduler_state.epoch >= ahead.highest_id + RESTORE_ID_GAP
        and scheduler_state.next_number > ahead.job_number
    )


def test_a_local_node_keeps_a_spool_that_has_jobs_and_is_drained_in_production(
    header, tmp_path, monkeypatch
):
    monkeypatch.setattr(restore_query, "query_nodes", lambda *_: {})
    (journals := tmp_path / f"spool/{Node.objects.get().pk}/attempts").mkdir(parents=True)
    assert after_restore.prepare_for_service(header) == []
    (journals / "7").touch()
    assert "keeps its spool" in after_restore.prepare_for_service(header)[0]
    assert Node.objects.values_list("spool", "drained").get() == (str(journals.parent), False)
    Node.objects.update(facts={"root": True})
    monkeypatch.setattr(os, "getuid", lambda: 65534)
    assert "n01 is drained" in after_restore.prepare_for_service(header)[0]
    assert Node.objects.get().drained


def test_a_rehearsal_can_reach_and_fence_no_node(header):
    Site.objects.update(fence="poweroff")
    Node.objects.update(spool="/var/spool/real", host_key="pinned")
    key = Site.objects.get().key
    after_restore.prepare_rehearsal(header)
    assert Site.objects.exclude(key=key).get().fence == ""
    assert Node.objects.values_list("drained", "spool", "host_key").get() == (True, "", "")


def test_gpus_wait_for_the_end_of_attempts_that_the_site_does_not_know(as_):
    Node.objects.update(gpus=1)
    config, node_manager = cluster_config.ClusterConfig(""), NodeManager(Links(1))
    [node] = config.nodes
    node_manager.connections[node] = NodeConnection("boot", strays={7})
    assert not node_manager.available(config)
    node_manager.remove_stray(node, 7)
    assert node in node_manager.available(config)
