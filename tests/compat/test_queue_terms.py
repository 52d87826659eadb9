"""A queue's memory, whole nodes, hiding and Unix groups, and the weights of nodes."""

import grp
import os
import pwd
import random
import re

import pytest

from scheduling.core.units import GB
from scheduling.models import Attempt, Profile
from scheduling.sitefile import exporting
from scheduling.sitefile.schema import SiteFileError
from tests.compat.conftest import SCRIPT


@pytest.fixture
def site_file():
    nodes = "".join(
        f'[[nodes]]\nname = "n{n}"\nssh = "root@n{n}.invalid"\ncpus = 16\nmem = "64GB"\n'
        for n in (1, 2, 3, 4)
    )
    return f"""{nodes}
        [[queues]]
        name = "plain"
        [[queues]]
        name = "capped"
        default_mem_per_core = "1GB"
        max_mem_per_core = "2GB"
        [[queues]]
        name = "small"
        max_mem_per_node = "16GB"
        [[queues]]
        name = "whole"
        exclusive = true
        hidden = true
        [[projects]]
        name = "general"
        open = true
        """


def granted(cli, line):
    """Run a job, and return its cores and gigabytes on each node."""
    job_id = cli.submit(line, SCRIPT)
    shares = Attempt.objects.get(job=job_id).shares
    cli(f"scancel {job_id}")
    cli.loop.advance(30)
    return [(share.ncpus, share.mem_bytes / GB) for share in shares]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sbatch -p capped -c 3", [(3, 3)]),
        ("sbatch -p capped --mem=7G", [(4, 7)]),
        ("sbatch -p capped -n 2 --mem-per-cpu=6G", [(6, 12)]),
        ("sbatch -p capped -c 2 --mem=0", [(2, 4)]),
        ("sbatch -p capped,plain --mem=7G", [(4, 7)]),
        ("qsub -q capped -l select=1:ncpus=1:mem=5gb", [(3, 5)]),
        ("sbatch -p small -N 1 -n 8", [(8, 16)]),
        ("sbatch -p small --mem=0", [(1, 16)]),
        ("sbatch -p small -n 4 --mem-per-cpu=8G", [(2, 16), (2, 16)]),
        ("sbatch -p whole", [(16, 64)]),
        ("qsub -q whole", [(16, 64)]),
    ],
)
def test_a_job_is_sized_for_its_queue(cli, line, expected):
    assert granted(cli, line) == expected


def test_no_job_that_is_accepted_passes_a_queues_memory(cli):
    generator = random.Random(1)
    for _ in range(40):
        queue = generator.choice(["capped", "small", "small,capped", "capped,whole"])
        memory = generator.choice(["", "--mem={}G", "--mem-per-cpu={}G"])
        size = generator.choice(["", "-N 2", "-N 1", "--ntasks-per-node=2"])
        size += f" -n {generator.randint(2, 6)} -c {generator.randint(1, 3)}"
        line = f"sbatch -p {queue} {size} {memory.format(generator.randint(1, 20))}"
        if cli.run(f"{line} --test-only", SCRIPT).returncode == 0:
            shares = granted(cli, line)
            cores, gigabytes = map(sum, zip(*shares, strict=True))
            in_queue = Attempt.objects.latest("id").queue
            assert in_queue != "small" or max(each for _, each in shares) <= 16, line
            assert in_queue != "capped" or gigabytes <= 2 * cores, line
            assert in_queue != "whole" or {each for each, _ in shares} == {16}, line


def test_the_owner_is_told(cli):
    assert "gets 4 cores, because" in cli.run("sbatch -p capped --mem=7G", SCRIPT).stderr
    refused = cli.run("sbatch -p small --mem=17G", SCRIPT).stderr
    assert "17 GB of memory on a node; the limit in the queue small is 16 GB" in refused
    assert "DefMemPerCPU=1024 MaxMemPerCPU=2048" in cli("scontrol show partition capped")


def test_a_job_that_leaves_an_exclusive_queue_gives_up_whole_nodes(loop, cli):
    for options, cores in (("", 1), ("--exclusive", 16)):
        job_id = cli.submit(f"sbatch -H -p whole {options}", SCRIPT)
        cli(f"scontrol update JobId={job_id} Partition=plain")
        cli(f"scontrol release {job_id}")
        assert Attempt.objects.get(job=job_id).ncpus == cores


def test_a_hidden_queue_is_listed_only_when_asked_for(cli):
    assert cli("sinfo -h -o %R").split() == ["plain", "capped", "small"]
    assert "whole" in cli("sinfo -ah -o %R").split()
    assert cli("sinfo -h -p whole -o %R") == "whole\n"
    assert re.search("Hidden=YES.*EXCLUSIVE", cli("scontrol -o show partition whole"))


def test_a_queue_may_be_for_a_unix_group(loop, cli):
    mine = grp.getgrgid(pwd.getpwuid(os.getuid()).pw_gid).gr_name
    job_id = cli.submit("sbatch -H", SCRIPT)
    account = Profile.objects.filter(user=loop.job(job_id).owner)
    for name, groups, status in (
        ("no-such-account", [mine], 1),
        (pwd.getpwuid(os.getuid()).pw_name, ["no-such-group"], 1),
        (pwd.getpwuid(os.getuid()).pw_name, ["no-such-group", mine], 0),
    ):
        account.update(account=name)
        loop.apply(queues=[{"name": "plain", "unix_groups": groups}])
        done = cli.run("sbatch -p plain", SCRIPT)
        assert (done.returncode, "is not open to" in done.stderr) == (status, bool(status))


def test_the_lightest_nodes_are_used_first(loop, cli):
    loop.apply(nodes=[{"name": "n1", "weight": 50}, {"name": "n2", "weight": 9}])
    jobs = [cli.submit(f"sbatch {size}", SCRIPT) for size in ("-n 32", "-c 16", "-c 1")]
    nodes = [Attempt.objects.get(job=job_id).node_names for job_id in jobs]
    assert nodes == [["n3", "n4"], ["n2"], ["n1"]]
    assert cli("sinfo -h -p plain -o '%w %N' -S N").split() == [
        "50",
        "n1",
        "9",
        "n2",
        "1",
        "n[3-4]",
    ]


def test_the_settings_are_checked_and_exported(loop):
    with pytest.raises(SiteFileError, match="above the queue's limit"):
        loop.apply(queues=[{"name": "capped", "default_mem_per_core": "3GB"}])
    assert 'max_mem_per_node = "16GB"' in exporting.export()
