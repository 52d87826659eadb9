from contextlib import nullcontext
from typing import Any, cast

from django import forms
from django.contrib import admin, messages
from django.contrib.auth.models import User
from django.db import models
from django.http import HttpRequest, HttpResponse
from django.utils.text import capfirst

from scheduling import units
from scheduling.form_fields import DurationField, SizeField
from scheduling.lifecycle.batch import Actor
from scheduling.lifecycle.control import Result
from scheduling.lifecycle.turn import take_turn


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


class SettingsAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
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
        with take_turn() if request.method == "POST" else nullcontext():
            return super().changeform_view(request, *args, **kwargs)

    def changelist_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with take_turn() if request.method == "POST" else nullcontext():
            return super().changelist_view(request, *args, **kwargs)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with take_turn() if request.method == "POST" else nullcontext():
            return super().delete_view(request, *args, **kwargs)


class ReadOnly:
    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False
