"""The composer and its API. No loop runs here."""

import json
from pathlib import Path

import pytest
from django.contrib.auth.models import User

from scheduling.core.units import GB
from scheduling.models import Job, Preferences, Token
from tests.portal.test_copying import from_command_line


def opened(client, query=""):
    """What the form would send, untouched."""
    form = client.get(f"/jobs/new/?{query}").context["form"]
    return {name: value for name, value in form.data.items() if value}


def api(client, path, body="", method="post"):
    """With a token of the user who is signed in."""
    token = Token.issue(User.objects.get(pk=client.session["_auth_user_id"]))
    send, headers = getattr(client, method), {"Authorization": f"Bearer {token}"}
    return send(f"/api/v1/{path}", body, content_type="application/json", headers=headers)


def test_a_check_writes_the_changed_fields_and_says_what_the_job_comes_to(as_):
    client = as_("owner")
    script = "\ufeff#!/bin/sh\r\n#SBATCH -J tide -p entry  # mine\r\n#SBATCH -a 1-10\r\ntrue\r\n"
    typed = {"script": script, "cores": "2", "walltime": "03:00:00", "memory": "8"}
    answer = client.post("/jobs/new/check/", opened(client) | typed).json()
    assert answer["script"] == (
        "#!/bin/sh\n#SBATCH -J tide -p entry  # mine\n#SBATCH -a 1-10\n"
        "#SBATCH --cpus-per-task=2\n#SBATCH --time=03:00:00\ntrue\n"
    )
    assert {"name": "tide", "dialect": "slurm", "array": "1-10"}.items() <= answer["fields"].items()
    assert list(answer["refused"]) == ["memory"]
    for text in ("<b>cpu</b>", "<b>60 core-hours", "5,000 core-hours"):
        assert text in answer["html"]


@pytest.mark.parametrize(
    ("script", "lines", "text"),
    [
        ("#PBS -l walltime=<b>\n#PBS -N ok\n#PBS -Y\n", [1, 3], "&lt;b&gt;"),
        ("true\n#$ -q nowhere\n", [2], "there is no queue nowhere"),
        ("#PBS -W depend=afterok:99\n", [], "depends on 99, but there is no such job"),
        ("#PBS -l ncpus=4,walltime=2000:00:00\n", [], "more core-hours than ocean has left"),
        ("\0", [], "NUL bytes"),
        ("", [], "is empty"),
    ],
)
def test_a_check_names_what_is_wrong(as_, script, lines, text):
    answer = as_("owner").post("/jobs/new/check/", {"script": script}).json()
    assert answer["lines"] == lines and text in answer["html"]


@pytest.mark.parametrize("dialect", ["pbs", "sge", "slurm"])
def test_fields_are_written_at_submission_and_a_refusal_loses_none(as_, dialect):
    client = as_("owner")
    data = opened(client, "workdir=/data") | {"dialect": dialect, "name": "tide", "tasks": "2"}
    data |= {"memory": "lots", "arguments": "'a b' c", "mail": ["e"]}
    form = client.post("/jobs/new/", data).context["form"]
    assert (list(form.errors), Job.objects.count()) == (["memory"], 0)
    assert all(form[name].value() == data[name] for name in data.keys() - {"script", "shown"})
    client.post("/jobs/new/", {k: v for k, v in form.data.items() if v} | {"memory": "1GB"})
    job = Job.objects.get()
    assert (job.dialect, job.name, job.ncpus, job.mem_bytes) == (dialect, "tide", 2, GB)
    assert (job.spec.mail_events, Path(job.spec.workdir)) == ("e", Path("/data"))
    assert job.payload.launch["arguments"] == ["a b", "c"]


def test_a_new_job_starts_with_the_users_mail_and_may_follow_another(as_):
    client, first = as_("owner"), from_command_line("pbs", "-N first")
    Preferences.objects.create(user=first.owner, mail_events="be")
    client.post("/jobs/new/", opened(client, f"after={first.id}"))
    job = Job.objects.latest("id")
    assert (job.spec.mail_events, job.spec.submit_dir) == ("be", "/data/run 1")
    assert str(job.dependencies.get()) == f"afterok:{first.id}"


