"""Which missing paths are the node's fault."""

import os

import pytest

from nodes.agent.host import mounts
from nodes.agent.util import rawfiles


@pytest.mark.needs("root")
def test_only_what_a_user_cannot_arrange_counts_against_a_node(tmp_path):
    for name in ("bare", "projects/other", "tmp/file", "own", "scratch"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "tmp").chmod(0o1777)
    (tmp_path / "scratch").chmod(0o1777)
    (tmp_path / "tmp/link").symlink_to(tmp_path / "bare/work")
    os.lchown(tmp_path / "tmp/link", 1234, 1234)
    os.chown(tmp_path / "own", 1234, 1234)
    (tmp_path / "own/link").symlink_to(tmp_path / "bare/work")
    paths = {"bare": True, "bare/a/b": True, "projects/ocean": True, "own/link": True}
    paths |= {"projects": False, "tmp/mine": False, "own/gone": False, "/run/user/1234": False}
    doubts = dict.fromkeys(("scratch", "scratch/mine", "tmp/link/a", "tmp/mine/../../bare"), True)
    assert {p: mounts.may_be_unmounted(str(tmp_path / p)) for p in paths | doubts} == paths | doubts
    paths |= dict.fromkeys(doubts, False)
    assert {path: mounts.is_node_at_fault(str(tmp_path / path)) for path in paths} == paths


def test_a_mount_point_of_fstab_with_nothing_on_it_is_found(monkeypatch):
    tables = {"/proc/self/mounts": b"/dev/a / ext4 rw\nnas:/h /home nfs rw\n"}
    tables["/etc/fstab"] = b"# a /data b\n\nnas:/h /home nfs x\nnas:/d /my\\040data/ nfs x\n"
    monkeypatch.setattr(rawfiles, "read", tables.get)
    found = [
        mounts.missing_mount_point(path)
        for path in ("/my data/a/b", "/my database", "/home/a", "/data")
    ]
    assert found == ["/my data", "", "", ""]
