"""The filters of the job list, which the page and the API share."""

import re
from datetime import date, datetime, time, timedelta
from typing import Any

from django import forms
from django.db.models import Q, QuerySet
from django.utils import timezone
from django_filters import rest_framework as filters

from scheduling.core.states import JOB_STATES
from scheduling.models import ImportedJob, Job, Task

# All jobs, newest first, with the related rows that a list shows.
JOB_SUMMARIES = Job.objects.select_related("owner", "project", "queue").order_by("-id")
_DATE_INPUT = forms.DateInput({"type": "date"})


class StateMenu(forms.Select):
    """A menu for choosing one state, which also accepts a URL that names several."""

    def value_from_datadict(self, data: Any, files: Any, name: str) -> list[str]:
        states = forms.SelectMultiple().value_from_datadict(data, files, name) or ()
        return [state for state in states if state]

    def optgroups(self, name: str, value: list[str], attrs: Any = None) -> Any:
        menu = forms.Select(choices=[("", "Any state"), *self.choices])
        return menu.optgroups(name, value or [""], attrs)


class JobFilter(filters.FilterSet):  # type: ignore[misc]
    """Filters jobs by text, state, owner, project, queue and day of submission."""

    q = filters.CharFilter(
        label="Search", method="search", max_length=255, help_text="An id, or part of a name."
    )
    state = filters.MultipleChoiceFilter(
        choices=[(state, state.title()) for state in JOB_STATES],
        widget=StateMenu,
        distinct=False,
        help_text="Repeat it for jobs in any of several states.",
    )
    user = filters.CharFilter("owner__username", label="User", method="filter_by_name")
    project = filters.CharFilter("project__name", label="Project", method="filter_by_name")
    queue = filters.CharFilter("queue__name", label="Queue", method="filter_by_name")
    since = filters.DateFilter(label="Submitted from", method="filter_by_day", widget=_DATE_INPUT)
    until = filters.DateFilter(label="Submitted until", method="filter_by_day", widget=_DATE_INPUT)

    def filter_by_name(self, jobs: QuerySet[Job], path: str, name: str) -> QuerySet[Job]:
        """Filter by a related row's name, looking up its primary key first.

        Only with the key can the database estimate how many jobs match, and choose an index.
        """
        field, column = path.split("__")
        model: Any = Job._meta.get_field(field).related_model
        keys = model.objects.filter(**{column: name}).values_list("pk", flat=True)
        return jobs.filter(**{f"{field}__in": list(keys)})

    def search(self, jobs: QuerySet[Job], name: str, text: str) -> QuerySet[Job]:
        """Match part of a name, or an id in any system's form, such as 12, 12.server or 12_3."""
        number = re.match(r"[0-9]{1,18}(?![^._\[])", text)
        if not number:
            return jobs.filter(name__icontains=text)
        imported = ImportedJob.objects.filter(original_id=number[0]).values_list("job", flat=True)
        arrays = Task.objects.filter(number=int(number[0])).values_list("job", flat=True)
        ids = [int(number[0]), *imported, *arrays]  # A Slurm array task has its own job id.
        return jobs.filter(Q(name__icontains=text) | Q(id__in=ids))

    def filter_by_day(self, jobs: QuerySet[Job], name: str, day: date) -> QuerySet[Job]:
        day = min(max(day, date(1970, 1, 1)), date(9000, 1, 1))
        midnight = timezone.make_aware(datetime.combine(day, time()))
        if name == "since":
            return jobs.filter(submitted_at__gte=midnight)
        return jobs.filter(submitted_at__lt=midnight + timedelta(days=1))
