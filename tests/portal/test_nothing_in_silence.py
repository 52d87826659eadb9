"""What a job asks for is honoured, or its owner is told. No loop runs."""

import pytest
from django.utils import timezone

from scheduling.models import Attempt, Job
from scheduling.sitefile import applying, schema
from tests.support.commands import Commands
from tests.support.history import ran, submitted


def call(line, script="#!/bin/sh\ntrue\n", **more):
    """The exit status of the owner's command, and its standard error."""
    commands = Commands("owner")
    commands.fields = {"script": script, **more}
    done = commands.run(line)
    return done.returncode, done.stderr


@pytest.mark.parametrize("directive", ["#SBATCH -t 5", "#PBS -l walltime=300"])
def test_directives_that_all_follow_a_command_get_a_warning(as_, api, directive):
    script = f"#!/bin/sh\nset -e\n{directive}\n"
    warning = f"line 3: this {directive.split()[0]} is not read: it comes after the first command"
    [given] = api("post", "jobs/", {"script": script}, user="owner").json()["warnings"]
    assert given.startswith(warning)
    page = as_("owner").post("/jobs/new/", {"script": script}, follow=True)
    assert warning in page.text.lower().replace("#sbatch", "#SBATCH").replace("#pbs", "#PBS")
    plain = api("post", "jobs/", {"script": "#!/usr/bin/python3\npass\n"}, user="owner")
    assert plain.json()["warnings"] == []


def test_another_servers_job_is_not_ours_of_that_number(as_):
    job = submitted("owner", "", timezone.now())
    for line in (
        f"qdel {job}.other",
        f"qhold {job}.fairway@other",
        f"qalter -N changed {job}.other.example.org",
        f"qstat {job}.other",
        f"qsub -W depend=afterok:{job}.other",
    ):
        status, said = call(line)
        assert status and f"{job}." in said, line
    assert [(each.state, each.name) for each in Job.objects.all()] == [("queued", "job")]
    assert call(f"qdel {job}.Fairway.example.org") == (0, "")
    assert Job.objects.get().state == "cancelled"


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("qsub -o laptop.example.org:/a/b", "the host has no effect: the job's node uses /a/b"),
        ("qsub -cwd -e n07:/a/b", "the host has no effect"),
        ("qsub -o head.example.org:/a/b -e localhost:c", ""),
        ("qsub -l cput=100", "limits each process"),
        ("qsub -l pcput=100", ""),
        ("qsub -l place=scatter:group=row", "this site has no text or flag resource called row"),
        ("qsub -l select=5:ncpus=1,place=scatter:group=rack", "no nodes that have the same rack"),
        ("sbatch -C x*1", "counts have no effect"),
    ],
)
def test_what_has_no_effect_gets_a_warning(racks, line, warning):
    status, said = call(line)
    assert status == 0 and warning in said and bool(said) == bool(warning)


@pytest.fixture
def racks(as_):
    """Each rack has a feature too. The nodes that come first, and are largest, are in both."""
    nodes = [
        {"name": name, "ssh": "fairway@127.0.0.1", "cpus": cpus, "mem": "8GB"}
        | {"resources": {"rack": name[0]}, "features": [name[0]]}
        for name, cpus in {"x1": 8, "y1": 8, "y2": 2, "x2": 2, "y3": 2}.items()
    ]
    applying.apply(schema.parse({"resources": [{"name": "rack", "kind": "text"}], "nodes": nodes}))


@pytest.mark.parametrize(
    ("line", "racks_used"),
    [
        ("qsub -l select=3:ncpus=2,place=scatter", None),
        ("qsub -l select=3:ncpus=2,place=scatter:group=rack", {"y"}),
        ("qsub -l select=6:ncpus=2,place=group=Rack", {"y"}),
        ("sbatch -N3 -C [x|y]", {"y"}),
        ("sbatch -N4 -C x|y", None),
    ],
)
def test_a_job_stays_within_one_set_of_like_nodes(racks, line, racks_used):
    assert call(line) == (0, "")
    ran(Job.objects.get().id, timezone.now(), None)
    used = {name[0] for name in Attempt.objects.get().node_names}
    assert used == racks_used if racks_used else len(used) > 1
    status, said = call("sbatch -N4 -C [x|y]")
    assert status and "no one of the features in brackets" in said


def test_sge_request_files_are_weaker_than_directives_and_options(as_):
    def spec(line, script="#$ -N script\n", **files):
        assert call(line, script, **usual_files | files) == (0, "")
        return Job.objects.latest("id").spec

    usual_files = {
        "home_requests": "\ufeff#\r\n-cwd -j y\r\n\r\n-l h_rt=100,h_vmem=1G -N home -A home\r\n",
        "local_requests": "-A 'local'  # Here\n-l h_rt=200",
    }
    usual = spec("qsub")
    assert (usual.workdir, usual.join, usual.walltime_seconds) == ("/work", "out", 200)
    assert (usual.name, usual.labels["account"], usual.total_mem_bytes) == (
        "script",
        "local",
        2**30,
    )
    assert spec("qsub -l h_rt=300").walltime_seconds == 300
    assert spec("qsub -b y true").workdir == "/work"
    assert spec("qsub -cwd true", local_requests="-b y").command == "true"
    cleared = spec("qsub", "#$ -p -5 -clear -N kept\n")
    assert (cleared.workdir, cleared.priority, cleared.name) == ("~", 0, "kept")
    assert spec("qsub", local_requests="-clear\n").workdir == "~"
    assert spec("qsub", "#PBS -N other\n", local_requests="-nonsense").join == ""
    assert ".sge_request is not read for a PBS job" in call("qsub", **usual_files)[1]
    status, said = call("qsub -cwd", local_requests="-cwd\n-nonsense\n")
    assert status and "./.sge_request, line 2: unknown option -nonsense" in said
