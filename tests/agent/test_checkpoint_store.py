"""A task's checkpoints on disk, and what a workstation's agent makes of its owner."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from nodes.agent.checkpoints.store import Store
from nodes.agent.daemon import workstation_activity
from tests.support.waiting import until


def opened(path, attempt):
    (store := Store(str(path), attempt)).open()
    return store


def save(store, text, *, done=True):
    Path(store.next, "state").write_text(text)
    if done:
        Path(store.next, "done").touch()
    return store.commit()


def restart_state(path, attempt):
    return Path(opened(path, attempt).restart, "state").read_text()


def test_only_a_whole_checkpoint_is_restarted_from(tmp_path):
    store = opened(tmp_path, 9)
    assert all(save(store, str(number)) for number in range(11))
    assert not save(store, "torn", done=False)
    assert sorted(os.listdir(tmp_path)) == ["9.11", "9.12.draft", "9.next"]
    assert restart_state(tmp_path, 10) == "10"


def test_an_attempt_that_was_given_up_changes_nothing(tmp_path):
    save(cut_off := opened(tmp_path, 1), "good")
    successor = opened(tmp_path, 2)
    assert not save(cut_off, "stale")
    cut_off.close(finished=True)
    successor.close(finished=False)
    assert os.listdir(tmp_path) == ["1.1"]
    assert restart_state(tmp_path, 3) == "good"


@pytest.mark.parametrize(
    ("hours", "moment", "allowed"),
    [
        ("", "Tue 12:00", True),
        ("Mon-Fri 18:00-08:00, Sat-Sun", "Tue 07:59", True),
        ("Mon-Fri 18:00-08:00, Sat-Sun", "Tue 08:00", False),
        ("MON - friday  18:00 \u2013 8:00,", "Sat 03:00", True),
        ("Sun 22:00-06:00", "Mon 05:00", True),
        ("Sat-Mon", "Tue 00:00", False),
        ("20:00-24:00", "Thu 23:59", True),
    ],
)
def test_a_workstations_hours(hours, moment, allowed):
    assert (
        workstation_activity.is_within(
            workstation_activity.parse_hours(hours), time.strptime(moment, "%a %H:%M")
        )
        == allowed
    )


@pytest.mark.parametrize("hours", ["evenings", "18-8", "25:00-08:00", "Mon 18:00"])
def test_hours_that_are_not_clear_are_refused(hours):
    with pytest.raises(ValueError, match="Expected hours such as"):
        workstation_activity.parse_hours(hours)


def test_the_owners_programs_count_as_activity():
    watch = workstation_activity.WorkstationActivity(
        {"idle_seconds": 5, "give_up_seconds": 600, "load": 0.01, "hours": ""}
    )
    watch.poll()
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as busy:
        try:
            until(lambda: (watch.poll(), "running programs" in watch.reason)[1])
        finally:
            busy.kill()
            watch.close()
    assert watch.state == "back"
