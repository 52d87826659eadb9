"""The base classes and helpers that the admin's pages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

from django import forms
from django.contrib import admin, messages
from django.contrib.admin import helpers
from django.contrib.admin.utils import unquote
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.db import models, transaction
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.utils.functional import cached_property
from django.utils.text import capfirst

from scheduling.admin import delete_guards
from scheduling.admin.audit_entries import changed_fields
from scheduling.config import audit
from scheduling.config.change_checks import ChangeCheck, Contradiction
from scheduling.core import units
from scheduling.db.locking import scheduler_lock
from scheduling.forms.form_fields import DurationField, SizeField
from scheduling.forms.form_merging import formset_with_merging, with_merging
from scheduling.lifecycle.action_runner import Result
from scheduling.lifecycle.change_set import Actor

MAX_ROWS_LISTED = 100  # On the confirmation page of an action. It is one page of a list.


def request_actor(request: HttpRequest) -> Actor:
    """Return the signed-in admin as the author of a change to jobs."""
    return Actor(cast(User, request.user), "portal")


def report_results(request: HttpRequest, results: Iterable[Result], done: str) -> None:
    """Show how many jobs an action changed, and its first refusals. `done` is a past participle."""
    changed = refused = 0
    try:
        for result in results:
            changed += bool(result.changes)
            if result.refusal and refused < 10:
                refused += 1
                messages.warning(request, f"Not {done}: {result.refusal}.")
    finally:  # If the action fails part way, the next page says how far it got.
        messages.success(request, f"{units.format_count(changed, 'job')} {done}.")


@contextmanager
def rolled_back() -> Iterator[None]:
    """Undo the block's writes, so that a form can validate a change by making it."""
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


