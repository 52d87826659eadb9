"""Jobs and their mail. They are only read here; actions go through lifecycle/."""

from typing import Any, ClassVar

from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Max, QuerySet
from django.http import HttpRequest, HttpResponse

from scheduling import privacy
from scheduling.admin.base import LongList, ReadOnly, actor_of, ask_first, confirmed, report
from scheduling.core import units
from scheduling.core.states import FINISHED, JOB_STATES, State
from scheduling.lifecycle import control, migration
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Attempt, Event, Job, Mail, Task

NAMES_SEARCHED = 100_000
Answer = HttpResponse | None


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 19 else None


class ByState(admin.SimpleListFilter):
    title = parameter_name = "state"
    _SEVERAL = {"active": ("running", "suspended"), "waiting": ("queued", "held")}

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        if model_admin.model is Task:
            return [(state.value, state.value) for state in State]
        several = [(name, " or ".join(states)) for name, states in self._SEVERAL.items()]
        return [*several, *((state, state) for state in JOB_STATES)]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not (state := self.value()):
            return queryset
        rows = queryset if state in FINISHED else queryset.filter(ended_at=None)  # By its index.
        return rows.filter(state__in=self._SEVERAL.get(state, [state]))


class JobRecords(ReadOnly, LongList):
    """Staff who are not superusers see no more of a job than any other user does."""

    shortened = ""  # The field for which they get `summary`.
    private: tuple[str, ...] = ()  # Those that they do not get.

    def _shown(self, request: HttpRequest, names: Any) -> list[Any]:
        if request.user.is_superuser:
            return list(names)
        return ["summary" if n == self.shortened else n for n in names if n not in self.private]

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        return self._shown(request, super().get_list_display(request))

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        return self._shown(request, super().get_fields(request, obj))

    def summary(self, row: Any) -> str:
        return privacy.public_text(getattr(row, self.shortened))


@admin.register(Job)
class JobAdmin(JobRecords):
    shortened = "why"
    list_display = ("id", "name", "owner", "project", "queue", "state", "why", "submitted_at")
    list_filter = (ByState, "queue", "project")
    list_select_related = ("owner", "project", "queue")
    search_fields = ("name",)
    search_help_text = f"An id, a user, or part of the name of one of the last {NAMES_SEARCHED:,}"
    fields = (
        *("id", "name", "owner", "account", "project", "queue", "dialect", "state", "why"),
        *("ncpus", "memory", "ngpus", "walltime", "array", "exit_status"),
        *("submitted_at", "started_at", "ended_at"),
    )
    actions = (
        *("hold", "release", "suspend", "resume", "checkpoint", "migrate", "requeue"),
        *("cancel", "force_cancel"),
    )

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Job], search_term: str
    ) -> tuple[QuerySet[Job], bool]:
        if not (text := search_term.strip()):
            return queryset, False
        if number := _number(text):
            return queryset.filter(id=number), False
        if user := User.objects.filter(username=text).first():
            return queryset.filter(owner=user), False
        newest = Job.objects.aggregate(id=Max("id"))["id"] or 0
        return queryset.filter(id__gt=newest - NAMES_SEARCHED, name__icontains=text), False

    def memory(self, job: Job) -> str:
        return units.size_text(job.mem_bytes)

    def walltime(self, job: Job) -> str:
        return units.clock(job.walltime_seconds) if job.walltime_seconds else "no limit"

    @admin.action(description="Cancel")
    def cancel(self, request: HttpRequest, jobs: QuerySet[Job]) -> Answer:
        question = ("Cancel", "Running jobs are stopped, and what they have not saved is lost.")
        return self._ask(request, jobs, control.cancel(), "cancelled", question)

    @admin.action(description="Cancel by force, without waiting for the node")
    def force_cancel(self, request: HttpRequest, jobs: QuerySet[Job]) -> Answer:
        loss = "They end at once. Their processes run on until their nodes next answer."
        action = control.cancel(force=True)
        return self._ask(request, jobs, action, "cancelled", ("Forcibly cancel", loss))

    @admin.action(description="Requeue: stop, and run again")
    def requeue(self, request: HttpRequest, jobs: QuerySet[Job]) -> Answer:
        question = (
            "Requeue",
            "They are stopped, and start again from their last checkpoint or afresh.",
        )
        return self._ask(request, jobs, control.requeue(), "requeued", question)

    @admin.action(description="Suspend")
    def suspend(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        self._perform(request, jobs, control.suspend(), "suspended")

    @admin.action(description="Resume")
    def resume(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        self._perform(request, jobs, control.resume(), "resumed")

    @admin.action(description="Hold, so that the owner cannot release")
    def hold(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        self._perform(request, jobs, control.hold("s"), "held")

    @admin.action(description="Release")
    def release(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        self._perform(request, jobs, control.release(), "released")

    @admin.action(description="Checkpoint")
    def checkpoint(self, request: HttpRequest, jobs: QuerySet[Job]) -> None:
        self._perform(request, jobs, migration.checkpoint(), "asked for a checkpoint")

    @admin.action(description="Migrate: checkpoint if possible, and continue elsewhere")
    def migrate(self, request: HttpRequest, jobs: QuerySet[Job]) -> Answer:
        question = ("Migrate", "A job that takes no checkpoints starts again from the beginning.")
        return self._ask(request, jobs, migration.migrate(), "moved", question)

    def _ask(
        self,
        request: HttpRequest,
        jobs: QuerySet[Job],
        action: control.Action,
        done: str,
        question: tuple[str, str],
    ) -> Answer:
        live = jobs.filter(ended_at=None)
        if (agreed := confirmed(request, live)) is None and live.exists():
            return ask_first(self, request, live, *question)
        self._perform(request, live.none() if agreed is None else agreed, action, done)
        return None

    def _perform(
        self, request: HttpRequest, jobs: QuerySet[Job], action: control.Action, done: str
    ) -> None:
        """Finished jobs are passed over, so that "select all" costs no more than the queue."""
        ids = jobs.filter(ended_at=None).values_list("id", flat=True)
        results = control.perform(action, [Selection(pk) for pk in ids], actor_of(request))
        report(request, results, done)


class HistoryAdmin(JobRecords):
    search_fields = ("=job__id",)
    search_help_text = "A job's id"
    list_select_related: ClassVar[tuple[str, ...]] = ("job",)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        text = search_term.strip()
        return queryset.filter(job=_number(text) or 0) if text else queryset, False


@admin.register(Task)
class TaskAdmin(HistoryAdmin):
    list_display = ("job", "indices", "state", "runs", "message")
    shortened, private = "message", ("checkpoint", "failed_launches")
    list_filter = (ByState,)


@admin.register(Attempt)
class AttemptAdmin(HistoryAdmin):
    list_display = ("id", "job", "node", "started_at", "ended_at", "cause", "exit_code")
    list_filter = ("node",)
    list_select_related = ("job", "node")
    exclude = ("stdout", "stderr")


@admin.register(Event)
class EventAdmin(HistoryAdmin):
    list_display = ("at", "job", "indices", "text", "actor")
    shortened = "text"

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """An event's own page has its whole text as the title."""
        is_open = obj is None or request.user.is_superuser
        return is_open and super().has_view_permission(request, obj)


@admin.register(Mail)
class MailAdmin(HistoryAdmin):
    list_display = ("subject", "recipients", "sent_at", "due_at", "tries", "error")
    private = ("body",)
