"""The REST API."""

import uuid

import pytest


def post(sh, body, **options):
    return sh.site.api("POST", "jobs/", user=sh.account, json=body, **options)


def test_a_job_is_submitted_followed_and_read(sh):
    answer = post(sh, {"script": "pwd; exit 3\r\n", "workdir": str(sh.directory), "name": "probe"})
    assert (answer.status_code, answer.json()["exit_status"]) == (201, None)
    job = sh.site.wait(answer.json()["id"])
    wanted = {
        "name": "probe",
        "state": "failed",
        "exit_status": 3,
        "reason": "Exited with status 3",
    }
    assert wanted.items() <= job.items()
    assert sh.site.api("GET", f"jobs/{job['id']}/output/").text == f"{sh.directory}\n"
    assert sh.site.api("GET", "jobs/?state=failed&limit=1").json() == [job]


def test_a_list_may_mix_dialects_and_is_taken_whole_or_not_at_all(sh):
    scripts = ["#PBS -N a -h\n", "#$ -N b -h\n", "#!/bin/sh\n#SBATCH -J c -H\n"]
    jobs = [{"script": script, "workdir": str(sh.directory)} for script in scripts]
    answer = post(sh, [*jobs, {"script": "#PBS -q nope\n"}])
    assert (answer.status_code, answer.json()["line"], sh("qstat")) == (400, 1, "")
    assert answer.json()["detail"].endswith("(job 4 of the list)")
    made = post(sh, jobs).json()
    assert [(job["name"], job["dialect"], job["state"]) for job in made] == [
        ("a", "pbs", "held"),
        ("b", "sge", "held"),
        ("c", "slurm", "held"),
    ]


def test_a_repeat_with_the_same_key_makes_no_second_job(sh):
    headers = {"Idempotency-Key": uuid.uuid4().hex}
    ids = {post(sh, {"script": "true", "hold": True}, headers=headers).json()["id"] for _ in "12"}
    assert len(ids) == len(sh("qselect").split()) == 1


def test_hold_release_and_cancel(sh):
    job_id = sh.submit("sbatch --begin=now+1day --wrap true")
    states = [
        sh.site.api("POST", f"jobs/{job_id}/{v}/").json()["state"] for v in ("hold", "release")
    ]
    assert states == ["held", "queued"]
    assert sh.site.api("DELETE", f"jobs/{job_id}/").json()["state"] == "cancelled"
    assert sh.site.api("POST", f"jobs/{job_id}/cancel/").status_code == 409


def test_others_see_the_summary_and_no_more(sh, guest):
    job_id = sh.finish("sbatch --wrap 'echo private'")
    calls = [("GET", ""), ("GET", "output/"), ("POST", "cancel/")]
    answers = [sh.site.api(m, f"jobs/{job_id}/{path}", user=guest.account) for m, path in calls]
    assert [answer.status_code for answer in answers] == [200, 403, 403]


def test_a_token_is_needed(site):
    for header in ("", "Bearer wrong", "Bearer é"):
        assert site.api("GET", "jobs/", headers={"Authorization": header}).status_code == 401
    assert site.api("GET", f"jobs/{10**30}/").status_code == 404


@pytest.mark.parametrize(
    ("body", "status", "text"),
    [
        (b"{", 400, "JSON parse error"),
        (b"[" * 100_000, 400, "nested too deeply"),
        (b"[]", 400, "1 to 5,000 jobs"),
        (b"7", 400, "Expected a dictionary"),
        (b"{}", 400, "required"),
        (b'{"script": "a\\u0000"}', 400, "Null characters"),
        (b'{"script": "a", "workdri": "/"}', 400, "did you mean workdir?"),
        (b'{"script": "a", "cores": 99}', 400, "the most in the queue cpu is 32 cores"),
        (b'{"script": "a", "memory": 4}', 400, "with its unit"),
        (b'{"script": "a", "mail_to": "a@b.c\\nBcc: d@e.f"}', 400, "not a mail address"),
        (b'{"script": "%s"}' % (b"a" * 5_000_000), 400, "4 MB at most"),
        (b" " * 34_000_000, 413, "32 MB at most"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_gets_a_clear_answer_and_makes_no_job(sh, body, status, text):
    answer = sh.site.api("POST", "jobs/", data=body, headers={"Content-Type": "application/json"})
    assert (answer.status_code, text in answer.text, sh("qstat")) == (status, True, "")


def test_a_slip_in_a_request_never_does_something_else(sh):
    job = {"script": "#!/bin/sh\n#SBATCH -H -a 1-3\ntrue\n", "workdir": str(sh.directory)}
    made = sh.site.api("POST", "jobs", user=sh.account, json=job)
    assert made.status_code == 201
    address = f"jobs/{made.json()['id']}"
    for verb, body, advice in (
        ("cancel", {"task": 2}, "?task="),
        ("migrate", {"to": "n"}, "nodes"),
    ):
        answer = sh.site.api("POST", f"{address}/{verb}/", user=sh.account, json=body)
        assert answer.status_code == 400 and advice in answer.json()["detail"]
    assert sh.site.api("GET", f"{address}/").json()["cancelled_count"] == 0
    assert sh.site.api("POST", f"{address}/cancel/", data="x").json()["state"] == "cancelled"
    assert "no such route" in sh.site.api("GET", "job/").json()["detail"]


def test_a_slurm_tasks_own_number_finds_its_array(sh):
    job_id = sh.finish("sbatch -a 1-2 --wrap 'echo $SLURM_JOB_ID'")
    for task in (1, 2):
        found = sh.site.api("GET", f"jobs/?q={sh.read(f'slurm-{job_id}_{task}.out').strip()}")
        assert job_id in [job["id"] for job in found.json()]
