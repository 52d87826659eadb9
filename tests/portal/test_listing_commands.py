"""The commands that list, in this process: the same text from grouped as from whole rows."""

import importlib
from datetime import timedelta

import pytest
from django.apps import apps
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from portal.commands.common import pending_rows
from portal.commands.slurm import squeue_fields
from scheduling.models import Job, Queue
from tests.support import history
from tests.support.clock import frozen_at
from tests.support.commands import Commands

EVERY_NAME = ",".join(field.names.split()[0] + ":|" for field in squeue_fields.FIELDS)
TABLES = ("squeue", "squeue -l -p cpu -t PD", "squeue -o %m", "qstat", "qstat -a", "sge qstat -u *")


def run(line):
    flavour = "sge" if line.startswith("sge ") else "pbs"
    return Commands("boss", FAIRWAY_FLAVOUR=flavour)(line.removeprefix("sge "))


@pytest.fixture
def now():
    """The clock stands still, since listings show the time and how long jobs have run."""
    with frozen_at(timezone.now()):
        yield timezone.now()


@pytest.fixture
def backlog(as_, now):
    Queue.objects.create(name="long")
    start = now - timedelta(hours=1)
    history.ran(history.submitted("owner", "-J over", start), now - timedelta(minutes=2), 60)
    history.ran(history.submitted("owner", "-J runs -t 300", start), start, None)
    history.ran(history.submitted("lead", "-J some -a 1-4%1", start), start, None)
    for number, options in enumerate(
        (
            *("", "-c 2 --mem 1G -t 5", "-H", "-H -p long", "-p long,cpu", "-p entry", "-a 1-3 -H"),
            *("-d afterok:2", "-d afterok:3", "--begin now+1hour", "--begin now+2hours --nice=5"),
        )
    ):
        history.submitted(("owner", "lead")[number % 2], f"-J é%s{number} {options}", now)
    for number in range(6):  # Two groups, mixed, whose members differ in all that they can.
        options = (
            f"-J 'group {number}%s\"' -t 7 -c {1 + number % 2} --mem {number + 1}M --nice={number}"
        )
        options += (
            f" --comment c{number} -D /{number} -o {number} -p {('cpu', 'entry')[number > 3]}"
        )
        history.submitted("owner", options, now - timedelta(minutes=number))
    Job.objects.filter(name="é%s0").update(wait_code="resources", wait_reason="Waiting for cores")


def test_grouped_rows_read_as_whole_rows_do(backlog, monkeypatch):
    lines = (
        *TABLES,
        *(f"squeue -t all -O {EVERY_NAME}", "squeue -r -S -r,j", "squeue --start", "squeue -s"),
        *(
            "squeue -r",
            "squeue -o %all",
            "squeue -O ,",
            "squeue -o %.3j%%%3i|",
            "squeue -t PD,R -w n1",
        ),
        *("squeue -p entry", "squeue -j 5,6,3_2", "sprio -l", "qstat -x -t", "qstat -p long"),
        *("qstat -s -n -w", "qstat -i", "sge qstat -u * -r -g d", "sge qstat -u * -xml -s h"),
        *("sge qstat -u * -f", "sge qstat -u * -j", "sge qstat -u * -q long", "sge qstat 5 6"),
    )
    grouped = {line: run(line) for line in lines}
    monkeypatch.setattr(pending_rows, "load_groups", lambda jobs: ([], [job.id for job in jobs]))
    assert grouped == {line: run(line) for line in lines}
    assert all(grouped.values())
    assert run("squeue -h -n é%s0,é%s1,é%s4 -o '%P %r 100%'").splitlines() == [
        "cpu Resources 100%",
        "cpu None 100%",
        "long,cpu None 100%",
    ]
    assert run("squeue -h -p entry -o %j") == 'é%s5\ngroup 4%s"\ngroup 5%s"\n'
    assert run("squeue -h -t R -o %i").split() == ["2", "3_1"]


def test_queries_do_not_grow_with_the_jobs_and_none_writes(backlog):
    def counts():
        for line in (*TABLES, "qstat -Q", "sinfo", "pbsnodes", "qhost -j", "sge qstat -f -u *"):
            with CaptureQueriesContext(connection) as queries:
                run(line)
            reads = ("SELECT", "DECLARE")  # On PostgreSQL, `iterator` declares a cursor.
            assert all(q["sql"].startswith(reads) and "UPDATE" not in q["sql"] for q in queries)
            yield line, len(queries)

    run("squeue")
    before, now = dict(counts()), timezone.now()
    history.submitted("owner", "-J another -c 3", now)
    history.ran(history.submitted("lead", "", now), now, None)
    assert dict(counts()) == before


def test_the_migration_copies_the_queues_that_a_job_may_choose_from(backlog):
    wanted = dict(Job.objects.values_list("id", "queue_choices"))
    Job.objects.update(queue_choices="")
    importlib.import_module("scheduling.migrations.0014_listing").copy_queue_choices(apps, None)
    assert dict(Job.objects.values_list("id", "queue_choices")) == wanted
    assert set(wanted.values()) == {"", "long,cpu"}
