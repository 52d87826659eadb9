"""qsub, sbatch and the other commands, answered by the real server code in the test's process.

This stands in for the client program, so no shell expands the line and no local file is read.
Tests of the client itself use `Shell` of tests/support/site.py, whose methods are alike.
"""

import re
import shlex
from subprocess import CompletedProcess

from django.contrib.auth.models import User
from django.test import Client

from portal.client import wire
from portal.commands import server
from portal.commands.common.call import Call
from scheduling.models import Token

MAX_CALLS = 100  # For one command, which calls again for as long as it waits for a job.


class Commands:
    """One user's commands. With a `loop`, the scheduler acts on each before it returns."""

    def __init__(self, user, loop=None, **environment):
        self.account = user
        self.loop = loop
        self.environment = {"TZ": "UTC", **environment}
        self.directory = "/work"
        self.files = {}  # The texts of the scripts that a command may name.
        self.fields = {}  # Further fields of each call, such as `local_requests`.

    def run(self, line, stdin="", **variables):
        """Run a command, and return its exit status and output as `subprocess.run` does."""
        name, *arguments = shlex.split(line)
        environment = self.environment | variables
        request = {
            "name": name,
            "arguments": "".join(f"{word}\0" for word in arguments),
            "environment": "".join(f"{key}={value}\0" for key, value in environment.items()),
            "directory": self.directory,
            "host": "head",
            **self.fields,
        }
        output = {"stdout": "", "stderr": ""}
        for _ in range(MAX_CALLS):
            for field, value in self._call(request):
                if field in output:
                    output[field] += value
                elif field == "need":
                    request |= self._script(value, stdin)
                elif field == "resume":
                    request["resume"] = value
                elif field == "pause":
                    assert self.loop, f"`{line}` waits for a job, and no scheduler runs"
                    self.loop.advance(1)
                elif field == "exit":
                    if self.loop:
                        self.loop.run_until_idle()
                    return CompletedProcess(line, int(value), **output)
        raise AssertionError(f"`{line}` is still waiting after {MAX_CALLS} calls")

    def __call__(self, line, stdin="", **variables):
        """The output of a command that must succeed."""
        done = self.run(line, stdin, **variables)
        assert done.returncode == 0, done
        return done.stdout

    def submit(self, line, stdin="", **variables):
        """The id of the job that a command makes."""
        return int(re.search(r"\d+", self(line, stdin, **variables))[0])

    def begin(self, line, stdin="", **variables):
        """The id of a job that must start at once. It runs until the test ends it."""
        job_id = self.submit(line, stdin, **variables)
        assert self.loop.states(job_id) == ["running"]
        return job_id

    def finish(self, line, stdin="", **variables):
        """The id of a job that must start at once, and whose tasks are then ended with success."""
        job_id = self.begin(line, stdin, **variables)
        assert self.complete(job_id)["state"] == "completed"
        return job_id

    def complete(self, job_id):
        """End the job's tasks with success for as long as any runs, and return `job(job_id)`."""
        self.loop.end(job_id)
        while self.loop.runs(job_id):
            self.loop.end(job_id)
        return self.job(job_id)

    def job(self, job_id):
        """The job as the API shows it to this user."""
        return self.api("GET", f"jobs/{job_id}/").json()

    def api(self, method, path, json=None):
        token = Token.issue(User.objects.get(username=self.account))
        client = Client(headers={"Authorization": f"Bearer {token}"})
        send = getattr(client, method.lower())
        return send(f"/api/v1/{path}", json, content_type="application/json")

    def _call(self, request):
        fields = [(key, text.encode("utf-8", "surrogateescape")) for key, text in request.items()]
        answer = server.respond(Call(fields, User.objects.get(username=self.account)))
        return [(key, data.decode("utf-8", "surrogateescape")) for key, data in wire.unpack(answer)]

    def _script(self, need, stdin):
        _limit, _, path = need.partition(" ")
        if not path:
            return {"script": stdin}
        if path in self.files:
            return {"script": self.files[path]}
        return {"unreadable": "No such file or directory"}
