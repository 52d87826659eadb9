"""The admin page for project leads' requests for hours. An admin answers each request once."""

from typing import Any, cast

from django import forms
from django.contrib import admin, messages
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.html import format_html

from scheduling.accounting import project_status, requests
from scheduling.admin.base import ReadOnlyMixin, SettingsAdmin, rolled_back
from scheduling.core.errors import RequestError
from scheduling.models import AllocationRequest

_REQUEST_FIELDS = ("project", "asked_by", "asked_at", "asks_for", "justification", "has_now")
_ANSWER_FIELDS = ("answer", "cores", "gpus", "remark")


class AnswerForm(forms.ModelForm):  # type: ignore[type-arg]
    """Approves a request, perhaps with other amounts, or refuses it."""

    author: User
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

    def clean(self) -> None:
        """Validate the answer by entering it and rolling that back."""
        if self.errors:
            return
        try:
            with rolled_back():
                self.enter(AllocationRequest.objects.get(pk=self.instance.pk))
        except RequestError as error:
            raise forms.ValidationError(f"It is not answered: {error}.") from None

    def enter(self, allocation_request: AllocationRequest) -> None:
        """Record the answer to the request."""
        data = self.cleaned_data
        if data["answer"] == "approve":
            requests.approve(
                allocation_request,
                self.author,
                data["cores"] or 0,
                data["gpus"] or 0,
                data["remark"],
            )
        else:
            requests.refuse(allocation_request, self.author, data["remark"])


@admin.register(AllocationRequest)
class RequestAdmin(ReadOnlyMixin, SettingsAdmin):
    """Lists requests. A pending one opens with the form for its answer."""

    list_display = ("__str__", "state", "asked_by", "asked_at", "asked", "granted", "closed_by")
    list_filter = ("state", "project")
    list_select_related = ("project", "asked_by")
    readonly_fields = _REQUEST_FIELDS

    def asks_for(self, allocation_request: AllocationRequest) -> str:
        return f"{allocation_request.asked}, {allocation_request.purpose}"

    def has_now(self, allocation_request: AllocationRequest) -> str:
        budgets = project_status.budget_status(allocation_request.project)
        parts = [
            f"{budget.left / 3600:,.0f} of {budget.allocated // 3600:,} {noun}-hours left"
            for noun, budget in {"core": budgets.cores, "GPU": budgets.gpus}.items()
            if budget.left is not None and budget.allocated is not None
        ]
        text = ", ".join(parts) or "No limit. A first allocation will set one"
        project_url = reverse("project", args=[allocation_request.project.name])
        return format_html('{}. <a href="{}">See its books</a>', text, project_url)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.is_superuser and (obj is None or obj.state == requests.State.PENDING)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        if self.has_change_permission(request, obj):
            return (*_REQUEST_FIELDS, *_ANSWER_FIELDS)
        return (*_REQUEST_FIELDS, "state", "granted", "note", "closed_by", "closed_at")

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        if self.has_change_permission(request, obj):
            kwargs["form"] = type("Form", (AnswerForm,), {"author": cast(User, request.user)})
        else:
            kwargs["fields"] = ()
        return super().get_form(request, obj, change, **kwargs)

    def change_view(
        self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        allocation_request = (
            self.get_object(request, object_id) if request.method == "POST" else None
        )
        if (
            allocation_request
            and allocation_request.closed_at
            and self.has_view_permission(request)
        ):
            text = (
                f"Nothing was changed: {allocation_request.closed_by} has"
                f" {allocation_request.state} the request already."
            )
            messages.error(request, text)
            return redirect(request.path)
        return super().change_view(request, object_id, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        form.enter(obj)
