"""`fairway up`, `/health` and `fairway doctor` on processes that die, and upgrades beneath them."""

import subprocess
import sys

import pytest
import requests

from portal.monitoring.processes import diagnose
from scheduling import process_records
from scheduling.process_records import ProcessRecord
from tests.backup.support import execute, migrated
from tests.support.waiting import free_port, until

# Fairway, with a fault in a part for as long as the home has a file of that part's name.
FAULTY = """
from portal import cli
from portal.config import home
set_up = cli.set_up_django

def broken(part, owner, name, when=lambda *_: True):
    real = getattr(owner, name)
    def call(*arguments, **options):
        if (home.HOME / part).exists() and when(*arguments):
            raise LookupError(f"the {part} is broken, password=hunter2")
        return real(*arguments, **options)
    setattr(owner, name, call)

def with_faults():
    set_up()
    from django_q.brokers.orm import ORM
    from portal import gateway
    from portal.server import worker
    from scheduling.loop.scheduler import Scheduler
    broken("loop", Scheduler, "do_background_work", lambda scheduler: scheduler._heartbeat_at)
    broken("gateway", gateway.browsers, "listen")
    broken("tasks", ORM, "ping")
    broken("web", worker.Worker, "notify")

cli.set_up_django = with_faults
cli.main()
"""


def faulty(site):
    migrated(site.with_short_timers()).public_key()
    find_source = f"import sys; sys.path.insert(0, {str(site.source)!r})"
    site.program, site.port = [sys.executable, "-c", find_source + FAULTY], free_port()
    site.url = f"http://127.0.0.1:{site.port}"
    return site


def start(site, *arguments):
    """Start a command, and return a function that reads all that it has printed."""
    with open(output := site.directory / "printed", "w") as file:
        command = site.command(*arguments, "--port", site.port)
        site.process = subprocess.Popen(command, env=site.environment, stdout=file, stderr=file)
    return output.read_text


def health(site):
    with requests.Session() as session:
        session.trust_env = False
        answer = session.get(f"{site.url}/health", timeout=60)
    assert answer.status_code == (200 if answer.json()["status"] == "ok" else 503)
    return answer.json()


def doctor(site):
    done = site.fairway("doctor", check=False)
    return done.stdout if done.returncode else ""


def test_up_is_not_ready_until_every_part_is_and_all_three_name_the_cause(new_site):
    site = faulty(new_site())
    titles = {"web": "web server", "gateway": "gateway", "tasks": "task worker"}
    for part in titles:
        (site.home / part).touch()
    printed = start(site, "up")
    for part in ("web", "gateway"):
        cause = f"keeps dying (LookupError): the {part} is broken, password=[hidden]"
        until(lambda text=f"{titles[part]} {cause}": text in printed(), printed)
    until(lambda: "the task worker keeps dying (LookupError)" in printed(), printed)
    found = doctor(site)
    assert [title for title in titles.values() if f"The {title} keeps dying" not in found] == []
    assert "the tasks is broken" in found

    (site.home / "web").unlink()
    answer = until(lambda: "web" not in (answer := health(site)) and answer)
    assert [answer[part] for part in ("status", "gateway", "tasks", "loop")] == ["failing"] * 4
    assert answer["causes"]["gateway"] == "keeps dying (LookupError)"
    assert "Fairway is ready" not in printed()

    for part in ("gateway", "tasks"):
        (site.home / part).unlink()
    until(lambda: "Fairway is ready" in printed(), printed)
    assert health(site) == {"status": "ok", "database": "ok", "loop": "ok"}


@pytest.mark.needs("postgresql")
def test_a_loop_that_beats_and_dies_shows_on_another_controller(new_site):
    first = faulty(new_site("postgresql")).up()
    second = new_site().with_short_timers().join(first)
    second.port = free_port()
    second.url, printed = f"http://127.0.0.1:{second.port}", start(second, "serve", "web")
    until(lambda: "Fairway is ready" in printed(), printed)
    assert health(second)["status"] == "ok"
    assert "The scheduler service is not running on this controller" in doctor(second)

    (first.home / "loop").touch()
    for site in (first, second):
        expected = {"loop": "keeps dying (LookupError)"}
        until(lambda site=site, expected=expected: health(site).get("causes") == expected)
    assert health(second)["loop"] == "failing"
    cause = "scheduling loop keeps dying (LookupError): the loop is broken"
    assert cause in (first.directory / "up.out").read_text()
    found = doctor(second)
    assert f"{first.home}, the {cause}" in found and "No scheduler is running" not in found

    (first.home / "loop").unlink()
    until(lambda: health(second)["status"] == health(first)["status"] == "ok")


@pytest.mark.parametrize(
    ("ends", "now", "keeps_dying"),
    [
        ([1000], 1001, False),
        ([1000, 1000.01, 1000.02, 1000.03], 1001, False),  # Four workers, killed together.
        ([1000, 1001, 1002], 1003, True),
        ([1000, 1001, 1002], 1008, False),
        ([1000, 1120, 1240], 1359, True),  # A pass that hangs, again and again.
        ([1000, 1200, 1201], 1207, False),
        ([1000, 5000, 9000], 9001, False),
    ],
)
def test_a_part_keeps_dying_until_it_has_outlived_its_pattern(ends, now, keeps_dying):
    records = [*(ProcessRecord(True, end) for end in ends), ProcessRecord(is_ready=True)]
    trouble = diagnose("web", records, now)
    assert (trouble and trouble.summary) == ("keeps dying (killed)" if keeps_dying else None)


def test_a_process_whose_record_cannot_be_written_is_ready_once_it_can(
    settings, tmp_path, monkeypatch
):
    settings.PRIVATE_DIR = tmp_path
    monkeypatch.setattr(process_records, "_own_descriptor", None)
    monkeypatch.setattr(process_records, "_part", "")
    (obstacle := tmp_path / "processes").touch()
    process_records.register("tasks")
    process_records.record_ready()
    obstacle.unlink()
    until(lambda: process_records.read("tasks") == [ProcessRecord(is_ready=True)])


@pytest.mark.both_setups
def test_a_database_is_not_migrated_beneath_a_running_site(new_site, setup):
    site = new_site(setup).with_short_timers().up()
    site.public_key()
    for table in ("rehearsal", "processfault", "longhold", "lockbucket"):
        execute(site, f"DROP TABLE portal_{table}")
    execute(site, "DELETE FROM django_migrations WHERE app = 'portal'")  # As in the first release.
    elsewhere = new_site().with_short_timers().join(site) if site.database_url else None
    commands = [("serve", "web"), ("doctor",)] if elsewhere else [("migrate",), ("site", "export")]
    for command in commands:
        done = (elsewhere or site).fairway(*command, check=False)
        assert done.returncode == 1 and "an earlier one is still running" in done.stderr
    assert not execute(site, "SELECT 1 FROM django_migrations WHERE app = 'portal'")
    site.down()
    site.fairway("site", "export")
    assert execute(site, "SELECT 1 FROM django_migrations WHERE app = 'portal'")
