"""Past jobs, played through the real lifecycle with a clock of the test's own. No loop runs."""

from datetime import timedelta

from django.contrib.auth.models import User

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
from tests.support.clock import frozen_at
from tests.support.commands import Commands


def submitted(user, options, moment):
    """The id of a job with these options of sbatch."""
    owner, config = User.objects.get(username=user), cluster_config.current()
    submission = job_request.to_submission(
        job_request.JobRequest(f"#!/bin/sh\n#SBATCH {options}\n"), config
    )
    with frozen_at(moment):
        return submit([(submission, admit(submission, owner, config))], owner, "head")[0].id


def start_next_task(changes, job_id):
    """Dispatch the job's next task to where it would go on an idle cluster. Returns the attempt."""
    job = loading.with_live_tasks(Job.objects.filter(id=job_id))[job_id]
    job_class = planner_input.to_job_class(job, changes.config)
    candidate, assignments = place_on_idle_cluster(changes.config.cluster, job_class.resolved)
    start = Start(job_id, job_class, candidate, assignments, 0, job_class.seconds)
    incarnations = {assignment.host.id: "" for assignment in assignments}
    return attempts.dispatch(changes, job, start, incarnations)


def ran(job_id, start, seconds, *, paused=0, cause="", busy=1.0):
    """Run the job's next task. With `seconds` of None it is left running."""
    with frozen_at(start), job_transaction(Actor()) as changes:
        attempt = start_next_task(changes, job_id)
        attempts.record_start(changes, attempt, {"started_at": start.timestamp()})
        if paused:
            control.suspend().run(changes, attempt.task)
    if seconds is not None:
        end = start + timedelta(seconds=seconds + paused)
        report = {"cause": cause, "running_seconds": seconds, "ended_at": end.timestamp()}
        report |= {"cpu_seconds": seconds * attempt.ncpus * busy, "exit_code": 0}
        with frozen_at(end), job_transaction(Actor()) as changes:
            attempts.record_end(changes, attempt, report)


def command(user, line, zone="UTC"):
    """The output of a user's command, which must succeed."""
    return Commands(user, TZ=zone)(line)
