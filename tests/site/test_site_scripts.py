"""A site's prolog, epilog and health check."""

import pytest

from scheduling.models import Site
from tests.support.site import Shell
from tests.support.waiting import until

NODES = 6
NO_SCRIPTS = {"prolog": "", "epilog": "", "health_check": "", "script_time_limit": "00:01:00"}


def site_file(site, directory, settings, nodes, in_service):
    """HERE in a setting stands for the directory. The nodes after `in_service` are drained."""
    text = "[site]\n" + "".join(f"{key} = '{value}'\n" for key, value in settings.items())
    for number in range(nodes):
        text += f'[[nodes]]\nname = "n{number}"\nlocal = true\nscratch = "{site.scratch}"\n'
        text += f"drained = {str(number >= in_service).lower()}\n"
    return text.replace("HERE", str(directory))


@pytest.fixture
def start(world):
    """Gives this file's shared site some scripts and nodes, and returns a shell on it."""

    def new_site():
        site = world.new_site("sqlite").with_short_timers()
        return site.up(site_file(site, "", NO_SCRIPTS, NODES, NODES))

    def configure(nodes=1, **settings):
        directory = world.directory()
        site.apply(site_file(site, directory, NO_SCRIPTS | settings, NODES, nodes))
        return Shell(site, directory)

    site = world.once(__name__, new_site, "close", within=__file__)
    yield configure
    site.clear()


def test_they_run_around_every_job_without_its_variables(start):
    facts = "$FAIRWAY_JOB_ID $FAIRWAY_JOB_USER $FAIRWAY_NODE $MINE"
    sh = start(
        prolog=f"test -d $FAIRWAY_JOB_TMPDIR && echo before {facts} >> HERE/log",
        epilog="echo after $FAIRWAY_JOB_EXIT_CODE >> HERE/log",
    )
    job = sh.site.wait(sh.submit("sbatch --wrap 'echo job >> log; exit 3'", MINE="x"))
    assert sh.read("log").splitlines() == [f"before {job['id']} {sh.account} n0", "job", "after 3"]


def test_a_failing_prolog_drains_and_requeues_five_times_at_most(start):
    sh = start(nodes=6, prolog="echo first; echo no licence server >&2; exit 2")
    job = sh.site.wait(sh.submit("qsub -cwd -r n", "touch ran"))
    why = "prolog exited with status 2: no licence server"
    assert (job["state"], job["reason"]) == ("failed", f"Could not start on n4: the {why}")
    assert sh.site.fairway("node", "list").stdout.count("drained") == 5
    assert why in sh("scontrol show node n0")
    assert not (sh.directory / "ran").exists() and not list(sh.site.scratch.iterdir())


def test_a_slow_prolog_is_killed_and_the_job_is_new_to_its_next_node(start):
    sh = start(nodes=2, prolog="test $FAIRWAY_NODE = n1 || sleep 999", script_time_limit="00:00:01")
    sh.finish("qsub -cwd -o out", "echo $HOSTNAME $RESTARTED")
    assert sh.read("out") == "n1 0\n"
    assert "The prolog took more than 1 s" in sh("scontrol show node n0")


@pytest.mark.django_db
def test_a_script_typed_in_a_browser_has_unix_line_ends():
    site = Site(prolog="cd /tmp\r\ntrue\r\n")
    site.full_clean()
    assert site.prolog == "cd /tmp\ntrue\n"


def test_a_job_can_be_cancelled_in_its_prolog(start):
    sh = start(prolog="touch HERE/reached; sleep 999")
    sh(f"scancel {(job_id := sh.begin('sbatch --wrap true'))}")
    assert (sh.site.wait(job_id)["state"], "DRAIN" in sh("scontrol show node n0")) == (
        "cancelled",
        False,
    )


def test_a_failing_epilog_drains_and_leaves_the_jobs_result(start):
    sh = start(epilog="echo stale mount; false")
    sh.finish("sbatch --wrap true")
    assert "The epilog exited with status 1: stale mount" in sh("scontrol show node n0")


def test_a_failing_health_check_drains_and_running_jobs_go_on(start):
    sh = start(health_check="! cat HERE/sick", health_check_interval="00:00:01")
    job_id = sh.begin("sbatch", f"#!/bin/sh\n{sh.barrier}")
    sh.write("sick", "fan stopped")
    until(lambda: "health check exited with status 1: fan stopped" in sh("scontrol show node n0"))
    sh.open_barrier()
    assert sh.site.wait(job_id)["state"] == "completed"
    sh("rm sick")
    assert sh.site.wait(sh.submit("sbatch --wrap true"))["state"] == "completed"


def test_an_idle_node_runs_the_reboot_command_and_is_drained_if_that_fails(start):
    sh = start(reboot="echo $FAIRWAY_NODE > HERE/asked; echo no power >&2; exit 3")
    sh.site.fairway("node", "reboot", "n0")
    assert sh.wait_for("asked").strip() == "n0"
    until(lambda: "reboot command exited with status 3: no power" in sh("scontrol show node n0"))


def test_no_job_starts_until_the_check_has_passed(world, new_site):
    """After the node connects, is resumed, has its check changed, and has a new leader."""
    check = "echo {} >> HERE/checks; until [ -e HERE/verdict ]; do sleep .05; done; . HERE/verdict"
    site, directory = new_site().with_short_timers(), world.directory()
    sh = Shell(
        site.up(site_file(site, directory, {"health_check": check.format(1)}, 1, 1)), directory
    )

    def waits_for_the_check(number):
        until(lambda: len(sh.wait_for("checks").split()) == number)
        job_id = sh.submit("sbatch --wrap true")
        until(lambda: "health check" in sh.site.job(job_id)["reason"], lambda: sh.site.job(job_id))
        assert "waiting for its health check to pass" in sh("scontrol show node n0")
        return job_id

    def passes(job_id):
        sh("echo true > draft; mv draft verdict")
        assert sh.site.wait(job_id)["state"] == "completed"
        sh("rm verdict")

    job_id = waits_for_the_check(1)
    sh("echo false > draft; mv draft verdict")
    until(lambda: "exited with status 1" in sh("scontrol show node n0"))
    sh("rm verdict; scontrol update NodeName=n0 State=resume")
    waits_for_the_check(2)
    assert sh.site.job(job_id)["state"] == "queued"
    passes(job_id)
    changed = check.format(2).replace("HERE", str(sh.directory))
    sh.site.apply(f"[site]\nhealth_check = '{changed}'")
    passes(waits_for_the_check(3))
    sh.site.down()
    sh.site.up()
    passes(waits_for_the_check(4))