@pytest.mark.parametrize(
    ("system", "options"),
    [
        ("slurm", "-J a -n 2 --mem-per-cpu 1G -a 1-4%2 -o x%j.log -D /else -L licence"),
        ("pbs", "-l select=2:ncpus=2:mem=1gb -l walltime=600 -v A=1 -j oe -q entry -m be"),
        ("pbs", "-l select=1:ncpus=1+1:ncpus=2"),
        ("sge", "-cwd -V -pe mpi 3 -l h_vmem=1G -o out -r y"),
    ],
)
def test_a_copy_has_all_that_the_command_line_gave(as_, system, options):
    client, old = as_("owner"), from_command_line(system, options)
    client.post("/jobs/new/", opened(client, f"copy={old.id}"))
    new = Job.objects.exclude(id=old.id).get()
    assert (new.spec, new.payload.launch) == (old.spec, old.payload.launch)
    if "+" not in options:
        client.post("/jobs/new/", opened(client, f"copy={old.id}&memory=6GB&walltime=02:00:00"))
        new = Job.objects.latest("id")
        assert (new.mem_bytes, new.walltime_seconds, new.ncpus) == (6 * GB, 7200, old.ncpus)
        assert (new.spec.stdout, new.spec.workdir) == (old.spec.stdout, old.spec.workdir)
        assert new.spec.process_limits.get("AS") in (None, (None, 2 * GB))


def test_a_link_gives_a_copys_cores_in_all(as_):
    client, old = as_("owner"), from_command_line("sge", "-pe mpi 4")
    client.post("/jobs/new/", opened(client, f"copy={old.id}&cores=2"))
    assert Job.objects.latest("id").spec.slots == [(2, 2)]


def test_a_check_warns_of_a_job_that_would_not_start_in_its_directory(as_):
    answer = as_("owner").post("/jobs/new/check/", {"script": "#$ -N a", "workdir": "/data"})
    assert "add #$ -cwd to start in /data" in answer.json()["html"]


def test_only_its_owner_may_copy_a_job(as_):
    as_("owner")
    job = from_command_line("slurm", "-J a", "#!/bin/sh\necho private words\n")
    assert (
        "private words"
        in api(as_("owner"), f"compose/from/{job.id}/", method="get").json()["script"]
    )
    client = as_("lead")
    page = client.get(f"/jobs/new/?copy={job.id}").text
    assert "only your own" in page and "private words" not in page
    assert "only your own" in client.post("/jobs/new/", {"script": "env", "copy": job.id}).text
    assert api(client, f"compose/from/{job.id}/", method="get").status_code == 403
    for query in ("copy=x", f"copy={10**30}", "after=%00", "copy=77", "cores=-1"):
        assert client.get(f"/jobs/new/?{query}").status_code == 200


def test_the_api_takes_arrays_dependencies_and_parallel_jobs(as_):
    client = as_("owner")
    first = api(client, "jobs/", {"script": "true", "array": "1-6%2"}).json()
    body = {"script": "true", "dependencies": f"afterok:{first['id']}", "tasks": 2, "cores": 2}
    job = Job.objects.get(id=api(client, "jobs/", body | {"nodes": 1}).json()["id"])
    assert (first["task_count"], job.ncpus, job.spec.max_nodes) == (6, 4, 1)
    assert job.dependencies.get().target_id == first["id"]
    for wrong in ({"gpus": 1}, {"nodes": 3}, {"array": "x"}, {"dependencies": "soon:1"}):
        assert api(client, "jobs/", body | wrong).status_code == 400


def test_the_api_edits_and_translates_a_script(as_):
    body = {"script": "#$ -N a -l h_rt=1:00:00\n", "dialect": "slurm", "changes": {"cores": "2"}}
    answer = api(as_("owner"), "compose/", body).json()
    assert "#SBATCH --job-name=a" in answer["script"] and "#$" not in answer["script"]
    assert (answer["preview"]["core_hours"], answer["problems"]) == (2, [])
    wrong = json.dumps(body | {"changes": {"\ud800": "\0"}})
    assert api(as_("owner"), "compose/", wrong).status_code == 400
