"""Two controllers, stopped and killed processes, and `fairway doctor`."""

import os
import shutil
import signal

import pytest

from tests.site.test_recovery import loop_worker, parent_of
from tests.support.servers import Smtp, children_of
from tests.support.site import Shell
from tests.support.waiting import is_alive, until

over_ssh = pytest.mark.needs("sshd")


def up(site, world):
    node = f'[[nodes]]\nname = "n01"\ncpus = 8\nmem = "8GB"\n{site.node_keys(ssh=True)}'
    site.up(f'[site]\nkill_delay = "00:00:01"\n{node}')
    return Shell(site, world.directory())


@pytest.mark.needs("postgresql", "sshd")
def test_the_standby_takes_over_from_a_leader_that_hangs_or_dies(world, new_site):
    first, second = new_site("postgresql").with_short_timers(), new_site().with_short_timers()
    sh = up(first, world)
    second.join(first).up()
    script = f"#!/bin/sh\necho $$ >> pids\n{sh.barrier}"
    job_id = sh.begin("sbatch", script)
    hung = loop_worker(first)
    for pid in (first.process.pid, hung):  # Its own `fairway up` would replace it sooner.
        os.kill(pid, signal.SIGSTOP)
    sh.finish("sbatch --wrap 'echo once >> ran'")
    assert "leading, in epoch 2" in second.log()
    for pid in (first.process.pid, hung):
        os.kill(pid, signal.SIGCONT)
    until(lambda: not is_alive(hung), "the deposed leader to give up")
    second.down(signal.SIGKILL)
    sh.finish("sbatch --wrap 'echo twice >> ran'")
    sh.open_barrier()
    assert first.wait(job_id)["state"] == "completed"
    assert (len(sh.read("pids").split()), sh.read("ran")) == (1, "once\ntwice\n")


def test_a_lone_controller_replaces_its_stopped_processes(world, new_site):
    site = new_site().with_short_timers().up()
    sh = Shell(site, world.directory())
    job_id = sh.begin("sbatch --no-requeue", f"#!/bin/sh\n{sh.barrier}")
    loop = loop_worker(site)
    cluster = parent_of(parent_of(loop))
    for pid in (stopped := {loop, *children_of(site.process.pid)} - {cluster}):
        os.kill(pid, signal.SIGSTOP)
    sh.open_barrier()
    until(lambda: not any(map(is_alive, stopped)), "the stopped processes to be killed")
    assert site.wait(job_id)["state"] == "completed"
    assert f"process {loop} was stopped by a signal, and is replaced" in site.log()


def test_killed_mail_workers_do_not_stall_the_mail(world, new_site):
    smtp = Smtp().start()
    try:
        site = new_site(smtp=smtp).with_short_timers().up()
        sh, loop = Shell(site, world.directory()), loop_worker(site)
        for worker in set(children_of(parent_of(loop))) - {loop}:
            os.kill(worker, signal.SIGKILL)
        sh.finish("qsub -d . -m e -M someone@example.org", "true")
        assert "Execution terminated" in smtp.to("someone@example.org", 1)[0].lines
    finally:
        smtp.stop()


@over_ssh
def test_doctor_names_each_disagreement(world, new_site):
    site = new_site().with_short_timers()
    sh = up(site, world)
    ends = sh.begin("sbatch", f"#!/bin/sh\n{sh.barrier}")
    assert site.fairway("doctor").stdout == "The database and 1 node agree.\n"
    site.down()
    sh.open_barrier()
    [journal] = site.spool.glob("attempts/*[0-9]")
    until(lambda: '"ended"' in journal.read_text())
    (stray := journal.with_name("99")).write_text("")
    done = site.fairway("doctor", check=False)
    assert done.returncode == 1
    assert f"n01: job {ends} has ended there, and its result has not been collected" in done.stdout
    assert "n01: it still has attempt 99" in done.stdout
    shutil.move(journal, stray)
    assert f"n01: it knows nothing of job {ends}" in site.fairway("doctor", check=False).stdout
