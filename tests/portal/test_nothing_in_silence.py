"""What a job asks for is honoured, or its owner is told. No loop runs."""

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from portal.client import wire
from portal.commands import server
from portal.commands.call import Call
from scheduling.models import Job
from tests.support.history import submitted


def call(line, script="#!/bin/sh\ntrue\n", **more):
    """The exit status of the owner's command, and its standard error."""
    name, *arguments = line.split()
    fields = {"name": name, "arguments": "".join(f"{word}\0" for word in arguments)}
    fields |= {"script": script, "directory": "/work", "host": "head", **more}
    encoded = [(key, value.encode()) for key, value in fields.items()]
    answer = wire.unpack(server.answer(Call(encoded, User.objects.get(username="owner"))))
    said = b"".join(data for key, data in answer if key == "stderr").decode()
    return int(dict(answer)["exit"]), said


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
