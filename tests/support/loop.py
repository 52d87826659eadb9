"""The real scheduling loop and database in the test's process, with stand-in nodes and a clock."""

import time
from collections import deque
from datetime import timedelta

from django.contrib.auth.models import User
from django.urls import get_resolver
from django.utils import timezone

from scheduling.config import cluster_config
from scheduling.lifecycle import job_request
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit
from scheduling.loop.scheduler import Scheduler
from scheduling.models import Job
from scheduling.sitefile import applying, schema

FACTS = {"cpus": 1, "mem_total": 1 << 40, "mem_free": 1 << 40, "swap_free": 0, "swap_total": 0}
FACTS |= {"load": 0, "arch": "x86_64", "gpus": 0, "confinement": "cgroup v2"}


class Nodes:
    """In place of the links. A run lasts until its walltime, unless the test ends it."""

    def __init__(self, site):
        self.site, self.heard, self.known = site, deque(), set()
        self.runs = {}  # By attempt and node: its start and its walltime.
        self.overrun = 0  # Seconds that a run takes to die at its walltime.

    def connect(self, epoch):
        self.known = set()
        self.heard.clear()
        return self

    def keep(self, targets):
        for node in targets.keys() - self.known:
            self.known.add(node)
            own = [attempt for attempt, at in self.runs if at == node]
            facts = {**FACTS, "hostname": f"host{node}"}
            self.say(node, type="welcome", incarnation="boot", facts=facts, attempts=own)
        return set()

    def say(self, node, **message):
        self.heard.append((node, message))

    def messages(self):
        while self.heard:
            yield self.heard.popleft()

    def send(self, node, messages):
        for message in messages:
            kind, key = message["type"], (message.get("attempt"), node)
            if kind == "start":
                self.runs[key] = [self.site.stamp, message["walltime_seconds"]]
                self.say(node, type="started", attempt=key[0], started_at=self.site.stamp)
            elif kind == "walltime" and key in self.runs:
                self.runs[key][1] = message["seconds"]
            elif kind == "stop" and key in self.runs:
                self.end(key, cause=message["cause"], signal=15)

    def end(self, key, cause="", **report):
        began, _ = self.runs.pop(key)
        times = {"started_at": began, "ended_at": self.site.stamp}
        times["running_seconds"] = self.site.stamp - began
        self.say(key[1], type="ended", attempt=key[0], cause=cause, **times, **report)

    def deadlines(self):
        runs = self.runs.items()
        return {key: began + limit + self.overrun for key, (began, limit) in runs if limit}

    def report(self):
        for key, deadline in self.deadlines().items():
            if deadline <= self.site.stamp:
                self.end(key, cause="walltime", signal=9)
        for (attempt, node), (began, _) in self.runs.items():
            self.say(node, type="usage", attempt=attempt, running_seconds=self.site.stamp - began)


class Loop:
    def __init__(self, monkeypatch, now=None):
        self.now = (now or timezone.now()).replace(microsecond=0)
        self.nodes, self.scheduler = Nodes(self), None
        get_resolver().check()  # A module that is first imported later would keep the false clock.
        monkeypatch.setattr(timezone, "now", lambda: self.now)
        monkeypatch.setattr(time, "monotonic", lambda: self.stamp)
        monkeypatch.setattr(time, "time", lambda: self.stamp)

    @property
    def stamp(self):
        return self.now.timestamp()

    def apply(self, **sections):
        applying.apply(schema.SiteFile.model_validate(sections))

    def read(self, options, prefix="#SBATCH"):
        return job_request.read(
            job_request.JobRequest(f"#!/bin/sh\n{prefix} {options}\n"), cluster_config.current()
        )

    def submit(self, options, user="owner", prefix="#SBATCH"):
        """The new job's id."""
        owner, submission = User.objects.get(username=user), self.read(options, prefix)
        admitted = admit(submission, owner, cluster_config.current())
        return submit([(submission, admitted)], owner, "head")[0].id

    def settle(self):
        """Run passes until the nodes have no more to say. One that raises ends its leader."""
        scheduler, self.scheduler = self.scheduler or Scheduler(self.nodes.connect), None
        while True:
            scheduler.collect()
            scheduler.run_pass()
            if not (self.nodes.heard or scheduler.has_unfinished_work):
                self.scheduler = scheduler
                return self

    def explain(self):
        """Give the waiting jobs their reasons and estimates."""
        self.settle().now += timedelta(seconds=1)
        self.scheduler.dispatcher.expect_change()
        self.scheduler.between_passes()
        self.now += timedelta(seconds=1)
        self.scheduler.between_passes()

    def wait(self, seconds, step=None):
        """Let time pass, with a pass whenever the loop or a node wants one, and every `step`."""
        end = self.settle().stamp + seconds
        while self.stamp < end:
            alarms = (
                self.scheduler.dispatcher.look_again_at,
                self.scheduler.active_jobs.next_deadline,
            )
            stops = [end, self.stamp + (step or seconds), *self.nodes.deadlines().values()]
            stop = min(stops + [alarm for alarm in alarms if alarm > self.stamp])
            self.now += timedelta(seconds=max(stop - self.stamp, 0))
            self.nodes.report()
            self.settle()

    def end(self, job_id, **report):
        """End the job's runs, by default with success."""
        own = {attempt.pk for attempt in self.job(job_id).attempts.all()}
        for key in [key for key in self.nodes.runs if key[0] in own]:
            self.nodes.end(key, **(report or {"exit_code": 0}))
        self.settle()

    def job(self, job_id):
        return Job.objects.get(id=job_id)

    def states(self, *job_ids):
        self.settle()
        return [self.job(job_id).state for job_id in job_ids]
