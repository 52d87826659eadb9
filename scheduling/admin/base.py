from collections.abc import Iterator
from contextlib import nullcontext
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
from scheduling.config import audit
from scheduling.config.change_checks import Check, Contradiction
from scheduling.core import units
from scheduling.db.locking import scheduler_lock
from scheduling.forms.form_fields import DurationField, SizeField
from scheduling.forms.form_merging import merging, merging_rows
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.control import Result

ROWS_LISTED = 100  # In a question before an action: one page of a list.


def actor_of(request: HttpRequest) -> Actor:
    return Actor(cast(User, request.user), "portal")


def report(request: HttpRequest, results: list[Result], done: str) -> None:
    for refusal in [result.refusal for result in results if result.refusal][:10]:
        messages.warning(request, f"Not {done}: {refusal}.")
    changed = sum(bool(result.changes) for result in results)
    messages.success(request, f"{units.counted(changed, 'job')} {done}.")


class SettingsForm(forms.ModelForm):  # type: ignore[type-arg]
    """A setting with a default may be left out, as by a program that is older than the setting."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for field in self.instance._meta.fields if self.is_bound else ():
            if field.has_default() and field.name in self.fields:
                self.fields[field.name].required &= self.add_prefix(field.name) in self.data

    def clean_name(self) -> str:
        name, row = str(self.cleaned_data["name"]), self.instance
        if row.pk and name != row.name and delete_guards.has_live_jobs(row):
            raise ValidationError("Unfinished jobs know it by this name. Rename it after them.")
        return name


def ask_first(
    page: admin.ModelAdmin,  # type: ignore[type-arg]
    request: HttpRequest,
    rows: "models.QuerySet[Any]",
    verb: str,
    consequence: str,
) -> HttpResponse:
    """The action comes again with `confirmed`: the rows that the question was about."""
    keys = list(rows.values_list("pk", flat=True))
    count, shown = len(keys), list(rows.order_by("-pk")[:ROWS_LISTED])
    names = ("action", "select_across", helpers.ACTION_CHECKBOX_NAME)
    carried = [(name, value) for name in names for value in request.POST.getlist(name)]
    context = {
        **page.admin_site.each_context(request),
        "title": f"{verb} {units.counted(count, str(page.opts.verbose_name))}?",
        "opts": page.opts,
        "consequence": consequence,
        "rows": shown,
        "more": count - len(shown),
        "carried": [*carried, ("confirmed", ",".join(map(str, keys)))],
    }
    return TemplateResponse(request, "admin/confirm_action.html", context)


def confirmed(request: HttpRequest, rows: "models.QuerySet[Any]") -> "models.QuerySet[Any] | None":
    """Without those that have come to match the list's filter since the question."""
    if not (text := request.POST.get("confirmed")):
        return None
    keys = set(text.split(","))
    return rows.exclude(pk__in=[k for k in rows.values_list("pk", flat=True) if str(k) not in keys])


class AuditedAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Its history is the audit log's, what has history is not deleted, and a form saves only what
    its user changed."""

    HISTORY_SHOWN = 100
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
        """Locked while it is saved, since the loop and signing in write some of its columns."""
        row = super().get_object(request, object_id, from_field)
        if row and request.method == "POST" and transaction.get_connection().in_atomic_block:
            list(self.model._base_manager.select_for_update(no_key=True).filter(pk=row.pk))
            return super().get_object(request, object_id, from_field)
        return row

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        return merging(super().get_form(request, obj, change=change, **kwargs))

    def get_formsets_with_inlines(self, request: HttpRequest, obj: Any = None) -> Iterator[Any]:
        for formset, inline in super().get_formsets_with_inlines(request, obj):
            yield merging_rows(formset), inline

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        if reasons := [reason for row in objs for reason in delete_guards.obstacles(row)]:
            return [], {}, set(), reasons
        return super().get_deleted_objects(objs, request)

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        from scheduling.admin.audit_entries import differences

        row = self.get_object(request, unquote(object_id))
        found: Any = audit.history(row).select_related("content_type") if row else []
        entries = [(entry, differences(entry)) for entry in found[: self.HISTORY_SHOWN]]
        context = {"entries": entries, "most": self.HISTORY_SHOWN}
        return super().history_view(request, object_id, context)


class SettingsAdmin(AuditedAdmin):
    """For what the loop reads. A change takes the turn first, as every other writer does."""

    form = SettingsForm

    def formfield_for_dbfield(
        self, db_field: "models.Field[Any, Any]", request: HttpRequest, **kwargs: Any
    ) -> forms.Field | None:
        for suffix, kind in (("_bytes", SizeField), ("_seconds", DurationField)):
            if db_field.name.endswith(suffix):
                example = "Such as 64GB." if kind is SizeField else "HH:MM:SS."
                return kind(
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
            except Contradiction as found:  # All is undone. Show the form again, with the reasons.
                vars(request)["contradictions"] = found.reasons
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
        vars(request)["check"] = Check()
        return super().save_form(request, form, change)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        for text in vars(request)["check"].finish():
            messages.warning(request, text)

    def changelist_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with scheduler_lock() if request.method == "POST" else nullcontext():
            return super().changelist_view(request, *args, **kwargs)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with scheduler_lock() if request.method == "POST" else nullcontext():
            return super().delete_view(request, *args, **kwargs)


class ReadOnly:
    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class NewestPages(Paginator):  # type: ignore[type-arg]
    MOST = 10_000

    @cached_property
    def count(self) -> int:
        return int(cast(Any, self.object_list).order_by().values("pk")[: self.MOST].count())


class LongList(admin.ModelAdmin):  # type: ignore[type-arg]
    """For tables that only grow: newest first, and never counted or sorted whole."""

    paginator, ordering, sortable_by = NewestPages, ("-id",), ()
    show_full_result_count, show_facets = False, admin.ShowFacets.NEVER


class Rows(admin.TabularInline):  # type: ignore[type-arg]
    """A table of forms, whose cells have no labels of their own."""

    def formfield_for_dbfield(
        self, db_field: "models.Field[Any, Any]", request: HttpRequest, **kwargs: Any
    ) -> forms.Field | None:
        if field := super().formfield_for_dbfield(db_field, request, **kwargs):
            field.widget.attrs["aria-label"] = field.label
        return field
