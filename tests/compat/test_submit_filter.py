"""The site's submit filter, in its real worker processes."""

import textwrap

import pytest

from scheduling.core.units import GB
from scheduling.models import Job
from scheduling.sitefile.schema import SiteFileError
from tests.compat.conftest import SCRIPT


@pytest.fixture
def site_file():
    return """
        [[nodes]]
        name = "n1"
        ssh = "root@n1.invalid"
        cpus = 16
        mem = "64GB"
        features = ["ssd"]
        [[queues]]
        name = "short"
        [[queues]]
        name = "long"
        [[projects]]
        name = "general"
        open = true
        """


@pytest.fixture
def use(loop):
    def use(body, before=""):
        function = f"def filter_job(job):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
        site = {"submit_filter": f"{before}\n{function}", "submit_filter_time_limit": "00:00:20"}
        loop.apply(site=site)

    return use


COMMANDS = {
    "sbatch -t 120 --mem=2G": "slurm",
    "qsub -l walltime=02:00:00,mem=2gb": "pbs",
    "qsub -cwd -l h_rt=02:00:00,h_vmem=2G": "sge",
}


def test_it_sees_and_changes_a_job_of_each_dialect_alike(loop, cli, use):
    use("""
        print("This must not be taken for an answer.")
        job.warn(f"{job.action} {job.dialect} {job.walltime_seconds} {job.memory_bytes >> 30}")
        job.queues, job.name, job.hold = ["long"], "renamed", True
        job.memory_bytes *= 2
        job.cores_per_task = 3
        job.features.append(["SSD"])
        job.variables["FROM_SITE"] = "yes"
        """)
    for line, dialect in COMMANDS.items():
        done = cli.run(line, SCRIPT, FAIRWAY_FLAVOUR="sge" if dialect == "sge" else "pbs")
        assert f"submit {dialect} 7200 2" in done.stderr
        job = Job.objects.latest("id")
        assert (job.name, job.queue.name, job.state) == ("renamed", "long", "held")
        assert (job.spec.total_cpus, job.spec.total_mem_bytes) == (3, 4 * GB)
        assert (job.spec.features, job.payload.launch["named"]["FROM_SITE"]) == ([["ssd"]], "yes")


def test_a_refusal_cannot_be_avoided(loop, cli, use):
    held = cli.submit("sbatch -H -t 5", SCRIPT)
    use("""
        try:
            if job.exclusive or (job.walltime_seconds or 9999) > 3600:
                job.refuse(f"no, not at {job.action}\\n")
        except Exception:
            pass
        """)
    for line, action in {
        "sbatch": "submit",
        "sbatch -t 5 : --exclusive": "submit",
        "qsub -l walltime=02:00:00": "submit",
        "sbatch --test-only": "preview",
        f"scontrol update JobId={held} TimeLimit=61": "alter",
        f"qalter -l walltime=02:00:00 {held}": "alter",
    }.items():
        done = cli.run(line, SCRIPT)
        assert done.returncode and f"no, not at {action}" in done.stderr, line
    for route, action in (("jobs/", "submit"), ("jobs/estimate/", "preview")):
        answer = cli.api("POST", route, {"script": SCRIPT})
        assert (answer.status_code, f"not at {action}" in answer.content.decode()) == (400, True)
    assert [(job.id, job.walltime_seconds) for job in Job.objects.all()] == [(held, 300)]
    cli(f"scontrol update JobId={held} TimeLimit=60")


def test_it_can_give_a_meaning_to_a_sites_own_options(loop, cli, use):
    use("""
        if job.resources.pop("wd", None):
            job.workdir = job.submit_dir
        job.comment = job.resources.pop("storage", "")
        """)
    spec = loop.job(cli.submit("qsub -l wd,storage=gdata/a1+scratch/b2", SCRIPT)).spec
    assert (spec.workdir, spec.labels["comment"]) == ("/work", "gdata/a1+scratch/b2")


@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import os; os._exit(0)", "it ended its process"),
        ("raise SystemExit", "it ended its process"),
        ("job.walltime = 5", "job.walltime cannot be set"),
        ("job.user = 'root'", "job.user cannot be set"),
        ("job.walltime_seconds = '5'", "walltime_seconds"),
        ("job.queues = {'long'}", "not JSON serializable"),
        ("return False", "to refuse, call job.refuse"),
        ("import time; time.sleep(999)", "it took over 2 s"),
    ],
)
def test_its_failure_harms_only_that_request(loop, cli, use, caplog, fault, logged):
    use(f"if job.name == 'bad':\n    {fault}")
    if "sleep" in fault:
        cli.submit("sbatch", SCRIPT)  # The worker has started before its time is short.
        loop.apply(site={"submit_filter_time_limit": "00:00:02"})
    done = cli.run("sbatch -J bad", SCRIPT)
    assert (done.returncode, "submit filter failed" in done.stderr) == (1, True)
    assert logged in caplog.text and logged not in done.stderr
    loop.apply(site={"submit_filter_time_limit": "00:00:20"})
    assert loop.job(cli.submit("sbatch -J good", SCRIPT)).name == "good"
    assert not Job.objects.filter(name="bad")
    caplog.clear()


def test_a_new_filter_acts_at_once_and_a_bad_one_is_not_saved(loop, cli, use):
    for name in ("first", "second"):
        use("job.name = NAME", before=f"NAME = {name!r}")
        assert loop.job(cli.submit("sbatch", SCRIPT)).name == name
    for source, problem in (("def filter_job(job)", "line 1"), ("x = 1", "must define")):
        with pytest.raises(SiteFileError, match=problem):
            loop.apply(site={"submit_filter": source})
    loop.apply(site={"submit_filter": ""})
    assert loop.job(cli.submit("sbatch -J own", SCRIPT)).name == "own"
