"""The data of the job page, for one user, in parts that are rendered again only when they change.

Each part has a template in jobs/parts/ and a stamp: a checksum that is far cheaper than the part,
and changes whenever the part would. Templates read the rest lazily, so an unchanged part costs
nothing.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Count, Max, Q, Sum
from django.utils import timezone

from portal.pages.jobs import job_charts, job_graph, job_logs
from scheduling import privacy
from scheduling.config import cluster_config
from scheduling.core import states
from scheduling.core.states import State
from scheduling.dialects import DIALECTS, hostlist
from scheduling.execution import output
from scheduling.indices import MAX_INDEX
from scheduling.lifecycle import environments, job_actions, lookup
from scheduling.models import Attempt, Event, Job, Step, Task
from scheduling.reports import diagnosis, task_grid, workflow
from scheduling.reports.estimates import StartEstimate, StartEstimator

EVENTS_SHOWN = 50
STEPS_SHOWN = 20


@dataclass
class JobPageContext:
    """What a user sees of a job. Templates know it as `page`."""

    job: Job
    user: User
    index: int | None = None  # The chosen task of an array.
    first: int | None = None  # The span of indices that the grid shows.
    last: int | None = None
    workflow_ids: Sequence[int] = ()  # The jobs in the workflow graph that the browser shows.

    @cached_property
    def may_see_details(self) -> bool:
        """Whether the user is the owner or an admin. Others see only the summary."""
        return self.job.is_open_to(self.user)

    @property
    def is_erased(self) -> bool:
        return self.may_see_details and environments.is_erased(self.job)

    @property
    def reason(self) -> str:
        return privacy.visible_reason(self.user, self.job)

    @property
    def is_owner(self) -> bool:
        return self.job.owner_id == self.user.pk

    @cached_property
    def task(self) -> Task | None:
        """The chosen task of an array, or the only task of another job."""
        if not self.may_see_details or (self.job.array and self.index is None):
            return None
        return lookup.task_at(self.job, self.index or 0)

    @property
    def is_finished(self) -> bool:
        return self.task.is_finished if self.task else bool(self.job.ended_at)

    @cached_property
    def attempt(self) -> Attempt | None:
        """The attempt whose output is shown."""
        if not self.may_see_details or not self.job.started_at:
            return None
        if self.job.spec.imported:
            return self.task.attempts.order_by("ended_at", "id").last() if self.task else None
        if self.job.spec.interactive:
            return self.job.attempts.exclude(started_at=None).order_by("id").last()
        return output.latest_attempt(self.job, self.index)

    @property
    def measured_attempt(self) -> Attempt | None:
        """The attempt whose figures are shown. A whole array has none."""
        return self.attempt if self.task else None

    @cached_property
    def start_estimate(self) -> StartEstimate:
        if self.job.state != "queued":
            return StartEstimate()
        return StartEstimator(cluster_config.current()).estimate(self.job)

    @cached_property
    def neighbours(self) -> list[tuple[int, str, datetime | None]]:
        """The id, state and end of each job in the workflow graph."""
        if not self.workflow_ids:
            return []
        jobs = privacy.visible_jobs(self.user).filter(id__in=self.workflow_ids).order_by("id")
        return list(jobs.values_list("id", "state", "ended_at"))

    @cached_property
    def step_summary(self) -> dict[str, Any]:
        """The `count` of the shown attempt's steps, and sums that change whenever one does."""
        if not self.measured_attempt:
            return {}
        return self.measured_attempt.steps.aggregate(
            Count("ended_at"), Sum("cpu_seconds"), Sum("max_rss_bytes"), count=Count("id")
        )

    def stamps(self) -> dict[str, str]:
        """Return the stamp of each part that the user may see."""
        job = self.job
        task = self.task
        measured_attempt = self.measured_attempt
        job_state = (
            job.state,
            self.reason,
            job.started_at,
            job.ended_at,
            job.finished_count,
            job.spec_json,
        )
        start = self.start_estimate.start and self.start_estimate.start.replace(second=0)
        estimate = self.start_estimate._replace(start=start)
        # Every change of a task is an event, so the last one stands for them all.
        last_event = self.may_see_details and job.events.aggregate(last=Max("id"))["last"]
        task_state = (task.state, task.runs, task.holds, task.checkpoint) if task else last_event
        measured = measured_attempt and (
            measured_attempt.pk,
            measured_attempt.measured_at,
            measured_attempt.checkpointed_at,
        )
        inputs: dict[str, object] = {"summary": (job_state, estimate, task_state, measured)}
        inputs["facts"] = (job_state, task_state, measured, None if job.array else last_event)
        if self.may_see_details:
            inputs["buttons"] = (job_state, task_state)
            inputs["diagnosis"] = (job.state, job.reason, job.failed_count, task and task_state)
            inputs["charts"] = measured
            inputs["steps"] = (measured, self.step_summary)
            inputs["workflow"] = (self.neighbours, job.dependents.count(), job.reason)
            if job.array:
                inputs["tasks"] = (job_state, last_event, task_state)
        return {name: f"{zlib.crc32(ascii(value).encode()):x}" for name, value in inputs.items()}

    @property
    def may_change(self) -> bool:
        """Whether the page must keep polling."""
        return not self.job.ended_at or any(not ended_at for *_, ended_at in self.neighbours)

    # The rest is for the templates.

    @property
    def dialect(self) -> str:
        return DIALECTS[self.job.dialect].title

    @property
    def nodes(self) -> str:
        return hostlist.fold(self.measured_attempt.node_names) if self.measured_attempt else ""

    @property
    def elapsed(self) -> float:
        if self.measured_attempt and self.task:
            return self.measured_attempt.elapsed_seconds(
                timezone.now(), self.task.state == State.SUSPENDED
            )
        job = self.job
        end = job.ended_at or timezone.now()
        return (end - (job.started_at or end)).total_seconds()

    @property
    def waited(self) -> float:
        job = self.job
        end = job.started_at or job.ended_at or timezone.now()
        return max((end - job.submitted_at).total_seconds(), 0)

    @property
    def job_elapsed(self) -> float:
        """How many seconds the whole job has run, even if one task is chosen."""
        return JobPageContext(self.job, self.user).elapsed if self.job.array else self.elapsed

    @property
    def deadline(self) -> datetime | None:
        """When the running job will reach its walltime."""
        job = self.job
        measured_attempt = self.measured_attempt
        if job.array or not measured_attempt or measured_attempt.ended_at:
            return None
        if job.state != "running" and not measured_attempt.is_suspended_by_choice:
            return None
        left = measured_attempt.walltime_seconds and timedelta(
            seconds=measured_attempt.walltime_seconds - self.elapsed
        )
        return timezone.now() + left if left else None

    @property
    def events(self) -> list[Event]:
        events = self.job.events.order_by("-id")
        if self.job.array and self.task:
            events = events.filter(Q(indices=str(self.index)) | Q(indices=""))
        return list(events[:EVENTS_SHOWN])[::-1] if self.may_see_details else []

    @property
    def steps(self) -> list[tuple[Step, float]]:
        """Some steps, each with its time. Those that succeeded are left out first."""
        if not (self.measured_attempt and self.step_summary["count"]):
            return []
        latest = self.measured_attempt.steps.order_by("-number")
        succeeded = Q(cause="exit", exit_code=0)
        steps = list(latest.exclude(succeeded)[:STEPS_SHOWN])
        steps += latest.filter(succeeded)[: STEPS_SHOWN - len(steps)]
        now = timezone.now()
        return [
            (step, step.elapsed_seconds(now))
            for step in sorted(steps, key=lambda step: step.number)
        ]

    @property
    def history_days(self) -> int | None:
        """How long the site keeps events, if this job is old enough to have lost its own."""
        days = cluster_config.current().site.keep_events_days
        ended_at = self.job.ended_at
        if not (days and ended_at and self.may_see_details) or self.job.spec.imported:
            return None
        return days if ended_at < timezone.now() - timedelta(days=days) else None

    @property
    def directory(self) -> str:
        return output.displayable(self.job.spec.workdir)

    @property
    def script(self) -> str:
        return output.displayable(self.job.payload.script)

    @property
    def streams(self) -> dict[str, str]:
        return job_logs.streams(self.job) if self.may_see_details else {}

    @property
    def checkpointed_at(self) -> datetime | None:
        taken = Attempt.objects.filter(task=self.task).aggregate(last=Max("checkpointed_at"))
        return taken["last"]  # type: ignore[no-any-return]

    @property
    def diagnosis(self) -> diagnosis.Diagnosis | None:
        return diagnosis.diagnose(self.job, cluster_config.current(), self.task)

    @property
    def charts(self) -> list[dict[str, Any]]:
        return job_charts.usage_charts(self.measured_attempt) if self.measured_attempt else []

    @cached_property
    def cells(self) -> list[task_grid.Cell]:
        last = MAX_INDEX if self.last is None else self.last
        return task_grid.cells(self.job, self.first or 0, last)

    @property
    def totals(self) -> dict[str, int]:
        return task_grid.totals(self.cells)

    @property
    def has_spans(self) -> bool:
        return any(cell.first != cell.last for cell in self.cells)

    @property
    def task_state(self) -> str:
        return states.job_state([self.task.state]) if self.task else ""

    @cached_property
    def workflow(self) -> workflow.Workflow:
        return workflow.connected_jobs(self.job, self.user)

    @property
    def drawing(self) -> job_graph.Drawing:
        return job_graph.draw(self.workflow)

    @property
    def job_buttons(self) -> list[job_actions.OfferedButton]:
        target = job_actions.Target(self.job, self.user, self.task, self.attempt)
        return job_actions.buttons_for(target)

    @property
    def task_buttons(self) -> list[job_actions.OfferedButton]:
        target = job_actions.Target(self.job, self.user, self.task, self.attempt, is_task=True)
        return job_actions.buttons_for(target)
