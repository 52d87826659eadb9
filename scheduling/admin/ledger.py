"""The ledger. An admin may add a correction, and nothing else."""

from typing import Any, cast

from django import forms
from django.contrib import admin
from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpRequest

from scheduling.accounting import corrections
from scheduling.admin.base import ReadOnly, SettingsAdmin
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.models import Charge, Job

_MAX_HOURS = corrections.MAX_SECONDS // 3600


def _hours(label: str) -> forms.DecimalField:
    limits: dict[str, Any] = {"min_value": -_MAX_HOURS, "max_value": _MAX_HOURS}
    return forms.DecimalField(
        label=label, required=False, help_text="Negative to give back.", **limits
    )


class Correction(forms.ModelForm):  # type: ignore[type-arg]
    signer: User
    refund = forms.ModelChoiceField(
        Job.objects.all(),
        label="Job to refund",
        required=False,
        widget=forms.NumberInput,
        help_text="Its id. All its charges are given back, and the fields below stay empty.",
        error_messages={"invalid_choice": "There is no such job."},
    )
    core_hours, gpu_hours = _hours("Core-hours"), _hours("GPU-hours")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, field in self.fields.items():
            field.required = name == "reason"
        self.fields["day"].help_text = "It decides which allocation is corrected. Empty: today."

    def _post_clean(self) -> None:
        """Try it, and undo that."""
        try:
            with transaction.atomic():
                _ = self.errors or self.enter()
                transaction.set_rollback(True)
        except RequestError as refusal:
            self.add_error(None, f"Nothing was entered: {refusal}.")

    def enter(self) -> Charge:
        given = self.cleaned_data
        amounts = [round((given[name] or 0) * 3600) for name in ("core_hours", "gpu_hours")]
        signed = {"reason": given["reason"], "author": self.signer}
        if given["refund"] and not any(amounts):
            return corrections.refund(given["refund"], **signed)[-1]
        if given["refund"] or not (given["project"] and given["user"]):
            raise RequestError(ErrorCode.VALUE, "give either a job, or a project, a user and hours")
        return corrections.correct(
            given["project"], given["user"], *amounts, day=given["day"], **signed
        )

    def save(self, commit: bool = True) -> Charge:
        self.save_m2m = lambda: None  # type: ignore[method-assign]
        return self.enter()


@admin.register(Charge)
class ChargeAdmin(ReadOnly, SettingsAdmin):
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
    search_fields, search_help_text = ("=job__id",), "A job's id"
    show_full_result_count = False

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.is_superuser

    def get_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        new = ("reason", "refund", "project", "user", "core_hours", "gpu_hours", "day")
        return (*self.list_display, "queue", "written_at") if obj else new

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        if obj is None:
            kwargs["form"] = type("Form", (Correction,), {"signer": cast(User, request.user)})
        return super().get_form(request, obj, change, **kwargs)

    def save_model(self, request: HttpRequest, obj: Charge, form: Any, change: bool) -> None:
        """The form has entered it."""
