"""`fairway import sacctmgr`. The lines are in the form that Slurm 22.05 writes, but for the QOS."""

from argparse import Namespace
from contextlib import suppress

import pytest
from django.contrib.auth.models import User

from portal.cli import importing
from scheduling.sitefile import exporting
from tests.compat.conftest import SCRIPT
from tests.support.commands import Commands

DUMP = """\
# Comments come first.
Cluster - 'c':Fairshare=1:QOS='normal'
QOS - 'low':UsageFactor=0.000000:PreemptMode='requeue':MaxTRESPerUser=cpu=4,gres/gpu:a100=1
QOS - 'long':Description='a: b':MaxWallDurationPerJob=2880:Preempt='low':Flags='NoReserve'
QOS - 'unused':Priority=9000
Parent - 'root'
User - 'root':DefaultAccount='root':AdminLevel='Administrator':Fairshare=1
Account - 'arts':Description='arts':Organization='arts':Fairshare=10:QOS='low'
Account - 'science':Fairshare=30:GrpTRES=cpu=500:MaxJobs=20:QOS='+low'
Parent - 'arts'
User - 'user3':Partition='p':DefaultAccount='arts':Fairshare=1
Parent - 'science'
Account - 'ice':Fairshare=2147483647:MaxTRESPerJob=cpu=8:MaxSubmitJobs=9
Account - 'ocean':DefaultQOS='long':Fairshare=2:GrpTRESMins=cpu=60000:GrpTRES=mem=64G:QOS='+long'
Parent - 'ocean'
User - 'user1':DefaultAccount='ice':Fairshare=5
User - 'user2':DefaultAccount='ocean':AdminLevel='Operator':Coordinator='ocean':MaxJobs=3:QOS='-low'
Parent - 'ice'
User - 'user1':DefaultAccount='ice':Fairshare=5
"""


@pytest.fixture
def run(loop, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(importing, "migrate", lambda: None)

    def run(text=DUMP):
        (path := tmp_path / "dump").write_text(text, newline="")
        unused = {"time_zone": "", "project": "", "bind": False}
        with suppress(SystemExit):
            importing.run(Namespace(kind="sacctmgr", files=[path], apply=True, **unused))
        return capsys.readouterr().out

    return run


@pytest.fixture
def site_file():
    return '[[nodes]]\nname = "n"\nlocal = true\ncpus = 32\nmem = "256GB"\n[[queues]]\nname = "q"'


def tables(key):
    return {table["name"]: table for table in exporting.sections()[key]}


@pytest.mark.parametrize("line_end", ["\n", "\r\n\r\n"])
def test_accounts_become_projects_with_what_they_inherit(run, line_end):
    printed = run(DUMP.replace("\n", line_end))
    assert printed.endswith("Imported.\n")
    projects, limits, qos = tables("projects"), tables("limits"), tables("qos")
    shares = {name: project["shares"] for name, project in projects.items()}
    assert shares == {"arts": 250_000, "ice": 250_000, "ocean": 500_000}
    assert (projects["ocean"]["leads"], projects["ocean"]["core_hours"]) == (["user2"], 1000)
    running = {name: limit.get("running_jobs") for name, limit in limits.items()}
    assert (running["ice-each-user"], running["ocean--user1-each-user"]) == (20, 20)
    assert running["ocean--user2-each-user"] == 3
    assert limits["low---qos-each-user"]["resources"] == {"gpu:a100": 1}
    assert (qos["low"]["charge_factor"], qos["low"]["preemption"]) == (0, "requeue")
    assert (qos["long"]["preemption_tier"], "unused" in qos) == (1, False)
    assert not User.objects.get(username="user2").is_staff
    for text in (
        "GrpTRES=cpu=500",
        "AdminLevel=Operator",
        "Partition=p",
        "noreserve",
        "QOS normal",
    ):
        assert text in printed
    assert run().endswith("There is nothing new to import.\n")


def test_jobs_get_the_defaults_and_the_refusals_of_their_associations(loop, run):
    run()
    for user, options, expected in (
        ("user1", "", ("ice", "normal")),
        ("user1", "-A ocean", ("ocean", "long")),
        ("user1", "--qos=low", ("ice", "low")),
        ("user1", "--qos=long", None),
        ("user1", "-c 9", None),
        ("user1", "-a 1-10", None),
        ("user1", "-A ocean -t 3-0", None),
        ("user1", "-A arts", None),
        ("user2", "--qos=low", None),
        ("user3", "", ("arts", "low")),
        ("user3", "--qos=normal", None),
    ):
        done = Commands(user).run(f"sbatch --parsable -t 5 {options}", SCRIPT)
        job = None if done.returncode else loop.job(int(done.stdout))
        assert (job and (job.project.name, job.qos)) == expected, (user, options, done.stderr)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("ClusterName=c", "expected a line such as"),
        ("Parent - 'nowhere'", "no earlier line has the account nowhere"),
        ("Account - 'ice'", "ice is defined twice"),
        ("Account - 'new':Fairshare=lots", "Fairshare=lots: "),
        ("Account - 'new':Description='open", "expected :Key=Value"),
        ("Cluster - 'other'", "it is a second cluster"),
    ],
)
def test_a_bad_line_changes_nothing(run, line, problem):
    before, printed = exporting.export(), run(f"{DUMP}{line}\n")
    assert f"line 20: {problem}" in printed and "Nothing was changed" in printed
    assert exporting.export() == before