class SettingsForm(forms.ModelForm):  # type: ignore[type-arg]
    """A form for a row of settings.

    A field with a default may be missing from the POST, as it is from a program that is older than
    the field.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for field in self.instance._meta.fields if self.is_bound else ():
            if field.has_default() and field.name in self.fields:
                if self.add_prefix(field.name) not in self.data:
                    self.fields[field.name].required = False

    def clean_name(self) -> str:
        name = str(self.cleaned_data["name"])
        row = self.instance
        if row.pk and name != row.name and delete_guards.has_unfinished_jobs(row):
            raise ValidationError("Unfinished jobs know it by this name. Rename it after them.")
        return name


def confirmation_page(
    page: admin.ModelAdmin,  # type: ignore[type-arg]
    request: HttpRequest,
    rows: "models.QuerySet[Any]",
    verb: str,
    consequence: str,
) -> HttpResponse:
    """Return the page that asks to confirm an action on some rows.

    Confirming posts the action again, with those rows' keys in the POST field "confirmed".
    """
    keys = list(rows.values_list("pk", flat=True))
    count = len(keys)
    shown = list(rows.order_by("-pk")[:MAX_ROWS_LISTED])
    names = ("action", "select_across", helpers.ACTION_CHECKBOX_NAME)
    carried = [(name, value) for name in names for value in request.POST.getlist(name)]
    context = {
        **page.admin_site.each_context(request),
        "title": f"{verb} {units.format_count(count, str(page.opts.verbose_name))}?",
        "opts": page.opts,
        "consequence": consequence,
        "rows": shown,
        "more": count - len(shown),
        "carried": [*carried, ("confirmed", ",".join(map(str, keys)))],
    }
    return TemplateResponse(request, "admin/confirm_action.html", context)


def confirmed_rows(
    request: HttpRequest, rows: "models.QuerySet[Any]"
) -> "models.QuerySet[Any] | None":
    """Return the rows for which an action was confirmed, or None if it has not been yet.

    Rows that have come to match the list's filter since the confirmation page are left out.
    """
    if not (text := request.POST.get("confirmed")):
        return None
    keys = set(text.split(","))
    return rows.exclude(pk__in=[k for k in rows.values_list("pk", flat=True) if str(k) not in keys])


class AuditedAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """The base of the pages whose changes go into the audit log.

    Its history page shows the audit log, it refuses to delete what admin/delete_guards.py protects,
    and its forms save only what their user changed.
    """

    MAX_HISTORY_ENTRIES = 100
    delete_confirmation_template = "admin/kept.html"
    object_history_template = "admin/audit_history.html"
    deletes_in_bulk = False
    for_superusers: tuple[str, ...] = ()  # Fields through which other staff could gain rights.

    def get_actions(self, request: HttpRequest) -> dict[str, Any]:
        actions = super().get_actions(request)
        return {k: v for k, v in actions.items() if self.deletes_in_bulk or k != "delete_selected"}

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        locked = () if request.user.is_superuser else self.for_superusers
        return (*super().get_readonly_fields(request, obj), *locked)

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        """Lock a row that is being saved, since the scheduler and sign-in write some columns."""
        row = super().get_object(request, object_id, from_field)
        if row and request.method == "POST" and transaction.get_connection().in_atomic_block:
            list(self.model._default_manager.select_for_update(no_key=True).filter(pk=row.pk))
            return super().get_object(request, object_id, from_field)
        return row

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        return with_merging(super().get_form(request, obj, change=change, **kwargs))

    def get_formsets_with_inlines(self, request: HttpRequest, obj: Any = None) -> Iterator[Any]:
        for formset, inline in super().get_formsets_with_inlines(request, obj):
            yield formset_with_merging(formset), inline

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        if reasons := [
            reason for row in objs for reason in delete_guards.reasons_not_to_delete(row)
        ]:
            return [], {}, set(), reasons
        return super().get_deleted_objects(objs, request)

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        row = self.get_object(request, unquote(object_id))
        history: Any = audit.history(row).select_related("content_type") if row else []
        entries = [(entry, changed_fields(entry)) for entry in history[: self.MAX_HISTORY_ENTRIES]]
        context = {"entries": entries, "most": self.MAX_HISTORY_ENTRIES}
        return super().history_view(request, object_id, context)


class SettingsAdmin(AuditedAdmin):
    """The base of the pages for settings that the scheduler reads.

    Saving or deleting takes the scheduler lock first, as every other writer does. A change that
    brings a contradiction (see config/change_checks.py) is undone, and the form is shown again with
    the reasons. The admin object is shared between requests, so the check is kept on the request.

    The actions of a list take the lock themselves, so that long ones can work in slices.
    """

    form = SettingsForm

    def formfield_for_dbfield(
        self, db_field: "models.Field[Any, Any]", request: HttpRequest, **kwargs: Any
    ) -> forms.Field | None:
        for suffix, field_class in (("_bytes", SizeField), ("_seconds", DurationField)):
            if db_field.name.endswith(suffix):
                example = "Such as 64GB." if field_class is SizeField else "HH:MM:SS."
                return field_class(
                    label=capfirst(db_field.verbose_name),
                    required=not db_field.blank,
                    initial=db_field.get_default(),
                    help_text=f"{example} {db_field.help_text}",
                )
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with scheduler_lock() if request.method == "POST" else nullcontext():
            try:
                return super().changeform_view(request, *args, **kwargs)
            except Contradiction as contradiction:
                # The change has been rolled back. `get_form` now adds the reasons as errors.
                vars(request)["contradictions"] = contradiction.reasons
                return super().changeform_view(request, *args, **kwargs)

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        form: Any = super().get_form(request, obj, change=change, **kwargs)
        if reasons := vars(request).get("contradictions"):

            def clean(self: forms.BaseForm) -> None:
                raise ValidationError(reasons)

            return type(form.__name__, (form,), {"clean": clean})
        return form

    def save_form(self, request: HttpRequest, form: Any, change: bool) -> Any:
        vars(request)["check"] = ChangeCheck()
        return super().save_form(request, form, change)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        for text in vars(request)["check"].finish():
            messages.warning(request, text)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with scheduler_lock() if request.method == "POST" else nullcontext():
            return super().delete_view(request, *args, **kwargs)


class ReadOnlyMixin:
    """Denies adding, changing and deleting to everyone."""

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class CappedPaginator(Paginator):  # type: ignore[type-arg]
    """A paginator that stops counting at `MAX_ROWS`, so that a huge table is never scanned."""

    MAX_ROWS = 10_000

    @cached_property
    def count(self) -> int:
        return int(cast(Any, self.object_list).order_by().values("pk")[: self.MAX_ROWS].count())


class LargeTableAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """The base of the lists of tables that only grow: newest first, never counted or sorted."""

    paginator = CappedPaginator
    ordering = ("-id",)
    sortable_by = ()
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER


class LabelledInline(admin.TabularInline):  # type: ignore[type-arg]
    """A tabular inline whose inputs have ARIA labels, since its cells have no labels."""

    def formfield_for_dbfield(
        self, db_field: "models.Field[Any, Any]", request: HttpRequest, **kwargs: Any
    ) -> forms.Field | None:
        if field := super().formfield_for_dbfield(db_field, request, **kwargs):
            field.widget.attrs["aria-label"] = field.label
        return field
