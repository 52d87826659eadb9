"""A site is saved under load, goes on, is lost, and comes back on the other database."""

import signal
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.backup.support import execute, lines_of, migrated, tables_of
from tests.support.site import Shell
from tests.support.waiting import is_alive, until

# A restore changes these, and django-q2 its own.
CHANGED = ("scheduling_turn", "scheduling_inbox", "scheduling_loginlink", "nodes_node", "django_q")


@contextmanager
def load(sh):
    done = threading.Event()

    def submit():
        while not done.is_set():
            sh.finish("sbatch -o /dev/null -a 1-3 --wrap true")

    with ThreadPoolExecutor() as pool:
        submitting = pool.submit(submit)
        try:
            yield
        finally:
            done.set()
        submitting.result()


def assert_of_one_moment(tables):
    attempts = tables["scheduling_attempt"]
    charges = [row for row in tables["scheduling_charge"].values() if row["attempt_id"]]
    ended = {pk for pk, attempt in attempts.items() if attempt["ended_at"]}
    assert {charge["attempt_id"] for charge in charges} <= ended
    assert {pk for pk in ended if attempts[pk]["started_at"]} <= {c["attempt_id"] for c in charges}
    assert sum(row["runs"] for row in tables["scheduling_usage"].values()) == len(
        {charge["attempt_id"] for charge in charges}
    )
    assert tables["scheduling_payload"].keys() == tables["scheduling_job"].keys()
    assert tables["scheduling_turn"][1]["next_number"] > max(tables["scheduling_job"])


def numbers(site):
    [found] = execute(
        site,
        "SELECT epoch, next_number - 1, (SELECT max(id) FROM scheduling_attempt)"
        " FROM scheduling_turn",
    )
    return found


@pytest.mark.needs("postgresql", "sshd")
def test_a_backup_under_load_restores_on_the_other_database_and_back(world, new_site):
    old, path = new_site("sqlite"), world.path()
    old.up(f'[[nodes]]\nname = "n01"\ncpus = 9\nmem = "9GB"\n{old.node_keys(ssh=True)}')
    sh, early, late = (Shell(old, world.directory()) for _ in range(3))
    once = "sbatch --no-requeue -o /dev/null"
    sh.write("odd.sh", "#!/bin/sh\n# \udcff\\\t'\"\nsleep 1\n")
    charged = sh.submit("sbatch -J 'žaba\\N' odd.sh")
    goes_on = late.begin(once, f"#!/bin/sh\necho >> runs\n{late.barrier}exit 7")
    ends = early.begin(once, f"#!/bin/sh\necho >> runs\n{early.barrier}")
    ran_since = sh.submit(f"{once} -H -a 1-3 --wrap 'echo >> runs'")
    never_ran = sh.submit(f"{once} -d afterany:{goes_on} --wrap true")
    old.wait(charged)
    with load(sh):
        old.fairway("backup", path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    saved = tables_of(path.read_bytes())
    assert_of_one_moment(saved)

    # The site goes on, and is lost.
    early.open_barrier()
    old.wait(ends)
    sh(f"scontrol release {ran_since}_2")
    sh.wait_for("runs")
    sh.submit("sbatch -o /dev/null --wrap 'echo $$ > stray; exec sleep 999'")
    stray = int(sh.wait_for("stray", "\n"))
    old.down(signal.SIGKILL)
    used = numbers(old)
    assert "is not empty" in old.fairway("restore", path, check=False).stderr

    new = migrated(new_site("postgresql"))
    (cut := world.path()).write_bytes(path.read_bytes()[:-9])
    assert "it is cut short" in new.fairway("restore", cut, check=False).stderr
    assert execute(new, "SELECT id FROM scheduling_job") == []
    assert not (new.home / "private/ssh_key").exists()
    printed = new.fairway("restore", path).stdout
    assert f"each was started since: {ran_since}." in printed and "may have" not in printed
    piped = subprocess.check_output(new.command("backup", "-"), env=new.environment)
    assert lines_of(piped)[0]["secret"] == (old.home / "private/secret").read_text()
    restored = tables_of(piped)
    assert restored.keys() == saved.keys()
    for name in (name for name in saved if not name.startswith(CHANGED)):
        for key, row in saved[name].items():
            if name == "scheduling_attempt" and not row["ended_at"]:
                row["placement"][0]["incarnation"] = ""
            is_held = name in ("scheduling_job", "scheduling_task")
            if not (is_held and row.get("job_id", key) == ran_since):
                assert restored[name][key] == row, name
    # As if its start had not been reported when the backup was made.
    execute(new, f"UPDATE scheduling_attempt SET started_at = NULL WHERE job_id = {ends}")

    new._tokens = old._tokens
    sh = Shell(new.up(), sh.directory)
    until(lambda: not is_alive(stray), "the job that the backup never saw to be killed")
    lost = new.wait(ends)
    assert lost["state"] == "failed" and "may have ended after the backup" in lost["reason"]
    assert new.job(goes_on)["state"] == "running"
    history = sh(f"tracejob -w 999 {ran_since}")
    assert "[2] Held, since it was started after the backup" in history
    assert history.count("Held, since") == 1
    until(lambda: "holds 1 job" in "".join(p.read_text() for p in new.home.glob("mail/*")), "mail")
    assert sh.finish("sbatch -o /dev/null --wrap true") > used[1]
    with load(sh):
        new.fairway("backup", again := world.path())
    assert_of_one_moment(saved := tables_of(again.read_bytes()))
    [(first_attempt,)] = execute(
        new, f"SELECT min(id) FROM scheduling_attempt WHERE epoch > {used[0]}"
    )
    assert first_attempt > used[2]

    # Back again, while the second site still runs: the node stays with that one until it stops.
    last = migrated(new_site("sqlite"))
    command = last.command("restore", "-")
    printed = subprocess.check_output(command, env=last.environment, input=again.read_bytes())
    assert b"The site is still running elsewhere, with n01" in printed
    assert f"may have been started since: {ran_since}, {never_ran}.".encode() in printed
    assert all(a > b for a, b in zip(numbers(last)[:2], numbers(new), strict=False))
    charges = execute(last, "SELECT id, core_seconds FROM scheduling_charge")
    assert dict(charges) == {pk: c["core_seconds"] for pk, c in saved["scheduling_charge"].items()}
    assert {pk for (pk,) in execute(last, "SELECT id FROM scheduling_job")} == {
        *saved["scheduling_job"]
    }
    assert "which still leads the node" in last.up("[site]\nnode_grace = '00:00:00'").printed
    last._tokens = old._tokens
    new.down()
    late.open_barrier()
    assert last.wait(goes_on)["exit_status"] == 7
    Shell(last, sh.directory)(f"qrls {never_ran}")
    assert last.wait(never_ran)["state"] == "completed"
    assert last.api("GET", f"jobs/{charged}/script/").content == sh.read("odd.sh").encode(
        errors="surrogateescape"
    )
    assert last.job(charged)["name"] == "žaba\\N"
    assert [shell.read("runs") for shell in (sh, early, late)] == ["\n"] * 3
    assert "Traceback" not in old.log() + new.log() + last.log()
