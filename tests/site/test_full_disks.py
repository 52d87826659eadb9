"""A full disk is named, costs no job, and needs nothing but free space."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
import requests

from nodes.agent import bootstrap
from tests.backup.support import migrated
from tests.site.test_recovery import parent_of
from tests.support.hosts import Disks
from tests.support.servers import ME, Postgres, children_of
from tests.support.site import Shell, Site
from tests.support.templates import copy_postgresql
from tests.support.waiting import until

pytestmark = pytest.mark.needs("namespaces")
FULL = "the disk of Fairway's database is full"
# It needs new pages of the database, however well they are compressed.
LARGE = f"#!/bin/sh\n# {os.urandom(300_000).hex()}\n"

QUEUES = "".join(f'[[queues]]\nname = "q{number}"\n' for number in range(200))


class OnDisks(Site):
    def __init__(self, directory, disks, database_url=""):
        super().__init__(directory, database_url)
        self.with_short_timers()
        self.disks, self.program = disks, [*disks.prefix(), *self.program]
        for path in (self.home, self.home / "mail", self.spool, self.scratch):
            disks.add(path, "64M")

    def log(self):
        return "".join(path.read_text() for path in self.disks.outside(self.home).glob("logs/*"))

    def close(self):
        if self.process:
            self.down(signal.SIGKILL)
        self.disks.outside(self.spool / "news").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def stack():
    with ExitStack() as stack:
        yield stack


def start(world, stack, postgresql=False):
    stack.callback((disks := Disks()).close)
    if postgres := postgresql and Postgres(world.path(), disks):
        stack.callback(postgres.stop)
    site = OnDisks(world.path(), disks, postgres.new_database() if postgres else "")
    stack.callback(site.close)
    template = migrated(world.new_site("postgresql" if postgres else "sqlite"))
    if postgres:
        copy_postgresql(template.database_url, site.database_url)
    else:
        shutil.copytree(template.home / "private", disks.outside(site.home / "private"))
    template.close()
    site.postgres, node = postgres, f'name = "n01"\ncpus = 8\n{site.node_keys(ssh=False)}'
    return site.up(f'[defaults]\nmem = "100MB"\n[[nodes]]\n{node}')


@pytest.fixture(scope="module")
def small(world, stack):
    return start(world, stack)


def shell(world, site):
    return Shell(site, world.directory(), host=site.disks)


def assert_whole(site, sh, ran):
    assert sh.read("ran").split() == ran
    until(lambda: not list(site.disks.outside(site.scratch).iterdir()), "an empty scratch")
    until(lambda: not list(site.disks.outside(site.spool).glob("attempts/*")), "an empty spool")


@pytest.mark.parametrize("place", ["spool", "scratch"])
def test_a_node_with_a_full_disk_is_drained_until_there_is_space(world, small, place):
    site, sh, path = small, shell(world, small), getattr(small, place)
    first = sh.begin("sbatch --no-requeue", f"#!/bin/sh\necho $PPID > shepherd\n{sh.barrier}exit 3")
    if place == "spool":  # The result will need a new block.
        [journal] = site.disks.outside(path).glob("attempts/*[0-9]")
        with journal.open("ab") as file:
            file.write(b"\n" * (-file.tell() % os.statvfs(journal).f_bsize))
    site.disks.fill(path)
    connections = site.log().count("is connected")
    os.kill(parent_of(int(sh.read("shepherd"))), signal.SIGKILL)
    until(lambda: site.log().count("is connected") > connections, site.log)

    second = sh.submit("sbatch --no-requeue --wrap 'echo second >> ran'")
    until(lambda: f"The disk of {path} is full" in sh("scontrol show node n01"), site.log)
    sh.open_barrier()
    assert site.wait(first)["exit_status"] == 3
    assert site.job(second)["state"] == "queued"
    site.disks.free_space(path)
    assert site.wait(second)["state"] == "completed"
    assert_whole(site, sh, ["second"])


def test_mail_waits_for_space_in_its_directory(world, small):
    site, sh, mail = small, shell(world, small), small.home / "mail"
    site.disks.fill(mail)
    sh.finish("qsub -d . -m e", "true")

    def in_django(code):
        return site.fairway(
            "shell", "-v0", "-c", f"from scheduling.models import Mail; {code}"
        ).stdout

    until(lambda: "No space left" in in_django("print(Mail.objects.get().error)"))
    assert f"The disk of {mail} is nearly full" in site.fairway("doctor", check=False).stdout
    site.disks.free_space(mail)
    # As if the pause before the next try had passed.
    in_django("Mail.objects.exclude(due_at=None).update(due_at=Mail.objects.get().created_at)")
    until(lambda: list(site.disks.outside(mail).glob("*.eml")), "the mail")
    [message] = site.disks.outside(mail).iterdir()
    assert "Execution terminated" in message.read_text()


def refuses_while_full(site, sh, path):
    """Returns the job that ran meanwhile, and the browser of someone who is signed in."""
    job_id = sh.begin("sbatch --no-requeue", f"#!/bin/sh\n{sh.barrier}echo first >> ran")
    site.job(job_id)
    browser = requests.Session()
    browser.trust_env = False
    browser.get(site.fairway("login-link", ME).stdout.strip())
    browser.get(f"{site.url}/jobs/new/")
    site.disks.fill(path)
    # The database may have space of its own left. What it took then, it keeps.
    held = []
    while not (done := sh.run("sbatch --parsable --hold", LARGE)).returncode:
        held.append(done.stdout.strip())
    assert done.stderr.startswith(f"sbatch: {FULL}; try again")
    answer = site.api("POST", "jobs/", json={"script": LARGE, "workdir": str(sh.directory)})
    assert (answer.status_code, answer.json()["detail"][: len(FULL)]) == (503, FULL)
    form = {"script": LARGE, "csrfmiddlewaretoken": browser.cookies["csrftoken"]}
    page = browser.post(f"{site.url}/jobs/new/", {**form, "workdir": str(sh.directory)})
    assert (page.status_code, "database is full" in page.text) == (503, True)
    assert sh("squeue -h -o %i").split().count(str(job_id)) == 1
    sh.open_barrier()
    sh.wait_for("ran", "first")
    return job_id, held


def goes_on(site, sh, job_id, held):
    assert site.wait(job_id)["state"] == "completed"
    assert sorted(sh("squeue -h -o %i").split()) == sorted(held)
    sh.finish("sbatch", f"{LARGE}echo second >> ran")
    assert_whole(site, sh, ["first", "second"])


def test_a_full_home_refuses_new_work_and_loses_none(world, small):
    site, sh = small, shell(world, small)
    job_id, held = refuses_while_full(site, sh, site.home)
    # With no space even for its log, it outlives its services, which have none to start in.
    while not (done := sh.run("sbatch --parsable --hold --wrap true")).returncode:
        held.append(done.stdout.strip())
    done = site.fairway("site", "apply", site.site_file(QUEUES), check=False)
    # A line that has no room in the log comes before it.
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith(f"fairway: {FULL}"), (
        done
    )
    for service in (services := children_of(site.process.pid)):
        os.kill(service, signal.SIGKILL)
    printed = site.directory / "up.out"
    until(lambda: printed.read_text().count("is started again") >= len(services), printed.read_text)
    site.disks.free_space(site.home)
    goes_on(site, sh, job_id, held)

    check = "from django.db import connection as c; print(*c.cursor().execute('{}').fetchone())"
    assert (
        site.fairway("shell", "-v0", "-c", check.format("PRAGMA integrity_check")).stdout == "ok\n"
    )


@pytest.mark.needs("postgresql")
def test_a_full_postgresql_refuses_new_work_and_loses_none(world, stack):
    site = start(world, stack, postgresql=True)
    sh, data = shell(world, site), site.postgres.directory / "data"
    job_id, held = refuses_while_full(site, sh, data)
    site.disks.free_space(data)
    goes_on(site, sh, job_id, held)
    site.postgres.stop()
    assert "database does not answer" in sh.run("sbatch --wrap true").stderr
    assert site.api("GET", "jobs/").status_code == 503


def test_an_agent_is_not_half_installed_on_a_full_disk(world, small):
    small.disks.add(spool := world.path(), "2M")
    small.disks.fill(spool)
    command = [*small.disks.prefix(), sys.executable, "-I", bootstrap.__file__, spool, "n", "a.pyz"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, f"the disk of {spool} is full\n")
