"""The pool of channels, slow clients and full disks."""

import errno
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from django.conf import settings

from nodes.agent.file_ops import writing
from nodes.ssh import keys
from nodes.ssh.transport import NodeError, Target
from nodes.user_io import channels, operations
from nodes.user_io.channels import ChannelKey
from tests.support.hosts import Disks
from tests.support.servers import ME, Sshd, children_of
from tests.support.waiting import until


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(operations, "_pool", pool := channels.Pool())
    monkeypatch.setattr(channels, "RETRY_SECONDS", 0)
    yield pool
    for channel in list(pool._channels):
        pool.drop(channel)


@pytest.fixture
def sshd(world):
    public = keys.public_line(keys.site_key(settings.SSH_KEY_FILE))
    sshd = Sshd(world.path(), public, "MaxSessions 2")
    sshd.target = Target("n", sshd.login, sshd.host_key, str(world.path()), settings.SSH_KEY_FILE)
    yield sshd
    sshd.stop()


def read(target):
    return operations.read_file(target, ME, __file__, 3, 8, allow_system=True).data


@pytest.mark.needs("sshd")
def test_many_reads_share_a_few_channels_that_end_when_idle(pool, sshd, monkeypatch):
    opened, opening = [], pool._open
    monkeypatch.setattr(pool, "_open", lambda channel: opened.append(opening(channel)))
    with ThreadPoolExecutor(50) as readers:
        assert set(readers.map(read, [sshd.target] * 300)) == {b"The pool"}
    assert len(opened) <= channels.MAX_PER_USER
    monkeypatch.setattr(channels, "IDLE_SECONDS", 0.1)
    until(lambda: not children_of(sshd._process.pid), "the connections to end")


@pytest.mark.needs("sshd")
def test_whoever_makes_a_connection_does_not_lose_its_sessions_to_others(pool, sshd, monkeypatch):
    key, joining = ChannelKey(sshd.target, ME, True), pool._join

    def overtaken(channel):
        monkeypatch.setattr(pool, "_join", joining)
        joined = joining(channel)
        assert pool.take(key).stream and pool.take(key).stream  # All that this sshd allows.
        return joined

    monkeypatch.setattr(pool, "_join", overtaken)
    assert read(sshd.target) == b"The pool"


@pytest.mark.needs("sshd")
def test_a_node_that_went_away_is_named_and_then_used_again(pool, sshd):
    read(sshd.target)
    sshd.stop()
    sshd.start()
    assert read(sshd.target) == b"The pool"
    sshd.stop()
    with pytest.raises(NodeError, match="does not answer"):
        read(sshd.target)
    sshd.start()
    assert read(sshd.target) == b"The pool"


def test_each_thread_that_waits_for_a_silent_node_steps_aside(pool, world, monkeypatch):
    target = Target("n", "", "", str(world.path()), settings.SSH_KEY_FILE)
    taken = [pool.take(ChannelKey(target, ME, True)) for _ in range(channels.MAX_PER_USER)]
    aside = set()
    monkeypatch.setattr(
        channels, "release_worker_slot", lambda: not aside.add(threading.get_ident())
    )
    with ThreadPoolExecutor(10) as readers, ExitStack() as stack:
        for channel in taken:
            channel.stream._process.send_signal(signal.SIGSTOP)
            stack.callback(channel.stream._process.send_signal, signal.SIGCONT)
            pool.release(channel)
        answers = readers.map(read, [target] * 10)
        until(lambda: len(aside) == 10, "all to step aside")
    assert set(answers) == {b"The pool"}


def test_more_stalled_downloads_than_threads_hold_up_nothing(sh):
    os.truncate(big := sh.write("big", ""), 1 << 30)
    with ExitStack() as stack:
        for _ in range(7):
            answer = sh.site.api("GET", f"files/content/?path={big}", stream=True, timeout=60)
            assert stack.enter_context(answer).status_code == 200
        listed = sh.site.api("GET", f"files/entries/?path={sh.directory}", timeout=60)
        assert listed.json()[0]["size"] == 1 << 30


@pytest.mark.needs("namespaces")
def test_a_full_disk_is_named_and_loses_nothing(sh):
    def move(path, to):
        return sh.site.api("POST", "files/move/", json={"path": str(path), "to": str(to)})

    with closing(Disks()) as disks:
        disks.add(place := sh.directory / "disk", "1M")
        (old := (small := disks.outside(place)) / "input").write_text("old")
        answer = sh.site.api("PUT", f"files/content/?path={old}&replace=1", data=bytes(3 << 20))
        assert answer.json()["detail"].endswith("the disk is full")
        big = sh.write("run/deep/big", "x" * (2 << 20))
        (sh.directory / "run/link").symlink_to("deep")
        assert move(sh.directory / "run", small).json()["code"] == "no_room"
        assert (os.listdir(small), old.read_text(), big.exists()) == (["input"], "old", True)
        big.write_text("less")
        assert move(sh.directory / "run", small).ok and not big.exists()
        assert (small / "run/link").is_symlink() and (small / "run/link/big").read_text() == "less"


@pytest.mark.parametrize("failing", [1, 2])
@pytest.mark.parametrize("new", [b"short", b"a text that is longer than the old one"])
def test_a_file_rewritten_in_place_outlasts_a_disk_that_is_found_full_late(
    tmp_path, monkeypatch, failing, new
):
    """NFS tells of a full disk only when the data are flushed."""
    (path := tmp_path / "file").write_bytes(old := b"the old text")
    os.link(path, tmp_path / "other name")
    calls = itertools.count(1)

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        writing.save(None, str(path), len(old), old + new)
    assert path.read_bytes() == old
    writing.save(None, str(path), len(old), old + new)
    assert (tmp_path / "other name").read_bytes() == new
