"""`fairway up` and the admin's other commands."""

import shutil
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from tests.backup.support import migrated
from tests.support.servers import ME, children_of
from tests.support.site import Shell, Site
from tests.support.waiting import is_alive, until


def descendants(pid):
    return [found for child in children_of(pid) for found in (child, *descendants(child))]


def test_with_nothing_configured_this_machine_runs_a_job_and_mail_becomes_a_file(world, new_site):
    site = new_site(from_nothing=True).up()
    sh = Shell(site, world.directory())
    sh.environment["PATH"] = "/usr/bin:/bin"
    exports = site.fairway("env").stdout
    job_id = sh.finish(f"{exports}\nqsub -m e -M someone@example.org -o out", "echo hello")
    assert sh.read("out") == "hello\n"
    [mail] = until(lambda: list(site.home.glob("mail/*")))
    assert f"PBS Job Id: {job_id}.fairway\n" in mail.read_text()
    assert stat.S_IMODE((site.home / "private").stat().st_mode) == 0o700


def test_a_sign_in_link_works_once(new_site):
    site = new_site().up()
    with requests.Session() as first, requests.Session() as second:
        first.trust_env = second.trust_env = False
        assert first.get(site.link).url == f"{site.url}/jobs/"
        assert first.get(f"{site.url}/admin/").url == f"{site.url}/admin/"
        assert second.get(site.link).url == f"{site.url}/login/"
    done = site.fairway("login-link", "nobody-at-all", check=False)
    assert (done.returncode, done.stderr) == (1, "fairway: there is no active user nobody-at-all\n")


def test_no_process_of_the_portal_outlives_it_but_a_job_does(world, new_site):
    site = new_site().up()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        sh = Shell(site, world.directory())
        job_id = sh.begin("sbatch -o out", f"#!/bin/sh\n{sh.barrier}echo done; exit 3")
        processes = descendants(site.process.pid)
        assert site.down(number) == (0 if number != signal.SIGKILL else -number)
        until(lambda pids=processes: not any(map(is_alive, pids)), "the portal's processes to end")
        assert "is `fairway up` running?" in sh.run("squeue").stderr
        sh.open_barrier()
        sh.wait_for("out", "done")
        assert site.up().wait(job_id)["exit_status"] == 3


def test_a_port_in_use_gets_one_message_and_changes_nothing(new_site):
    site = new_site(from_nothing=True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = site.fairway("up", "--port", port, check=False)
    assert done.stderr == f"fairway: port {port} is in use; choose another with --port\n"
    assert (done.returncode, list(site.home.glob("private/*.sqlite3"))) == (1, [])


@pytest.mark.both_setups
def test_a_second_up_in_one_home_is_refused(site):
    done = site.fairway("up", "--port", 0, check=False)
    assert done.stderr == f"fairway: Fairway is already running from {site.home}, at {site.url}\n"


def test_a_database_that_does_not_answer_gets_one_message(new_site):
    site = new_site()
    site.environment["FAIRWAY_DATABASE_URL"] = f"postgresql:///x?host={site.directory}"
    done = site.fairway("up", "--port", 0, check=False)
    assert done.stderr.startswith("fairway: cannot open the database: ")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)


def test_a_home_may_have_a_long_path_with_blanks(world, new_site):
    site = Site(world.path() / ("a long name " * 12))
    shutil.copytree(migrated(new_site()).home, site.home)
    try:
        Shell(site.up(), world.directory()).finish("sbatch --wrap 'srun true'")
    finally:
        site.close()


def test_the_ssh_key_is_the_same_each_time_and_needs_no_running_site(new_site):
    site = new_site()
    first = site.fairway("ssh-key").stdout
    assert first.startswith("ssh-ed25519 ") and site.fairway("ssh-key").stdout == first


def test_a_small_command_loads_no_library_that_it_can_do_without(site):
    command = [sys.executable, "-X", "importtime", *site.program[1:], "token", ME]
    done = subprocess.run(command, env=site.environment, capture_output=True, text=True, check=True)
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "django" in loaded and not loaded & {"paramiko", "pydantic", "rest_framework", "rich"}


def test_other_commands_are_djangos_and_the_migrations_are_complete(new_site):
    assert "No changes" in new_site().fairway("makemigrations", "--check", "--dry-run").stdout


def test_the_wheel_runs_away_from_the_checkout(world, new_site):
    site, target = migrated(new_site()), world.path()
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", target, Path(__file__).parents[2]], check=True)
    assert {path.name for path in (target / "bin").iterdir()} == {"fairway"}
    site.program, site.environment["PYTHONPATH"] = [target / "bin" / "fairway"], str(target)
    found = site.fairway("findstatic", "--first", "fairway/portal.css").stdout
    assert str(target) in found
    Shell(site.up(), world.directory()).finish("sbatch --wrap true")
    with requests.Session() as browser:
        browser.trust_env = False
        assert "New job" in browser.get(site.link).text
        assert browser.get(f"{site.url}/static/vendor/htmx/htmx.min.js").ok
