"""`fairway import slurm-conf`: what is carried over, what is listed, and what is refused."""

import os
import subprocess
import tomllib
from argparse import Namespace
from contextlib import suppress

import pytest

from nodes.models import Node
from nodes.ssh import transport
from portal.cli import importing
from scheduling.core.units import MB
from scheduling.importing.report import Report
from scheduling.importing.slurm import reading
from scheduling.models import Limit, Qos, Queue, Resource, Site
from scheduling.sitefile import applying, exporting, schema

DAY = 86400
FILES = {
    "slurm.conf": """\
# A small centre.
ClusterName=Harbour
SlurmctldHost=ctl1(10.0.0.1)
KillWait = 45
PrivateData=jobs,nodes
JobRequeue=0
NoSuchKey=1
Licenses=matlab:10,ansys@flex:4
PriorityType=priority/multifactor
PriorityWeightAge=1000 PriorityMaxAge=14-0 PriorityWeightFairshare=9000
PriorityWeightPartition=500 PriorityDecayHalfLife=3-0 PriorityFlags=MAX_TRES
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
DefMemPerCPU=2000
Prolog=DIRECTORY/prolog.d/*
Include /etc/slurm/%c/nodes.conf
NodeSet=cards Feature=cuda
PartitionName=DEFAULT MaxTime=2-0 State=UP
PartitionName=main Nodes=r[1-2]n[01-03],cards Default=YES DefaultTime=30 MaxNodes=2 \\
    MaxMemPerCPU=4000 AllowQos=normal,long   # Most jobs.
PartitionName=owners Nodes=cards PriorityTier=10 PriorityJobFactor=2 PreemptMode=OFF \\
    AllowGroups=lab Hidden=YES OverSubscribe=EXCLUSIVE MaxTime=INFINITE DenyQos=long
PartitionName=staff Nodes=ALL DenyAccounts=students TRESBillingWeights="Mem=.25G,GRES/gpu:t4=4"
""",
    "harbour/nodes.conf": """\
NodeName=DEFAULT Sockets=2 CoresPerSocket=8 ThreadsPerCore=2 RealMemory=66000 MemSpecLimit=2000
NodeName=r[1-2]n[01-03] CPUs=16 TmpDisk=1000
nodename=g1 CoreSpecCount=1 weight=50 Feature="cuda,ib" Gres=gpu:A100:2,gpu:t4:1,fpga:2
""",
    "gres.conf": "AutoDetect=nvml\nName=gpu Type=t4 File=/dev/nvidia2\n"
    "NodeName=g1 Name=gpu Type=a100 File=/dev/nvidia[0-1] Cores=0-7\n",
    "topology.conf": "SwitchName=s1 Nodes=r1n[01-03]\nSwitchName=top Switches=s1\n",
}


