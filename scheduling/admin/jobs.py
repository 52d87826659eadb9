"""Jobs and their mail. They are only read here; actions go through lifecycle/."""

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from scheduling import units
from scheduling.admin.base import ReadOnly, actor_of, report
from scheduling.lifecycle import control, moving
from scheduling.lifecycle.finding import Selection
from scheduling.models import Attempt, Event, Job, Mail, Task


@admin.register(Job)
class JobAdmin(ReadOnly, admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = ("id", "name", "owner", "project", "queue", "state", "why", "submitted_at")
    list_filter = ("state", "queue", "project")
    search_fields = ("=id", "name", "owner__username")
    fields = (
        *("id", "name", "owner", "account", "project", "queue", "dialect", "state", "why"),
        *("ncpus", "memory", "ngpus", "walltime", "array", "exit_status"),
        *("submitted_at", "started_at", "ended_at"),
    )
    actions = ("cancel", "hold", "release", "checkpoint", "migrate")
    show_full_result_count = False

    def memory(self, job: Job) -> str:
        return units.size_text(job.mem_bytes)

    def walltime(self, job: Job) -> str:
        return units.clock(job.walltime_seconds) if job.walltime_seconds else "no limit"

    @admin.action(description="Cancel")
    def cancel(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        self._perform(request, jobs, control.cancel(), "cancelled")

    @admin.action(description="Hold, so that the owner cannot release")
    def hold(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        self._perform(request, jobs, control.hold("s"), "held")

    @admin.action(description="Release")
    def release(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        self._perform(request, jobs, control.release(), "released")

    @admin.action(description="Checkpoint")
    def checkpoint(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        self._perform(request, jobs, moving.checkpoint(), "asked for a checkpoint")

    @admin.action(description="Migrate: checkpoint if possible, and continue elsewhere")
    def migrate(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        self._perform(request, jobs, moving.migrate(), "moved")

    def _perform(
        self, request: HttpRequest, jobs: QuerySet[Job], action: control.Action, done: str
    ) -> None:
        selections = [Selection(job_id) for job_id in jobs.values_list("id", flat=True)]
        report(request, control.perform(action, selections, actor_of(request)), done)


class HistoryAdmin(ReadOnly, admin.ModelAdmin):  # type: ignore[type-arg]
    search_fields = ("=job__id",)
    search_help_text = "A job's id"
    ordering = ("-id",)
    show_full_result_count = False


@admin.register(Task)
class TaskAdmin(HistoryAdmin):
    list_display = ("job", "indices", "state", "runs", "message")
    list_filter = ("state",)


@admin.register(Attempt)
class AttemptAdmin(HistoryAdmin):
    list_display = ("id", "job", "node", "started_at", "ended_at", "cause", "exit_code")
    list_filter = ("node",)
    exclude = ("stdout", "stderr")


@admin.register(Event)
class EventAdmin(HistoryAdmin):
    list_display = ("at", "job", "indices", "text", "actor")


@admin.register(Mail)
class MailAdmin(HistoryAdmin):
    list_display = ("subject", "recipients", "sent_at", "due_at", "tries", "error")
