"""Another user sees a job's summary, and none of its paths or variables, by any interface."""

import pytest
from django.contrib.auth.models import Permission, User
from django.utils import timezone

from scheduling import privacy
from scheduling.config import cluster_config
from scheduling.lifecycle import job_request
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit
from scheduling.models import Event, Job, Mail, Task
from tests.portal.test_nothing_in_silence import call
from tests.support.history import command, ran

SECRET = "embargoed"
SCRIPTS = (
    f"#SBATCH -o {SECRET}.out -e {SECRET}.err -i {SECRET}.in --export=KEY={SECRET}",
    f"#PBS -S /{SECRET}/sh -v KEY={SECRET} -W stagein=a@n01:/{SECRET}/a",
    f"#$ -cwd -ac KEY={SECRET} -v KEY={SECRET}",
)
FAILURE = f"Could not start on n01: cannot enter {SECRET}: No such file or directory"


@pytest.mark.parametrize(
    ("text", "public"),
    [
        (FAILURE, "Could not start on n01"),
        (
            f"In error until cleared by `qmod -cj`: {FAILURE}",
            "In error until cleared by `qmod -cj`",
        ),
        (
            "Exited with status 0. Staging out failed: a b. Its files are kept in /x/y on n01",
            "Exited with status 0. Staging out failed",
        ),
        ("Started on n01, from the checkpoint /home/a, b/3", "Started on n01"),
        ("Checkpointed before it was stopped, in ~/saved", "Checkpointed before it was stopped"),
        ("No checkpoint was taken: criu said KEY=1", "No checkpoint was taken"),
        ("Kept in /a b/c", "Kept in (private)"),
        ("Its dependency can never be met: job 3 failed", None),
        ("Killed at the end of its walltime, 01:00:00", None),
        ("Killed by signal 29 (I/O possible)", None),
    ],
)
def test_a_text_is_cut_where_its_details_begin(text, public):
    assert privacy.public_text(text) == (public or text)


@pytest.fixture
def jobs(as_):
    """Of each system, one that has failed and one in error, as an earlier release stored them."""
    owner, config, now = (
        User.objects.get(username="owner"),
        cluster_config.current(),
        timezone.now(),
    )
    for state in ("failed", "error"):
        for line in SCRIPTS:
            submission = job_request.to_submission(
                job_request.JobRequest(f"#!/bin/sh\n{line}\n", f"/data/{SECRET}"), config
            )
            [job] = submit([(submission, admit(submission, owner, config))], owner, "head")
            if state == "failed":
                ran(job.id, now, 1, cause="walltime")
            else:
                Job.objects.filter(id=job.id).update(state="held")
            job.tasks.update(state=state, cause="launch", message=FAILURE, checkpoint=SECRET)
            for text in (FAILURE, f"Checkpointed, in /data/{SECRET}"):
                Event.objects.create(job=job, at=now, kind="checkpointed", text=text)
    Job.objects.update(reason=FAILURE)
    return list(Job.objects.values_list("id", flat=True))


def test_no_interface_shows_anothers_paths(jobs, as_, api):
    ids = ",".join(map(str, jobs))
    lines = [f"qstat -fx {' '.join(map(str, jobs))}", "qstat -xs", "qstat -fx -F json"]
    lines += ["scontrol show job", f"sacct -j {ids} -P -o WorkDir,Reason"]
    lines += ["squeue -t all -o %Z|%o|%r", "squeue -O workdir:99,stdout:99,stderr:99"]
    lines += [f"qstat -j {ids}", f"qstat -xml -j {ids}", "qstat -j", f"qalter -w v {jobs[-1]}"]
    lines += [f"tracejob {job}" for job in jobs]

    def seen_by(name):
        found = {line: command(name, line) for line in lines}
        for path in ("jobs/", *(f"jobs/{job}/" for job in jobs)):
            found[path] = api("get", path, user=name).text
        for path in ("/jobs/?user=owner", *(f"/jobs/{job}/" for job in jobs)):
            found[path] = as_(name).get(path).text
        return found

    for name in ("outsider", "lead"):
        found = seen_by(name)
        assert [where for where, text in found.items() if SECRET in text] == []
        assert "Could not start on n01" in found[f"/jobs/{jobs[0]}/"]
        assert SECRET not in command(name, f"qacct -j {jobs[0]}")
    for name in ("owner", "boss"):
        lacking = [where for where, text in seen_by(name).items() if SECRET not in text]
        assert set(lacking) <= {"qstat -j"}  # That lists only the jobs of its caller.


def test_nobody_waits_for_anothers_job_to_learn_its_reason(jobs):
    Job.objects.update(owner=User.objects.get(username="lead"))
    status, said = call("qsub", resume=f"pbs {jobs[0]} end")
    assert status and "belongs to" in said and SECRET not in said


def test_staff_who_are_not_superusers_see_no_more(jobs, as_):
    User.objects.filter(username="lead").update(is_staff=True)
    User.objects.get(username="lead").user_permissions.set(Permission.objects.all())
    Mail.objects.create(recipients=[], body=FAILURE)
    for model in (Job, Task, Event, Mail):
        page = f"/admin/scheduling/{model._meta.model_name}/"
        pages = (page, f"{page}{model.objects.latest('pk').pk}/change/")
        for name in ("lead", "boss"):
            answers = [as_(name).get(each) for each in pages]
            assert [answer.status_code for answer in answers] in ([200, 200], [200, 403])
            assert any(SECRET in answer.text for answer in answers) == (name == "boss"), model