@pytest.fixture
def run(db, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(importing, "migrate", lambda: None)

    def run(apply=True, change=lambda text: text, **files):
        for name, text in (FILES | files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            text = change(text.replace("DIRECTORY", str(tmp_path)))
            (tmp_path / name).write_bytes(text.encode())
        unused = {"time_zone": "", "project": "", "bind": False}
        options = Namespace(kind="slurm-conf", files=[tmp_path / "slurm.conf"], **unused)
        with suppress(SystemExit):
            importing.run(Namespace(**vars(options), apply=apply))
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("change", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n", 5)])
def test_the_settings_carry_over(run, change):
    assert run(change=change).endswith("Imported.\n")
    site, (main, owners, staff) = Site.objects.get(), Queue.objects.all()
    assert (site.name, site.kill_delay_seconds, site.private_jobs) == ("harbour", 45, True)
    assert (site.default_queue, site.fair_share_points, site.age_points) == (main, 9000, 500)
    assert (main.default_walltime_seconds, main.max_walltime_seconds) == (1800, 48 * 3600)
    assert (main.default_mem_per_core_bytes, main.max_mem_per_core_bytes) == (2000 * MB, 4000 * MB)
    assert (main.nodes.count(), main.tier, main.preemption, main.priority) == (7, 0, "requeue", 250)
    assert ([*map(str, owners.nodes.all())], owners.tier, owners.preemption) == (["g1"], 1, "")
    assert owners.hidden and owners.exclusive and owners.max_walltime_seconds is None
    assert (owners.unix_groups, owners.enabled, staff.enabled) == (["lab"], True, False)
    assert [*Qos.objects.get(name="long").queues.all()] == [main, staff]
    assert (site.age_ceiling_seconds, site.fair_share_half_life_seconds) == (14 * DAY, 3 * DAY)
    assert (main.billing, main.billing_weights, staff.billing) == ("sum", {}, "max")
    assert staff.billing_weights == {"cores": 0, "mem_gb": 0.25, "gpus": 0, "gpu:t4": 4}
    assert Limit.objects.values_list("queue", "per", "nodes").get() == (main.pk, "job", 2)
    plain, cards = Node.objects.get(name="r1n03"), Node.objects.get(name="g1")
    assert (plain.cpus, plain.mem_bytes) == (16, 64000 * MB)
    assert plain.resources == {"scratch": "1000MB", "switch": "s1"}
    assert (cards.cpus, cards.weight, cards.features) == (30, 50, ["cuda", "ib"])
    assert cards.gpu_devices == ["/dev/nvidia2", "/dev/nvidia0", "/dev/nvidia1"]
    assert (cards.gpu_types, cards.resources) == (["t4", "a100", "a100"], {"fpga": 2})
    assert Resource.objects.get(name="matlab").total == 10
    assert run().endswith("There is nothing new to import.\n")


def test_a_preview_lists_what_falls_short_and_changes_nothing(run, tmp_path):
    before, printed = exporting.export(), run(apply=False)
    assert exporting.export() == before
    sections = dict(part.split(":\n", 1) for part in printed.split("\n\n")[1:-1])
    for title, texts in {
        "Not carried over": ["line 6: JobRequeue=0", "NoSuchKey", "DenyAccounts", "Switches=s1"],
        "Carried over in part": ["PrivateData", "Licenses", "AllowQos", "SwitchName=s1"],
        "Not needed": ["SlurmctldHost", "gres.conf, line 1: AutoDetect"],
        "Changes": ["add queue main", "r1n[01-03]"],
    }.items():
        assert [text for text in texts if text not in sections[title]] == [], title
    counted = sum(int(line.split()[-1]) for line in printed.splitlines() if "Settings " in line)
    assert counted == len(reading.Conf(tmp_path / "slurm.conf", Report(True)).all_settings)


def test_a_known_node_keeps_its_login_and_a_new_one_is_never_contacted(run):
    applying.apply(schema.parse({"nodes": [{"name": "g1", "ssh": "root@g1.invalid"}]}))
    run()
    known, new = Node.objects.get(name="g1"), Node.objects.get(name="r1n01")
    assert (known.ssh, known.drained, new.drained) == ("root@g1.invalid", False, True)
    with pytest.raises(transport.NodeError, match="no login yet"):
        transport.connect(new.target("site"))
    exported = exporting.export()
    applying.apply(schema.parse(tomllib.loads(exported)))
    assert exporting.export() == exported


def test_a_prolog_gets_slurms_variables(run, tmp_path):
    run(**{f"prolog.d/{n}": f"#!/bin/sh\necho {n} $SLURM_JOB_ID $SLURM_JOB_UID\n" for n in "ab"})
    for script in (tmp_path / "prolog.d").iterdir():
        script.chmod(0o755)
    variables = {"FAIRWAY_JOB_ID": "7", "FAIRWAY_JOB_USER": "root", "PATH": os.defpath}
    printed = subprocess.check_output(Site.objects.get().prolog, shell=True, env=variables)
    assert printed == b"b 7 0\na 7 0\n"


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("Some words", "line 24: expected Key=Value at 'Some words'"),
        ("PartitionName=x Nodes=n9", "line 24: Nodes=n9: no NodeName defines n9"),
        ("PartitionName=x Nodes=g1 MaxTime=soon", "line 24: MaxTime=soon: "),
        ("PartitionName=main Nodes=g1", "line 24: PartitionName=main: it is defined twice"),
        ("NodeName=g1", "line 24: NodeName=g1: g1 is defined twice"),
        ("NodeName=x[1-999999]", "line 24: NodeName=x[1-999999]: a list may name"),
        ("NodeName=x CPUs=many", "line 24: CPUs=many: "),
        ("Include slurm.conf", "line 24: slurm.conf includes itself"),
        ("Include other.conf", "line 24: there is no file other.conf"),
        ("PartitionName=x Nodes=g1 MaxTime=5 DefaultTime=6", 'queues "x", default_walltime'),
    ],
)
def test_a_bad_file_changes_nothing(run, line, problem):
    before = exporting.export()
    printed = run(**{"slurm.conf": f"{FILES['slurm.conf']}{line}\n"})
    assert problem in printed and "Nothing was changed" in printed
    assert exporting.export() == before
