"""Listings of any size: read in chunks, written as they are made, and ended with their client."""

import json
import random
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.db.models.signals import post_init
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from portal.client import wire
from portal.client.server_connection import read_answer
from portal.commands import server
from portal.commands.common import call as call_module
from portal.commands.common import chunks, sorted_lines
from portal.commands.common.call import Call
from portal.commands.pbs import attributes
from portal.commands.slurm import squeue
from scheduling.db.slices import ClientGoneError, watching_client
from scheduling.models import Task
from tests.support.clock import frozen_at

SLURM = (
    *("squeue", "squeue -r -t all", "squeue -r -S -t,-i", "squeue -S j,-M -o %all", "squeue -s"),
    *("squeue -j 2_3,2_[5-9],1,4 -t all", "sacct", "sacct --array -X -D", "sacct -j 2_2,2_11,3"),
    *("sprio -S -i", "scontrol show job", "scontrol show job 2_2", "sinfo -N"),
)
PBS = (
    *(
        "qstat",
        "qstat -x -t",
        "qstat -f -x -t -F json",
        "qstat -f 2[]",
        "qstat -s -t -J",
        "qstat -Q",
    ),
    *(
        "qstat -x 5 2[9] 1 2[2] 2[]",
        "qselect -x -T",
        "qselect -s H",
        "tracejob 2[]",
        "pbsnodes -a",
        "pbsnodes -a -S -j",
    ),
)
SGE = (
    *("qstat", "qstat -g d -r", "qstat -xml -g d", "qstat -f", "qstat -f -xml", "qstat -j"),
    *("qstat -j *", "qstat -xml -j 2,4", "qacct -j", "qacct -o", "qhost -j -q"),
)


@pytest.fixture
def mixed(cli, loop):
    """Finished, running and waiting jobs, and an array whose rows' indices interleave."""
    cli.finish("sbatch -J over --wrap x")
    array = cli.submit("sbatch -a 1-20%2 --wrap x")
    for _ in range(4):
        loop.end(array)
    cli(f"scontrol hold {array}_[9,11,13,17]")
    cli(f"scancel {array}_[10,14]")
    cli.submit("sbatch -J runs --wrap x")
    for options in ("-H -J b10", "-H -J b9", "-H -a 1-3", "-d afterok:3", "-H -t 5", "-H -J b9"):
        cli.submit(f"sbatch {options} --wrap x")
    with frozen_at(timezone.now()):
        yield


@pytest.fixture
def small_parts(monkeypatch):
    """Have commands write in small parts, although the whole test is in one transaction."""
    monkeypatch.setattr(call_module, "FLUSH_BYTES", 2000)
    monkeypatch.setattr(call_module, "connection", SimpleNamespace(in_atomic_block=False))


def every_listing(cli):
    lines = [(line, "pbs") for line in SLURM + PBS] + [(line, "sge") for line in SGE]
    return {f"{flavour} {line}": cli(line, FAIRWAY_FLAVOUR=flavour) for line, flavour in lines}


def make_call(cli, line):
    name, *arguments = line.split()
    fields = [("name", name), ("arguments", "".join(f"{word}\0" for word in arguments))]
    user = User.objects.get(username=cli.account)
    return Call([(key, text.encode()) for key, text in fields], user)


def test_small_chunks_give_the_same_text_as_one(cli, mixed, monkeypatch):
    whole = every_listing(cli)
    monkeypatch.setattr(chunks, "ROWS", 2)
    monkeypatch.setattr(squeue, "GROUPED_JOBS", 3)
    monkeypatch.setattr(sorted_lines, "MEMORY_BYTES", 600)
    assert every_listing(cli) == whole
    assert all(whole.values())
    document = whole["pbs qstat -f -x -t -F json"]
    assert document == json.dumps(json.loads(document), indent=4) + "\n"
    assert len(json.loads(document)["Jobs"]) == 9 + 20 + 3
    assert len(ElementTree.fromstring(whole["sge qstat -xml -g d"]).findall(".//job_list")) == 19
    indices = cli("sacct --array -X -n -P -j 2 -o jobid").split()
    assert indices == [f"2_{index}" for index in range(1, 21)]


def test_one_task_of_a_large_array_is_listed_without_reading_the_finished_ones(
    cli, mixed, monkeypatch
):
    monkeypatch.setattr(chunks, "ROWS", 2)
    read = []

    def record(instance, **_):
        read.extend([instance.first_index] if instance.is_finished and instance.runs else [])

    post_init.connect(record, Task)
    try:
        assert cli("sacct -X -n -P -j 2_3 -o jobid,state") == "2_3|COMPLETED\n"
    finally:
        post_init.disconnect(record, Task)
    assert read == [3]


