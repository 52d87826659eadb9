"""The admin's lists of jobs, tasks, attempts, events and mail.

The rows are read-only here. The job list's action menu is built from lifecycle/job_actions.py.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Max, QuerySet
from django.http import HttpRequest, HttpResponse

from scheduling import privacy
from scheduling.admin.base import (
    LargeTableAdmin,
    ReadOnlyMixin,
    confirmation_page,
    confirmed_rows,
    report_results,
    request_actor,
)
from scheduling.core import units
from scheduling.core.states import FINISHED, JOB_STATES, State
from scheduling.lifecycle import action_runner, job_actions
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Attempt, Event, Job, Mail, Task

NAMES_SEARCHED = 100_000  # A search by name has no index, so it covers only the newest jobs.


class StateFilter(admin.SimpleListFilter):
    """Filters jobs or tasks by state."""

    title = parameter_name = "state"
    _GROUPS = {"active": ("running", "suspended"), "waiting": ("queued", "held")}

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        if model_admin.model is Task:
            return [(state.value, state.value) for state in State]
        groups = [(name, " or ".join(states)) for name, states in self._GROUPS.items()]
        return [*groups, *((state, state) for state in JOB_STATES)]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not (state := self.value()):
            return queryset
        if state not in FINISHED:
            queryset = queryset.filter(ended_at=None)  # This lets the database use an index.
        return queryset.filter(state__in=self._GROUPS.get(state, [state]))


class JobRecordAdmin(ReadOnlyMixin, LargeTableAdmin):
    """A read-only list in which staff who are not superusers see no more than any other user."""

    summarised_field = ""  # Such staff see `summary` in place of this field.
    private_fields: tuple[str, ...] = ()  # Such staff do not see these fields.
    long_fields: tuple[str, ...] = ()  # These can be a megabyte, so they are read only if shown.

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).defer(*self.long_fields)

    def _visible_fields(self, request: HttpRequest, names: Any) -> list[Any]:
        if request.user.is_superuser:
            return list(names)
        public = [name for name in names if name not in self.private_fields]
        return ["summary" if name == self.summarised_field else name for name in public]

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        return self._visible_fields(request, super().get_list_display(request))

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        return self._visible_fields(request, super().get_fields(request, obj))

    def summary(self, row: Any) -> str:
        return privacy.public_text(getattr(row, self.summarised_field))


def _menu_action(
    action: job_actions.JobAction, item: job_actions.AdminMenuItem
) -> Callable[..., HttpResponse | None]:
    """Turn an entry of the registry into an action of Django admin."""

    @admin.action(description=item.label)
    def run(page: "JobAdmin", request: HttpRequest, jobs: QuerySet[Job]) -> HttpResponse | None:
        # Finished jobs are skipped, so that "select all" costs no more than the queue is long.
        jobs = jobs.filter(ended_at=None)
        if item.question:
            agreed = confirmed_rows(request, jobs)
            if agreed is None and jobs.exists():
                return confirmation_page(page, request, jobs, item.question, item.consequence)
            jobs = jobs.none() if agreed is None else agreed
        selections = [Selection(job_id) for job_id in jobs.values_list("id", flat=True)]
        build = item.build or action.build
        report_results(
            request,
            action_runner.results_of(build(), selections, request_actor(request)),
            action.past_tense,
        )
        return None

    run.__name__ = action.verb  # Django uses the function's name as the menu's value.
    return run


@admin.register(Job)
class JobAdmin(JobRecordAdmin):
    """All jobs, searchable by id, owner or name."""

    summarised_field = "why"
    long_fields = ("spec_json", "array")
    list_display = ("id", "name", "owner", "project", "queue", "state", "why", "submitted_at")
    list_filter = (StateFilter, "queue", "project")
    list_select_related = ("owner", "project", "queue")
    search_fields = ("name",)
    search_help_text = f"An id, a user, or part of the name of one of the last {NAMES_SEARCHED:,}"
    fields = (
        *("id", "name", "owner", "account", "project", "queue", "dialect", "state", "why"),
        *("ncpus", "memory", "ngpus", "walltime", "array", "exit_status"),
        *("submitted_at", "started_at", "ended_at"),
    )
    actions = tuple(
        _menu_action(action, action.admin) for action in job_actions.ACTIONS if action.admin
    )

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Job], search_term: str
    ) -> tuple[QuerySet[Job], bool]:
        if not (text := search_term.strip()):
            return queryset, False
        if number := units.id_or_none(text):
            return queryset.filter(id=number), False
        if user := User.objects.filter(username=text).first():
            return queryset.filter(owner=user), False
        newest = Job.objects.aggregate(id=Max("id"))["id"] or 0
        return queryset.filter(id__gt=newest - NAMES_SEARCHED, name__icontains=text), False

    def memory(self, job: Job) -> str:
        return units.format_size(job.mem_bytes)

    def walltime(self, job: Job) -> str:
        return units.format_duration(job.walltime_seconds) if job.walltime_seconds else "no limit"


class HistoryAdmin(JobRecordAdmin):
    """A list of rows that belong to jobs, searchable by the job's id."""

    search_fields = ("=job__id",)
    search_help_text = "A job's id"
    list_select_related: ClassVar[tuple[str, ...]] = ("job",)
    long_fields: tuple[str, ...] = ("job__spec_json", "job__array")

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        text = search_term.strip()
        return queryset.filter(job=units.id_or_none(text) or 0) if text else queryset, False


@admin.register(Task)
class TaskAdmin(HistoryAdmin):
    """The tasks of all jobs."""

    list_display = ("job", "indices", "state", "runs", "message")
    summarised_field = "message"
    private_fields = ("checkpoint", "failed_launches")
    list_filter = (StateFilter,)


@admin.register(Attempt)
class AttemptAdmin(HistoryAdmin):
    """Every run of every task."""

    list_display = ("id", "job", "node", "started_at", "ended_at", "cause", "exit_code")
    list_filter = ("node",)
    list_select_related = ("job", "node")
    long_fields = (*HistoryAdmin.long_fields, "placement")
    exclude = ("stdout", "stderr")


@admin.register(Event)
class EventAdmin(HistoryAdmin):
    """The history of all jobs."""

    list_display = ("at", "job", "indices", "text", "actor")
    summarised_field = "text"

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Keep an event's own page for superusers, since its title is the event's whole text."""
        may_view = obj is None or request.user.is_superuser
        return may_view and super().has_view_permission(request, obj)


@admin.register(Mail)
class MailAdmin(HistoryAdmin):
    """Mail about jobs, sent or still to be sent."""

    list_display = ("subject", "recipients", "sent_at", "due_at", "tries", "error")
    private_fields = ("body",)
