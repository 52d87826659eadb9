"""Heterogeneous jobs as users meet them: submitting, listing, acting on them, and the portal."""

import json
import subprocess

import pytest
from django.contrib.auth.models import User
from django.test import Client

from scheduling.core.jobspec import MAX_COMPONENTS
from scheduling.models import Job
from tests.compat.conftest import SCRIPT
from tests.support.site import FAIRWAY

SITE = """
[site]
name = "hub"
default_queue = "cpu"
[[projects]]
name = "general"
open = true
[[nodes]]
name = "n1"
local = true
cpus = 8
mem = "16GB"
[[nodes]]
name = "n2"
local = true
cpus = 4
mem = "16GB"
features = ["fast"]
[[queues]]
name = "cpu"
[[queues]]
name = "short"
nodes = ["n2"]
max_walltime = "01:00:00"
"""
TWO = """#!/bin/sh
#SBATCH -c 2 --mem=100 -t 5 -J coupled
#SBATCH hetjob
#SBATCH -n 3 -p short -C fast
srun a : b
"""


@pytest.fixture
def site_file():
    return SITE


def queue(cli, columns="%i %T", options=""):
    return sorted(cli(f"squeue -h -o '{columns}' {options}").splitlines())


@pytest.mark.parametrize("word", ["hetjob", "packjob", "HetJob  # the solver"])
def test_each_component_has_its_own_size_and_inherits_name_time_and_memory(cli, word):
    assert cli("sbatch", TWO.replace("hetjob", word)) == "Submitted batch job 1\n"
    assert queue(cli, "%i %A %P %j %C %l %m %N %T") == [
        "1+0 1 cpu coupled 2 5:00 100M n1 RUNNING",
        "1+1 2 short coupled 3 5:00 100M n2 RUNNING",
    ]


@pytest.mark.parametrize(
    ("line", "script", "cores"),
    [
        ("-n2 : -n1 -c3", SCRIPT, [2, 3]),
        (": : -n2", SCRIPT, [1, 1, 2]),
        ("-n2 : -n1 --wrap true", "", [2, 1]),
        ("-n2", TWO, [4, 2]),  # The last options of the command line also serve later components.
        ("-n3 : -n1 : -n2", TWO, [6, 1, 2]),
    ],
)
def test_the_command_line_has_components_too(cli, line, script, cores):
    cli(f"sbatch -H {line}", script)
    assert queue(cli, "%C %r %i") == sorted(f"{c} JobHeldUser 1+{n}" for n, c in enumerate(cores))


def test_a_colon_after_the_script_is_an_argument(cli):
    cli.files["job.sh"] = SCRIPT
    job = Job.objects.get(id=cli.submit("sbatch job.sh a : b"))
    assert (job.het_size, job.payload.launch["arguments"]) == (0, ["a", ":", "b"])


def test_all_components_get_the_shortest_time_limit(cli):
    assert "each has the time limit" in cli.run("sbatch -t 90 : -t 30", SCRIPT).stderr
    cli("sbatch : -p short", SCRIPT)
    assert queue(cli, "%i %l") == ["1+0 30:00", "1+1 30:00", "3+0 1:00:00", "3+1 1:00:00"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("-a 1-2 : -n1", "cannot be an array"),
        ("-n1 : -a 1-2", "cannot be an array"),
        ("-n1 : -p nowhere", "(component 1)"),
        ("-w n2 --exclusive : -C fast", "cannot hold them all at once"),
        ("-n 8 : -n 5", "cannot hold them all at once"),
        ("--harvest : -n1", "--harvest"),
        (": " * MAX_COMPONENTS, f"{MAX_COMPONENTS} components at most"),
    ],
)
def test_what_could_never_run_is_refused_whole(cli, line, problem):
    done = cli.run(f"sbatch {line}", SCRIPT)
    assert (done.returncode, problem in done.stderr, Job.objects.count()) == (1, True, 0), done


