"""Which jobs a list shows. The page and the API take the same filters."""

import re
from datetime import date, datetime, time, timedelta
from typing import Any

from django import forms
from django.db.models import Q, QuerySet
from django.utils import timezone
from django_filters import rest_framework as filters

from scheduling.core.states import JOB_STATES
from scheduling.models import ImportedJob, Job, Task

SUMMARIES = Job.objects.select_related("owner", "project", "queue").order_by("-id")
_DAY = forms.DateInput({"type": "date"})


class StateMenu(forms.Select):
    """The menu offers one state, and an address may name several."""

    def value_from_datadict(self, data: Any, files: Any, name: str) -> list[str]:
        return [*filter(None, forms.SelectMultiple().value_from_datadict(data, files, name) or ())]

    def optgroups(self, name: str, value: list[str], attrs: Any = None) -> Any:
        menu = forms.Select(choices=[("", "Any state"), *self.choices])
        return menu.optgroups(name, value or [""], attrs)


class JobFilter(filters.FilterSet):  # type: ignore[misc]
    q = filters.CharFilter(
        label="Search", method="search", max_length=255, help_text="An id, or part of a name."
    )
    state = filters.MultipleChoiceFilter(
        choices=[(state, state.title()) for state in JOB_STATES],
        widget=StateMenu,
        distinct=False,
        help_text="Repeat it for jobs in any of several states.",
    )
    user = filters.CharFilter("owner__username", label="User", method="named")
    project = filters.CharFilter("project__name", label="Project", method="named")
    queue = filters.CharFilter("queue__name", label="Queue", method="named")
    since = filters.DateFilter(label="Submitted from", method="submitted", widget=_DAY)
    until = filters.DateFilter(label="Submitted until", method="submitted", widget=_DAY)

    def named(self, jobs: QuerySet[Job], path: str, name: str) -> QuerySet[Job]:
        """By key: only then can the database tell how many jobs match, and choose an index."""
        field, column = path.split("__")
        model: Any = Job._meta.get_field(field).related_model
        keys = model.objects.filter(**{column: name}).values_list("pk", flat=True)
        return jobs.filter(**{f"{field}__in": list(keys)})

    def search(self, jobs: QuerySet[Job], name: str, text: str) -> QuerySet[Job]:
        number = re.match(r"[0-9]{1,18}(?![^._\[])", text)
        if not number:
            return jobs.filter(name__icontains=text)
        formerly = ImportedJob.objects.filter(original_id=number[0]).values_list("job", flat=True)
        arrays = Task.objects.filter(number=int(number[0])).values_list("job", flat=True)
        ids = [int(number[0]), *formerly, *arrays]  # Slurm gives each task a number of its own.
        return jobs.filter(Q(name__icontains=text) | Q(id__in=ids))

    def submitted(self, jobs: QuerySet[Job], name: str, day: date) -> QuerySet[Job]:
        day = min(max(day, date(1970, 1, 1)), date(9000, 1, 1))
        midnight = timezone.make_aware(datetime.combine(day, time()))
        if name == "since":
            return jobs.filter(submitted_at__gte=midnight)
        return jobs.filter(submitted_at__lt=midnight + timedelta(days=1))