@pytest.mark.parametrize(
    "line", ["qstat -f -t", "qstat -f -t -F json", "qstat -t 1[]", "qselect -T", "sacct --array"]
)
def test_output_comes_at_once_and_ends_with_a_failed_write(cli, small_parts, line):
    cli.submit("sbatch -H -a 1-1000 --wrap x")
    parts = []

    def write(data):
        parts.append(data)
        if len(parts) == 3:
            raise BrokenPipeError

    with CaptureQueriesContext(connection) as queries:
        server.answer(make_call(cli, line), write)
    assert len(parts) == 3
    assert max(map(len, parts)) < 6000 and len(queries) < 50


@pytest.mark.parametrize("line", ["squeue -r", "squeue -r -S -i", "qstat -g d", "qstat -t -r"])
def test_a_listing_that_has_written_nothing_yet_ends_when_its_client_has_gone(
    cli, line, monkeypatch
):
    monkeypatch.setattr(chunks, "ROWS", 10)
    cli.submit("sbatch -H -a 1-1000 --wrap x")
    with watching_client(lambda: True), pytest.raises(ClientGoneError):
        server.respond(make_call(cli, line))


def test_an_error_after_the_first_part_is_reported_after_all_the_output(
    cli, small_parts, monkeypatch
):
    cli.submit("sbatch -H -a 1-20 --wrap x")
    describe = attributes.job_attributes
    monkeypatch.setattr(
        attributes,
        "job_attributes",
        lambda entry, call: 1 / (entry.tasks[0].first_index - 10) and describe(entry, call),
    )
    parts = []
    server.answer(make_call(cli, "qstat -f -t"), parts.append)
    fields = wire.unpack(b"".join(parts))
    assert len(parts) > 1
    assert b"".join(text for name, text in fields if name == "stdout").count(b"Job Id") == 10
    assert [name for name, _ in fields[-3:]] == ["stderr", "exit", "end"]
    assert fields[-2] == ("exit", b"1")


def test_the_client_acts_only_on_whole_parts_and_notices_any_cut():
    first = wire.pack([("stdout", b"end 0\n"), ("flush", b"")])
    answer = first + wire.pack([("stdout", b"more"), ("exit", b"0"), ("end", b"")])
    for length in range(len(answer)):
        fields = []
        with pytest.raises(ValueError, match="cut short"):
            fields += read_answer(bytes([byte]) for byte in answer[:length])
        assert fields == [("stdout", b"end 0\n")] * (length >= len(first))


def test_lines_that_do_not_fit_in_memory_are_sorted_stably(monkeypatch):
    monkeypatch.setattr(sorted_lines, "MEMORY_BYTES", 5000)
    monkeypatch.setattr(sorted_lines, "_BLOCK_BYTES", 1000)
    keys = [*range(100), *random.Random(1).choices(range(100), k=500)]
    with sorted_lines.SortedLines() as lines:
        for position, key in enumerate(keys):
            lines.add([key], [str(position)])
        assert [*map(int, lines)] == sorted(range(len(keys)), key=keys.__getitem__)


def test_input_past_a_limit_is_refused_by_its_size(cli, monkeypatch):
    def refusal(line, **variables):
        done = cli.run(line, **variables)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr

    assert "500 columns at most" in refusal("squeue -o " + "%9999i" * 501)
    assert "500 columns at most" in refusal("sacct -o " + "all," * 20)
    assert "the environment may be 2 MB at most" in refusal("squeue", LONG="x" * 2**21)
    monkeypatch.setattr(call_module, "MAX_LIST_BYTES", 1000)
    assert "the arguments may be" in refusal("scancel" + " 1" * 501)
    with pytest.raises(ValueError, match="too many"):
        wire.unpack(b"a 0\n" * 101, server.MAX_FIELDS)


def test_the_api_refuses_json_by_its_number_of_values_but_not_by_commas_in_a_script(cli):
    answer = cli.api("POST", "jobs/", "[" + "[]," * 300_000 + "[]]")
    assert (answer.status_code, "500,000 values" in answer.text) == (400, True)
    assert cli.api("POST", "jobs/", {"script": "#!/bin/sh\n:" + ',"' * 600_000}).status_code == 201
    answer = cli.api("POST", "jobs/", " " * (2**25 + 1))
    assert (answer.status_code, "32 MB at most" in answer.text) == (413, True)