def test_only_the_first_component_gets_the_script_and_all_get_the_variables(cli, loop):
    cli("sbatch --mail-type=END -o out", TWO, SLURM_DISTRIBUTION_HET_GROUP_2="block")
    [first], [second] = loop.runs(1), loop.runs(2)
    assert ("srun a" in first.request["script"], "srun" in second.request["script"]) == (1, 0)
    assert second.request["stdout"]["path"] == "/dev/null"
    assert not Job.objects.get(id=2).spec.mail_events
    expected = {
        "SLURM_HET_SIZE": "2",
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_ID_HET_GROUP_1": "2",
        "SLURM_JOB_NODELIST_HET_GROUP_0": "n1",
        "SLURM_JOB_NODELIST_HET_GROUP_1": "n2",
        "SLURM_JOB_PARTITION_HET_GROUP_1": "short",
        "SLURM_CPUS_PER_TASK_HET_GROUP_0": "2",
        "SLURM_CPUS_PER_TASK_HET_GROUP_1": None,
        "SLURM_NTASKS_HET_GROUP_1": "3",
        "SLURM_DISTRIBUTION_HET_GROUP_2": None,
    }
    assert {name: first.request["environment"].get(name) for name in expected} == expected


def test_the_leaders_id_names_all_components_and_a_plus_names_one(cli, loop):
    cli("sbatch", TWO)
    assert queue(cli, "%i", "-j 1") == ["1+0", "1+1"]
    assert queue(cli, "%i", "-j 1+1") == queue(cli, "%i", "-j 2") == ["1+1"]
    assert queue(cli, "%i", "-j 1+0") == ["1+0"]
    fields = cli("squeue -h -j 2 -O hetjobid,hetjoboffset,hetjobidset")
    assert fields.split() == ["1", "1", "1-2"]
    assert cli("scontrol show job 1").count("HetJobIdSet=1-2") == 2
    assert cli("scontrol show job 1+1").startswith("JobId=2 HetJobId=1 HetJobOffset=1 JobName=")
    for unknown in ("1+2", "2+0"):
        assert "Invalid job id" in cli.run(f"scontrol show job {unknown}").stderr
    assert cli("qstat").count("coupled") == cli("qstat -f").count("Job_Name = coupled") == 2
    loop.end(1)
    assert cli("sacct -nP -j 1 -o JobID,JobIDRaw,State,ExitCode").splitlines() == [
        "1+0|1|COMPLETED|0:0",
        "1+0.batch|1.batch|COMPLETED|0:0",
        "1+1|2|COMPLETED|0:0",
    ]


@pytest.mark.parametrize("line", ["scancel 1", "scancel 1+0 1+1", "scancel -p short", "qdel 2"])
@pytest.mark.parametrize("hold", ["", "-H"])
def test_a_cancel_ends_all_components(cli, loop, line, hold):
    cli(f"sbatch {hold}", TWO)
    cli(line)
    assert loop.states(1, 2) == ["cancelled", "cancelled"]


def test_scancel_does_not_end_a_whole_job_for_one_later_component(cli, loop):
    cli("sbatch", TWO)
    done = cli.run("scancel 1+1")
    assert (done.returncode, "`scancel 1` cancels all of it" in done.stderr) == (1, True)
    assert loop.states(1, 2) == ["running", "running"]


@pytest.mark.parametrize("named", ["1", "1+1", "1,2"])
def test_each_action_reaches_all_components(cli, loop, named):
    cli("sbatch -H", TWO)
    for verb, state in [
        ("release", "running"),
        ("suspend", "suspended"),
        ("resume", "running"),
        ("requeuehold", "held"),
        ("release", "running"),
    ]:
        cli(f"scontrol {verb} {named}")
        assert loop.states(1, 2) == [state, state], verb
    loop.end(1, exit_code=3)
    assert loop.states(1, 2) == ["failed", "failed"]
    cli(f"scontrol requeue {named}")
    assert loop.states(1, 2) == ["running", "running"]


def test_signals_reach_the_steps_of_later_components_and_not_what_holds_their_nodes(cli, loop):
    cli("sbatch", TWO)
    cli("scancel -s USR1 --full 1")
    cli("scancel -s USR2 --batch 1")
    assert loop.runs(1)[0].signals == [("USR1", "all"), ("USR2", "script")]
    assert loop.runs(2)[0].signals == [("USR1", "steps")]


