"""The variables that a job was given do not outlive their use."""

import gzip
from datetime import timedelta

import pytest
from django.apps import apps
from django.utils import timezone

from scheduling import retention
from scheduling.lifecycle import environments
from scheduling.models import Job, Payload, Site
from scheduling.sitefile import applying, exporting, schema
from tests.backup.support import execute
from tests.portal.test_nothing_in_silence import call
from tests.support.history import ran
from tests.support.site import Shell

SECRET = "s3cret-of-the-shell"
SHELL = f"HOME=/home/owner\0KEY={SECRET}\0"
WAYS = (
    "sbatch",
    f"sbatch --export=KEY={SECRET}",
    "sbatch --export=NONE,KEY",
    "qsub -V",
    "qsub -v KEY",
    f"qsub -cwd -r y -v OTHER={SECRET}",
)


@pytest.fixture
def ended(as_, monkeypatch):
    def ended(line, days, script="#!/bin/sh\ntrue\n"):
        assert call(line, script, environment=SHELL) == (0, "")
        job = Job.objects.latest("id").id
        if days is not None:
            ran(job, timezone.now() - timedelta(days=days), 1, cause="walltime")
        return job

    monkeypatch.setattr(retention, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(retention, "WORK_SECONDS", 600)
    monkeypatch.setattr(environments, "BATCH_SIZE", 2)
    return ended


def holders():
    """The jobs whose payloads have the secret. No other table ever does."""
    for model in set(apps.get_models()) - {Payload}:
        assert SECRET not in str(list(model._default_manager.values())), model
    return list(
        Payload.objects.filter(launch_json__contains=SECRET)
        .order_by("pk")
        .values_list("pk", flat=True)
    )


def test_variables_are_erased_some_days_after_a_jobs_end(ended):
    for line in WAYS:
        ended(line, 6)
    kept = [ended("sbatch", 4), ended("sbatch", None), requeued := ended("sbatch", 6)]
    assert call(f"scontrol requeue {requeued}") == (0, "")
    assert len(holders()) == len(WAYS) + 3
    retention.Pruner().work()
    assert holders() == kept
    ran(requeued, timezone.now() - timedelta(days=6), 1)
    retention.Pruner().work()
    assert holders() == kept[:2]


def test_a_site_may_keep_them_for_ever(ended):
    job = ended("sbatch", 600)
    applying.apply(schema.parse({"site": {"keep_environment_days": "forever"}}))
    assert 'keep_environment_days = "forever"' in exporting.export()
    retention.Pruner().work()
    assert (holders(), Site.objects.get().keep_environment_days) == ([job], None)


def test_every_way_of_running_it_again_says_so(ended, as_, api):
    job, why = ended("sbatch", 6), "was erased after its end"
    retention.Pruner().work()
    status, said = call(f"scontrol requeue {job}")
    assert status and why in said
    for verb in ("requeue", "rerun-failed", "resubmit"):
        answer = api("post", f"jobs/{job}/{verb}/", {}, user="owner")
        assert answer.status_code >= 400 and why in answer.text, verb
        assert why in as_("owner").post(f"/jobs/{job}/{verb}/", follow=True).text, verb
    assert [each.state for each in Job.objects.all()] == ["failed"]
    assert "Erased after the job" in as_("owner").get(f"/jobs/{job}/").text
    assert why in as_("owner").get(f"/jobs/new/?copy={job}").text
    assert why in api("get", f"compose/from/{job}/", user="owner").text
    form = {"script": "#!/bin/sh\ntrue\n", "workdir": "/work", "copy": job}
    assert why in as_("owner").post("/jobs/new/", form, follow=True).text
    assert Job.objects.latest("id").spec.login_environment


def test_a_job_that_exported_nothing_can_always_run_again(ended):
    jobs = [ended("qsub", 6), ended("sbatch --export=NONE", 6)]
    jobs.append(ended("qsub", 6, "#!/bin/sh\n#PBS -v A=1,B='x y'\n"))
    before = list(Payload.objects.order_by("pk").values_list("launch_json"))
    retention.Pruner().work()
    assert list(Payload.objects.order_by("pk").values_list("launch_json")) == before
    assert all(call(f"scontrol requeue {job}") == (0, "") for job in jobs)


@pytest.mark.parametrize(
    "kind", ["sqlite", pytest.param("postgresql", marks=pytest.mark.needs("postgresql"))]
)
def test_no_file_and_no_backup_keeps_an_old_jobs_variables(world, new_site, kind):
    site, path = new_site(kind), world.path()
    site.up(f'[[nodes]]\nname = "n01"\n{site.node_keys(ssh=False)}')
    sh = Shell(site, world.directory())
    sh.environment["LONG"] = "x" * 9000
    done = sh.submit(f"KEY={SECRET} sbatch --wrap true")
    sh.submit("KEY=of-a-waiting-job sbatch -H --wrap true")
    site.wait(done)
    sh.finish("KEY=of-a-recent-job sbatch --wrap true")
    execute(site, f"UPDATE scheduling_job SET ended_at = '2020-01-01 00:00:00' WHERE id = {done}")
    site.fairway("backup", path)
    saved = gzip.decompress(path.read_bytes()).decode()
    assert SECRET not in saved and "of-a-waiting-job" in saved and "of-a-recent-job" in saved

    site.fairway("shell", "-c", "from scheduling import retention; retention.prune()")
    assert "was erased" in sh.run(f"scontrol requeue {done}").stderr
    site.clear()
    site.down()
    files = [file for file in site.directory.rglob("*") if file.is_file()]
    assert [file for file in files if SECRET.encode() in file.read_bytes()] == []
