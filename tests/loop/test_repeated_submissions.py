"""A submission that is repeated with its key gets its job, even if it would now be refused."""

from django.contrib.auth.models import User

from portal.jobs import terminals
from scheduling.models import Job, Token
from tests.support.commands import Commands

CLOSED = [{"name": "cpu", "enabled": False}]


def test_a_repeated_command_gets_its_job_after_the_queue_has_closed(loop):
    cli = Commands("owner")
    cli.fields = {"key": "the same"}
    job = cli.submit("sbatch -p cpu --wrap true")

    loop.apply(queues=CLOSED)

    assert cli.submit("sbatch -p cpu --wrap true") == job
    cli.fields = {"key": "another"}
    assert cli.run("sbatch -p cpu --wrap true").returncode == 1


def test_a_repeated_request_gets_its_jobs_after_the_queue_has_closed(loop, client):
    token = Token.issue(User.objects.get(username="owner"))

    def post(key):
        headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": key}
        body = [{"script": "true", "queue": "cpu"}] * 2
        return client.post("/api/v1/jobs/", body, "application/json", headers=headers)

    ids = [job["id"] for job in post("the same").json()]

    loop.apply(queues=CLOSED)

    assert [job["id"] for job in post("the same").json()] == ids
    assert post("another").status_code >= 400
    assert Job.objects.count() == 2


def test_a_repeated_terminal_gets_its_job_after_the_queue_has_closed(loop):
    owner = User.objects.get(username="owner")
    job = terminals.start(owner, key="the same")

    loop.apply(queues=CLOSED)

    assert terminals.start(owner, key="the same") == job