def test_an_update_is_for_all_components_or_for_one_and_must_still_fit(cli):
    cli("sbatch -H", TWO)
    cli("scontrol update JobId=1 TimeLimit=9")
    cli("scontrol update JobId=1+1 NumTasks=4")
    assert queue(cli, "%i %l %C") == ["1+0 9:00 2", "1+1 9:00 4"]
    assert "all at once" in cli.run("scontrol update JobId=1+0 Features=fast").stderr
    assert "for ever" in cli.run("scontrol update JobId=1+0 Dependency=afterok:1+1").stderr


@pytest.mark.parametrize("target", ["1", "1+1", "2"])
def test_a_dependency_goes_by_the_script_and_waits_for_all_components(cli, loop, target):
    cli("sbatch", TWO)
    kinds = ("afterok", "afternotok")
    ok, not_ok = (cli.submit(f"sbatch -d {kind}:{target}", SCRIPT) for kind in kinds)
    loop.node("n2").ignored_types.add("stop")
    loop.end(1, exit_code=1)
    assert loop.states(ok, not_ok) == ["held", "held"]
    loop.end(2, cause="cancelled", signal=9)
    assert loop.states(ok, not_ok) == ["held", "running"]


def test_components_wait_for_a_dependency_together_and_not_for_each_other(cli, loop):
    first = cli.begin("sbatch -J coupled", SCRIPT)
    cli("sbatch -d singleton", TWO)
    assert queue(cli, "%i %r", "-t PD") == ["2+0 Dependency", "2+1 Dependency"]
    loop.end(first)
    assert loop.states(2, 3) == ["running", "running"]


def test_an_immediate_job_that_cannot_start_leaves_no_component(cli, loop):
    cli.begin("sbatch -w n2 --exclusive", SCRIPT)
    assert "Requested nodes are busy" in cli.run("salloc --no-shell : -I -C fast").stderr
    assert loop.states(2, 3) == ["cancelled", "cancelled"]


def test_test_only_tells_of_each_component(cli):
    lines = cli.run("sbatch --test-only", TWO).stderr.splitlines()
    assert [line.split()[2] for line in lines] == ["1", "2"]
    assert lines[1].endswith("using 3 processors on nodes n2 in partition short")


def test_the_api_takes_such_a_script_and_previews_its_whole_cost(cli, loop):
    job = cli.api("POST", "jobs/", [{"script": TWO}, {"script": SCRIPT}]).json()
    assert [(each["id"], each["components"]) for each in job] == [(1, [1, 2]), (3, [])]
    refused = cli.api("POST", "jobs/", {"script": TWO, "cores": 4})
    assert (refused.status_code, "several components" in refused.text) == (400, True)
    edited = cli.api("POST", "compose/", {"script": TWO, "changes": {"cores": "4"}}).json()
    assert (edited["script"], list(edited["refused"])) == (TWO, ["cores"])
    assert (edited["preview"]["ncpus"], edited["preview"]["queue"]) == (5, "cpu, short")
    assert edited["preview"]["core_hours"] == pytest.approx(5 * 5 / 60)


def test_the_form_submits_such_a_script_and_each_page_links_to_the_others(cli, loop):
    client = Client()
    client.force_login(User.objects.get(username="boss"))
    assert client.post("/jobs/new/", {"script": TWO}).url == "/jobs/1/"
    for _ in range(2):
        assert '<a href="/jobs/2/">1+1</a>' in client.get("/jobs/1/").text
        assert '<a href="/jobs/1/">1+0</a>' in client.get("/jobs/2/").text
        loop.run_until_idle()
    loop.end(1, exit_code=1)
    assert "Another component of its job failed" in client.get("/jobs/2/").text


def test_fairway_check_describes_each_component(tmp_path):
    (path := tmp_path / "job.sh").write_text(TWO)
    described = json.loads(subprocess.check_output([*FAIRWAY, "check", "--json", path]))
    assert (described["ncpus"], [each["ncpus"] for each in described["components"]]) == (5, [2, 3])
