"""Leads' requests for hours. An admin answers each, once."""

from typing import Any, cast

from django import forms
from django.contrib import admin, messages
from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.html import format_html

from scheduling.accounting import project_status, requests
from scheduling.admin.base import ReadOnly, SettingsAdmin
from scheduling.core.errors import RequestError
from scheduling.models import AllocationRequest

_ASKED = ("project", "asked_by", "asked_at", "asks_for", "justification", "has_now")
_ANSWER = ("answer", "cores", "gpus", "remark")


class Answer(forms.ModelForm):  # type: ignore[type-arg]
    signer: User
    answer = forms.ChoiceField(
        choices=[("approve", "Approve"), ("refuse", "Refuse")], widget=forms.RadioSelect
    )
    cores = forms.IntegerField(
        label="Core-hours to grant", required=False, min_value=0, max_value=requests.MAX_HOURS
    )
    gpus = forms.IntegerField(
        label="GPU-hours to grant", required=False, min_value=0, max_value=requests.MAX_HOURS
    )
    remark = forms.CharField(
        label="Note",
        required=False,
        max_length=requests.MAX_CHARACTERS,
        widget=forms.Textarea({"rows": 4, "cols": 60}),
        help_text="It is mailed to the project's leads. A refusal needs one.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial = {"cores": self.instance.core_hours, "gpus": self.instance.gpu_hours}

    def _post_clean(self) -> None:
        """Try it, and undo that."""
        try:
            with transaction.atomic():
                if not self.errors:
                    self.enter(AllocationRequest.objects.get(pk=self.instance.pk))
                transaction.set_rollback(True)
        except RequestError as refusal:
            self.add_error(None, f"It is not answered: {refusal}.")

    def enter(self, asked: AllocationRequest) -> None:
        given = self.cleaned_data
        if given["answer"] == "approve":
            hours = given["cores"] or 0, given["gpus"] or 0
            requests.approve(asked, self.signer, *hours, given["remark"])
        else:
            requests.refuse(asked, self.signer, given["remark"])


@admin.register(AllocationRequest)
class RequestAdmin(ReadOnly, SettingsAdmin):
    list_display = ("__str__", "state", "asked_by", "asked_at", "asked", "granted", "closed_by")
    list_filter = ("state", "project")
    list_select_related = ("project", "asked_by")
    readonly_fields = _ASKED

    def asks_for(self, asked: AllocationRequest) -> str:
        return f"{asked.asked}, {asked.purpose}"

    def has_now(self, asked: AllocationRequest) -> str:
        budgets = project_status.budgets(asked.project)
        parts = [
            f"{budget.left / 3600:,.0f} of {budget.allocated // 3600:,} {noun}-hours left"
            for noun, budget in {"core": budgets.cores, "GPU": budgets.gpus}.items()
            if budget.left is not None and budget.allocated is not None
        ]
        text = ", ".join(parts) or "No limit. A first allocation will set one"
        books = reverse("project", args=[asked.project.name])
        return format_html('{}. <a href="{}">See its books</a>', text, books)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.is_superuser and (obj is None or obj.state == requests.State.PENDING)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        if self.has_change_permission(request, obj):
            return (*_ASKED, *_ANSWER)
        return (*_ASKED, "state", "granted", "note", "closed_by", "closed_at")

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        if self.has_change_permission(request, obj):
            kwargs["form"] = type("Form", (Answer,), {"signer": cast(User, request.user)})
        else:
            kwargs["fields"] = ()
        return super().get_form(request, obj, change, **kwargs)

    def change_view(
        self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        asked = self.get_object(request, object_id) if request.method == "POST" else None
        if asked and asked.closed_at and self.has_view_permission(request):
            text = f"Nothing was changed: {asked.closed_by} has {asked.state} the request already."
            messages.error(request, text)
            return redirect(request.path)
        return super().change_view(request, object_id, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        form.enter(obj)
