"""An attempt that can reach neither a controller nor its file systems."""

import os
import pwd
import time

from nodes.agent.job import fencing
from nodes.agent.util import accounts
from tests.support.waiting import until


def test_it_is_isolated_while_a_mount_hangs_and_then_finds_its_stop_request(tmp_path, monkeypatch):
    def hanging(directory):
        while (tmp_path / "hung").exists():
            time.sleep(0.01)

    def after_a_poll(name):
        watch.poll()
        if watch.pid and (ended := os.waitpid(watch.pid, os.WNOHANG))[0]:
            watch.on_check_ended(ended[1])
        return getattr(watch, name)

    for name in ("POLL_SECONDS", "ANSWER_SECONDS", "STOP_FILE_SECONDS"):
        monkeypatch.setattr(fencing, name, 0.05)
    (work := tmp_path / "work").mkdir()
    account = accounts.look_up(pwd.getpwuid(os.getuid()).pw_name, True)._replace(home=str(tmp_path))
    old = {"workdir": "work", "stdout": {"path": "out"}, "stderr": None}
    old |= {"stop_token": "t", "position": 0}
    new = [{"paths": old, "token": "t", "positions": [0], "quiet_seconds_left": 0}]
    (tmp_path / "hung").touch()
    with monkeypatch.context() as patch, open(os.devnull) as control:
        patch.setattr(fencing, "_refresh_nfs_cache", hanging)
        watch = fencing.StopFileWatcher(str(tmp_path), old, account, control.fileno())
        until(lambda: after_a_poll("is_isolated"))
        if (pid := os.fork()) == 0:
            patch.undo()
            fencing.stop_predecessors(new, account)
        assert os.waitpid(pid, 0)[1] == 0
        assert (os.listdir(work), watch.has_stop_file) == ([], False)
        (tmp_path / "hung").unlink()
        until(lambda: after_a_poll("has_stop_file"))
