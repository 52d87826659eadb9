"""The admin page for the ledger. An admin may add a correction, and change nothing."""

from typing import Any, cast

from django import forms
from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest

from scheduling.accounting import corrections
from scheduling.admin.base import LargeTableAdmin, ReadOnlyMixin, SettingsAdmin, rolled_back
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.units import id_or_none
from scheduling.models import Charge, Job, Project

_MAX_HOURS = corrections.MAX_SECONDS // 3600


def _hours_field(label: str) -> forms.DecimalField:
    limits: dict[str, Any] = {"min_value": -_MAX_HOURS, "max_value": _MAX_HOURS}
    return forms.DecimalField(
        label=label, required=False, help_text="Negative to give back.", **limits
    )


class CorrectionForm(forms.ModelForm):  # type: ignore[type-arg]
    """Refunds a job, or adds hours to a user's charges or takes them off."""

    author: User
    refund = forms.ModelChoiceField(
        Job.objects.all(),
        label="Job to refund",
        required=False,
        widget=forms.NumberInput,
        help_text="Its id. All its charges are given back, and the fields below stay empty.",
        error_messages={"invalid_choice": "There is no such job."},
    )
    core_hours = _hours_field("Core-hours")
    gpu_hours = _hours_field("GPU-hours")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, field in self.fields.items():
            field.required = name == "reason"
        self.fields["day"].help_text = "It decides which allocation is corrected. Empty: today."

    def clean(self) -> None:
        """Validate the correction by entering it and rolling that back."""
        if self.errors:
            return
        try:
            with rolled_back():
                self.enter()
        except RequestError as error:
            raise forms.ValidationError(f"Nothing was entered: {error}.") from None

    def enter(self) -> Charge:
        """Write the correction to the ledger, and return its last entry."""
        data = self.cleaned_data
        core_seconds = round((data["core_hours"] or 0) * 3600)
        gpu_seconds = round((data["gpu_hours"] or 0) * 3600)
        signature = {"reason": data["reason"], "author": self.author}
        if data["refund"] and not (core_seconds or gpu_seconds):
            return corrections.refund(data["refund"], **signature)[-1]
        if data["refund"] or not (data["project"] and data["user"]):
            raise RequestError(ErrorCode.VALUE, "give either a job, or a project, a user and hours")
        return corrections.correct(
            data["project"], data["user"], core_seconds, gpu_seconds, day=data["day"], **signature
        )

    def save(self, commit: bool = True) -> Charge:
        self.save_m2m = lambda: None  # type: ignore[method-assign]
        return self.enter()


@admin.register(Charge)
class ChargeAdmin(ReadOnlyMixin, SettingsAdmin, LargeTableAdmin):
    """Lists the ledger's entries. Its "add" page enters a correction."""

    list_display = (
        "day",
        "project",
        "user",
        "job",
        "core_seconds",
        "gpu_seconds",
        "reason",
        "author",
    )
    list_filter = ("project", ("attempt", admin.EmptyFieldListFilter))
    list_select_related = ("project", "user", "job")
    autocomplete_fields = ("project", "user")
    search_fields = ("=job__id",)
    search_help_text = "A job's id"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Charge]:
        return super().get_queryset(request).defer("job__spec_json", "job__array")

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Charge], search_term: str
    ) -> tuple[QuerySet[Charge], bool]:
        """Find a job's entries. Every project is named, since the index by job begins with it."""
        if not (text := search_term.strip()):
            return queryset, False
        projects = list(Project.objects.values_list("pk", flat=True))
        return queryset.filter(project__in=projects, job=id_or_none(text) or 0), False

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.is_superuser

    def get_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        correction_fields = (
            "reason",
            "refund",
            "project",
            "user",
            "core_hours",
            "gpu_hours",
            "day",
        )
        return (*self.list_display, "queue", "written_at") if obj else correction_fields

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        if obj is None:
            kwargs["form"] = type("Form", (CorrectionForm,), {"author": cast(User, request.user)})
        return super().get_form(request, obj, change, **kwargs)

    def save_model(self, request: HttpRequest, obj: Charge, form: Any, change: bool) -> None:
        """Do nothing, since the form's `save` has already written the entry."""
