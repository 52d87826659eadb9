"""The real scheduler and database in the test's process, with stand-in nodes and a frozen clock.

Nothing happens by itself. The scheduler makes passes only inside these methods, and time moves
only in `advance` and `update_estimates`, so a test gives the same result on every run:

    job = loop.submit("-c 4 -t 60")
    loop.advance(600)
    loop.node("n01").reboot()
    assert loop.states(job) == ["running"]  # In its second attempt.
"""

import time

from django.contrib.auth.models import User
from django.utils import timezone

from nodes.models import Node
from scheduling.config import cluster_config
from scheduling.lifecycle import job_request
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit
from scheduling.loop.scheduler import Scheduler
from scheduling.models import Job
from scheduling.sitefile import applying, schema
from tests.support.stand_in_nodes import StandInLinks

MAX_PASSES = 1000  # At one moment. A scheduler that needs more is going round in circles.


class Loop:
    """A site's scheduler under a test's control. `clock` comes from `all_clocks_frozen_at`."""

    def __init__(self, clock):
        self.links = StandInLinks()
        self.scheduler = None  # The next pass starts one.
        self._clock = clock

    # The site

    def apply(self, **sections):
        """Change the settings, as a site file with these sections would."""
        applying.apply(schema.SiteFile.model_validate(sections))

    def node(self, name):
        """The stand-in for a node of the site."""
        return self.links.node(Node.objects.get(name=name).pk)

    # The scheduler and the clock

    @property
    def now(self):
        return timezone.now()

    def run_until_idle(self):
        """Run passes until the scheduler and the nodes have no more to do at this moment.

        A pass that raises an error ends its scheduler, as it would end the real process.
        """
        scheduler = self.scheduler or Scheduler(self.links.open)
        self.scheduler = None
        for _ in range(MAX_PASSES):
            scheduler.receive_messages()
            scheduler.run_pass()
            self.links.enforce_walltimes()
            if not (self.links.has_messages or scheduler.has_unfinished_work):
                self.scheduler = scheduler
                return
        raise AssertionError(f"the scheduler is still busy after {MAX_PASSES} passes")

    def stop_scheduler(self):
        """Drop the scheduler as a crash would. Its successor has only the database to go by."""
        self.scheduler = None

    def advance(self, seconds, step=None):
        """Let time pass, with a pass at each deadline of a job or run, and every `step` seconds.

        The scheduler's heartbeats are skipped, so that a month costs little. What it only polls
        for, such as the end of a silent node's grace time, is noticed at the next of these passes.
        """
        self.run_until_idle()
        end = time.time() + seconds
        while (now := time.time()) < end:
            deadlines = (
                end,
                now + (step or seconds),
                self.links.next_deadline,
                self.scheduler.dispatcher.next_plan_at,
                self.scheduler.active_jobs.next_deadline,
            )
            self._clock.shift(min(deadline for deadline in deadlines if deadline > now) - now)
            self.links.enforce_walltimes()
            self.links.report_usage()
            self.run_until_idle()

    def step_clock(self, seconds):
        """Move the clocks forward or back, with no pass."""
        self._clock.shift(seconds)

    def update_estimates(self):
        """Give the waiting jobs their reasons and start estimates. This takes two seconds."""
        self.run_until_idle()
        self.scheduler.dispatcher.request_forecast()
        for _ in range(2):  # The first call schedules the forecast, and the second makes it.
            self._clock.shift(1)
            self.scheduler.do_background_work()

    # Jobs

    def parse(self, options, prefix="#SBATCH"):
        """The submission that a script with this one directive makes."""
        request = job_request.JobRequest(f"#!/bin/sh\n{prefix} {options}\n")
        return job_request.to_submission(request, cluster_config.current())

    def submit(self, options, user="owner", prefix="#SBATCH"):
        """Submit a job and return its id. No pass runs, so several jobs can arrive together."""
        owner = User.objects.get(username=user)
        submission = self.parse(options, prefix)
        admitted = admit(submission, owner, cluster_config.current())
        return submit([(submission, admitted)], owner, "head")[0].id

    def job(self, job_id):
        return Job.objects.get(id=job_id)

    def states(self, *job_ids):
        """The jobs' states, once the scheduler is idle."""
        self.run_until_idle()
        return [self.job(job_id).state for job_id in job_ids]

    def runs(self, job_id):
        """The job's runs, oldest first: one for each running task, on the node of its script."""
        attempt_ids = set(self.job(job_id).attempts.values_list("pk", flat=True))
        own = [run for run in self.links.runs if run.attempt_id in attempt_ids]
        on_first_nodes = [run for run in own if run.request["position"] == 0]
        return sorted(on_first_nodes, key=lambda run: run.attempt_id)

    def end(self, job_id, **report):
        """End the job's running tasks, with success unless the report says otherwise."""
        runs = self.runs(job_id)
        assert runs, f"job {job_id} is {self.job(job_id).state}, and runs on no node"
        for run in runs:
            run.end(**(report or {"exit_code": 0}))
        self.run_until_idle()
