"""Checkpoints, migration, load balancing and idle workstations."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.waiting import until

MANUAL = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
COUNTER = re.search(r"```bash\n(.*?)```", MANUAL, re.S)[1].replace("echo $((", "echo $HOSTNAME $((")
# A terminal on the workstation. Each line that it is sent is typed there.
TERMINAL = """
import os, sys
keyboard, terminal = os.openpty()
os.utime(terminal, (0, 0))
print(os.ttyname(terminal), flush=True)
for line in sys.stdin:
    os.write(keyboard, b"x\\n"), os.read(terminal, 10)
"""


def counts(user, name="out"):
    lines = user.wait_for(name, "\n").splitlines()
    return [(line.split()[0], int(line.split()[1])) for line in lines if line[:1] == "n"]


def history(user, job_id, text):
    until(lambda: text in user(f"tracejob {job_id}"), lambda: user(f"tracejob {job_id}"))
    return user(f"tracejob {job_id}")


def store(user, job_id):
    return list(user.home.glob(f".fairway/checkpoints/{job_id}[-.]*"))


def begin(user, command="sbatch -o out", script=COUNTER):
    job_id = user.submit(command, script)
    user.wait_for("out", " 2\n")
    return job_id


def finish(user, job_id):
    user.write("enough", "")
    assert user.site.wait(job_id)["state"] == "completed"


def test_a_count_is_saved_its_node_is_killed_and_it_finishes_elsewhere(cluster, user):
    job_id, host = begin(user), cluster.hosts["n1"]
    assert "asked for a checkpoint" in user(f"qmod -c {job_id}")
    history(user, job_id, "Checkpointed, in")
    [saved] = (int(path.read_text()) for path in store(user, job_id)[0].glob("*[0-9]/count"))
    user.wait_for("out", f"n1 {saved + 2}\n")
    host.sshd.stop()
    try:
        for pid in host.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        user.wait_for("out", "n2 ")
    finally:
        host.sshd.start()
    finish(user, job_id)
    assert next(count for node, count in counts(user) if node == "n2") == saved + 1
    assert "Started on n2, from the checkpoint" in user(f"tracejob {job_id}")
    assert not store(user, job_id)
    until(lambda: "down" not in user("sinfo") and not cluster.leftovers(), cluster.leftovers)


def test_a_migrated_job_goes_on_where_it_is_sent(cluster, user):
    job_id = begin(user)
    refused = user.run(f"scontrol migrate {job_id} NodeList=island").stderr
    assert "cannot run on island now, so it was left running" in refused
    user(f"scontrol migrate {job_id} NodeList=n3")
    user.wait_for("out", "n3 ")
    try:
        assert (
            f"Moving job {job_id}"
            in cluster.site.fairway(*["node", "drain", "n3", "--migrate"]).stdout
        )
        until(lambda: counts(user)[-1][0] == "n1")
    finally:
        cluster.site.fairway("node", "resume", "n3")
    finish(user, job_id)
    assert [count for _, count in counts(user)].count(1) == 1
    assert user(f"tracejob {job_id}").count("Checkpointed before it was stopped") == 2


def test_one_task_moves_from_the_start_and_a_job_that_may_not_rerun_stays(user):
    script = f"#!/bin/sh\necho $SLURM_ARRAY_TASK_ID $(hostname) >> log\n{user.barrier}"
    array = user.submit("sbatch -a 1-2", script)
    user.wait_for("log", "1 n1"), user.wait_for("log", "2 n1")
    user(f"scontrol migrate {array}_2")
    user.wait_for("log", "2 n2")
    once = user.begin("sbatch --no-requeue", f"#!/bin/sh\n{user.barrier}")
    assert "is not rerunnable" in user.run(f"scontrol migrate {once}").stderr
    assert (
        "takes no checkpoints"
        in user.run(f"qmod -c {once}").stdout + user.run(f"qmod -c {once}").stderr
    )
    user.open_barrier()
    assert user.site.wait(array)["state"] == "completed"
    assert sorted(user.read("log").splitlines()) == ["1 n1", "2 n1", "2 n2"]


def test_an_interrupted_checkpoint_leaves_the_good_one_to_go_on_from(user):
    script = """
        cat "$FAIRWAY_RESTART_DIR/state" && exit
        save() {
            [ -e once ] && { echo torn > $FAIRWAY_CHECKPOINT_DIR/state; return; }
            echo good > $FAIRWAY_CHECKPOINT_DIR/state; touch once $FAIRWAY_CHECKPOINT_DIR/done
        }
        trap save USR1; touch $FAIRWAY_JOB_DIR/checkpoint.$$
        while :; do sleep .05; done"""
    job_id = user.submit("qsub -cwd -ckpt app -c 1 -l h_rt=4 -o out -e /dev/null", script)
    assert "Requeue it to go on from its checkpoint" in user.site.wait(job_id)["reason"]
    user(f"scontrol requeue {job_id}")
    assert user.site.wait(job_id, "completed") and user.read("out") == "good\n"


def test_a_queues_checkpoints_do_not_harm_a_job_that_knows_nothing_of_them(cluster, user):
    cluster.apply('[[queues]]\nname = "saving"\nnodes = ["n1"]\ncheckpoint = "signal"')
    job_id = user.begin("sbatch -p saving", f"#!/bin/bash\ntrap true EXIT\n{user.barrier}")
    user(f"scontrol checkpoint create {job_id}")
    history(user, job_id, "No checkpoint was taken: no process of the job has made")
    user.open_barrier()
    assert user.site.wait(job_id)["state"] == "completed"
    assert not store(user, job_id)


def test_a_job_is_checkpointed_before_it_gives_way(cluster, user):
    queue = '[[queues]]\nname = "{}"\nnodes = ["n3"]\n{}\n'
    cluster.apply(
        queue.format("low", 'preemption = "requeue"') + queue.format("now", "urgent = true")
    )
    job_id = begin(user, "sbatch -o out -p low -c 2")
    user.finish("sbatch -p now --wrap true")
    history(user, job_id, "Started on n3, from the checkpoint")
    finish(user, job_id)
    assert [count for _, count in counts(user)].count(1) == 1


@contextlib.contextmanager
def mounted(host, what, place):
    assert host.run(f"mount {what} {place}").returncode == 0
    try:
        yield
    finally:
        host.run(f"umount -l {place}")


def test_work_leaves_an_overloaded_node_and_is_not_moved_again(cluster, user):
    (load := user.directory / "loadavg").write_text("9999 9999 9999 1/1 1\n")
    job_id = begin(user)
    cluster.apply('[site]\noverload = 100\noverload_time = "00:00:00"')
    try:
        with mounted(cluster.hosts["n1"], f"--bind {load}", "/proc/loadavg"):
            user.wait_for("out", "n2 ")
        with mounted(cluster.hosts["n2"], f"--bind {load}", "/proc/loadavg"):
            until(lambda: user("sinfo -hR").count("overloaded") == 1 and "n2" in user("sinfo -hR"))
            finish(user, job_id)
    finally:
        cluster.apply('[site]\noverload_time = "99:00:00"')
        until(lambda: "overloaded" not in user("sinfo -hR"))
    assert user(f"tracejob {job_id}").count("Started on") == 2
    assert "Moved from n1, which is overloaded" in user(f"tracejob {job_id}")


@pytest.fixture
def workstation(cluster):
    rules = 'harvest_idle = "00:00:03"\nharvest_give_up = "00:00:02"\nharvest_load = 1000'
    with mounted(host := cluster.hosts["n1"], "-t devpts -o newinstance devpts", "/dev/pts"):
        cluster.apply(f'[[nodes]]\nname = "n1"\nharvest = true\n{rules}')
        yield host
        cluster.apply('[[nodes]]\nname = "n1"\nharvest = false')


def test_a_workstations_owner_leaves_comes_back_and_stays(cluster, user, workstation):
    command = [*workstation.prefix(), "python3", "-c", TERMINAL]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1, "text": True}
    with subprocess.Popen(command, **pipes) as owner:
        terminal = f"/proc/{workstation.namespaces.pid}/root{owner.stdout.readline().strip()}"
        until(lambda: "n1" not in user("sinfo -hR"))
        assert (
            "without --harvest"
            in user.run("sbatch -p cpu --requirements 'name==\"n1\"' --wrap true").stderr
        )
        job_id = begin(
            user, "sbatch -o out --harvest", COUNTER.replace("count=0", "count=0; nice > nice")
        )
        assert (counts(user)[0][0], user.read("nice")) == ("n1", "19\n")

        owner.stdin.write("\n")
        assert "its owner is typing" in user.site.wait(job_id, "suspended")["reason"]
        assert "resumes when the owner" in user.run(f"scontrol resume {job_id}").stderr
        stood_at = counts(user)[-1][1]
        user.site.wait(job_id, "running")
        user.wait_for("out", f"n1 {stood_at + 2}\n")

        def type_on():  # The kernel itself moves a terminal's time only every eight seconds.
            os.utime(terminal, (time.time(), 0))
            return "n2 " in user.read("out")

        until(type_on)
    finish(user, job_id)
    assert [count for _, count in counts(user)].count(1) == 1
    assert "Moved from n1, as its owner is typing at a terminal" in user(f"tracejob {job_id}")
