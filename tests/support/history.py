"""Past jobs, played through the real lifecycle with a clock of the test's own. No loop runs."""

from datetime import timedelta
from unittest import mock

from django.contrib.auth.models import User

from portal.client import wire
from portal.commands import server
from portal.commands.common.call import Call
from scheduling import planner_input
from scheduling.config import cluster_config
from scheduling.lifecycle import attempts, control, job_request, loading
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.submit import submit
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job
from scheduling.planner.placement import place_on_idle_cluster
from scheduling.planner.search import Start


def at(moment):
    return mock.patch("django.utils.timezone.now", return_value=moment)


def submitted(user, options, moment):
    """The id of a job with these options of sbatch."""
    owner, config = User.objects.get(username=user), cluster_config.current()
    submission = job_request.read(job_request.JobRequest(f"#!/bin/sh\n#SBATCH {options}\n"), config)
    with at(moment):
        return submit([(submission, admit(submission, owner, config))], owner, "head")[0].id


def ran(job_id, start, seconds, *, paused=0, cause="", busy=1.0):
    """Run the job's next task. With `seconds` of None it is left running."""
    with at(start), job_transaction(Actor()) as changes:
        job = loading.with_live_tasks(Job.objects.filter(id=job_id))[job_id]
        kind = planner_input.to_job_class(job, changes.config)
        choice, grants = place_on_idle_cluster(changes.config.cluster, kind.resolved)
        decided = Start(job_id, kind, choice, grants, 0, kind.seconds)
        attempt = attempts.dispatch(changes, job, decided, {g.host.id: "" for g in grants})
        attempts.started(changes, attempt, {"started_at": start.timestamp()})
        if paused:
            control.suspend().run(changes, attempt.task)
    if seconds is not None:
        end = start + timedelta(seconds=seconds + paused)
        report = {"cause": cause, "running_seconds": seconds, "ended_at": end.timestamp()}
        report |= {"cpu_seconds": seconds * attempt.ncpus * busy, "exit_code": 0}
        with at(end), job_transaction(Actor()) as changes:
            attempts.ended(changes, attempt, report)


def command(user, line, zone="UTC"):
    """What a command prints."""
    name, *arguments = line.split()
    fields = {"name": name, "arguments": "".join(f"{word}\0" for word in arguments)}
    fields["environment"] = f"TZ={zone}\0"
    call = Call([(k, v.encode()) for k, v in fields.items()], User.objects.get(username=user))
    answer = wire.unpack(server.answer(call))
    assert ("exit", b"0") in answer, answer
    return b"".join(data for key, data in answer if key == "stdout").decode()
