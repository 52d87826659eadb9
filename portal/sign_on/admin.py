"""The admin pages for identities, group rules and lock-outs."""

from datetime import timedelta
from typing import Any

from axes.models import AccessAttempt
from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin.utils import unquote
from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from portal.sign_on import groups, lock_out, revocation
from portal.sign_on.models import GroupRule, Identity, configured_sources
from scheduling.admin.base import ReadOnlyMixin, SettingsAdmin
from scheduling.admin.people import PersonAdmin
from scheduling.config import audit
from scheduling.core import units


class SuperuserOnlyAdmin(SettingsAdmin):
    """An admin page that only superusers may change.

    An identity gives away a user's files, and a group rule a project's hours, so no lesser
    permission is enough.
    """

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.is_superuser

    has_change_permission = has_delete_permission = has_add_permission

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return {
            "kind": next(iter(configured_sources()), ""),
            **super().get_changeform_initial_data(request),
        }


@admin.register(Identity)
class IdentityAdmin(SuperuserOnlyAdmin):
    """The links between users and their entries in the directory or the provider."""

    list_display = ("user", "kind", "name", "unix_account")
    list_select_related = ("user__profile",)
    list_filter = ("kind",)
    search_fields = ("user__username", "name")
    autocomplete_fields = ("user",)
    ordering = ("user__username", "kind")
    actions = ("match_by_name",)

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        from_source = ("issuer", "subject", "its_groups", "seen_at", "why_no_account")
        return ("user", "kind", "name", *from_source) if obj and obj.subject else ()

    def unix_account(self, identity: Identity) -> str:
        if hasattr(identity.user, "profile"):
            return identity.user.profile.account
        return f"None: {identity.why_no_account or 'there is none yet'}"

    @admin.display(description="groups")
    def its_groups(self, identity: Identity) -> str:
        return ", ".join(identity.groups)

    @admin.action(description="Match by name again", permissions=["change"])
    def match_by_name(self, request: HttpRequest, rows: QuerySet[Identity]) -> None:
        count = units.format_count(audit.update(rows, issuer="", subject=""), "user")
        messages.success(request, f"{count} will be matched by name at the next sign-in.")

    def delete_model(self, request: HttpRequest, obj: Identity) -> None:
        super().delete_model(request, obj)
        groups.Rules().apply(obj.user)
        if obj.subject:
            revocation.revoke_all(obj.user)


@admin.register(GroupRule)
class GroupRuleAdmin(SuperuserOnlyAdmin):
    """The rules that map groups to projects. A change takes effect at once."""

    list_display = ("group", "kind", "project", "lead")
    search_fields = ("group", "project__name")
    autocomplete_fields = ("project",)
    ordering = ("group", "project")

    def save_model(self, request: HttpRequest, obj: GroupRule, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        groups.apply_to_members_of(obj.group, form.initial.get("group", ""))

    def delete_model(self, request: HttpRequest, obj: GroupRule) -> None:
        super().delete_model(request, obj)
        groups.apply_to_members_of(obj.group)


@admin.register(AccessAttempt)
class LockOutAdmin(ReadOnlyMixin, admin.ModelAdmin):  # type: ignore[type-arg]
    """The recent failed sign-ins that django-axes has counted, with an action to clear them."""

    list_display = ("username", "ip_address", "failures", "locked", "counts_until")
    list_display_links = None
    fields = ("username", "ip_address")
    search_fields = ("username", "ip_address")
    ordering = ("-attempt_time",)
    actions = ("lift",)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Allow only superusers, since someone may have typed a password as their name."""
        return request.user.is_superuser

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return lock_out.recent_failures()

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"title": "Failed sign-ins"})

    def failures(self, row: Any) -> int:
        return int(row.failures_since_start)

    def locked(self, row: Any) -> str:
        return "yes" if lock_out.is_locked(row.username, row.ip_address) else "no"

    def counts_until(self, row: Any) -> Any:
        return row.attempt_time + timedelta(minutes=settings.LOCK_OUT.minutes)

    @admin.action(description="Lift the lock-out", permissions=["view"])
    def lift(self, request: HttpRequest, rows: QuerySet[Any]) -> None:
        for name, address in set(rows.values_list("username", "ip_address")):
            lock_out.lift(lock_out.recent_failures().filter(username=name, ip_address=address))
        messages.success(request, "They may try again.")


admin.site.unregister(User)


@admin.register(User)
class UserWithIdentityAdmin(PersonAdmin):
    """The admin page of users, with no password for those who sign in through a source."""

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        fieldsets = super().get_fieldsets(request, obj)
        if obj and Identity.linked(obj):
            return [(None, {"fields": ["username", "signs_in_through"]}), *fieldsets[1:]]
        return fieldsets

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return (*super().get_readonly_fields(request, obj), "signs_in_through")

    def signs_in_through(self, user: User) -> str:
        return "; ".join(
            f"{identity.get_kind_display()}, as {identity.name}"
            for identity in Identity.linked(user)
        )

    def user_change_password(
        self, request: HttpRequest, id: str, form_url: str = ""
    ) -> HttpResponse:
        user = self.get_object(request, unquote(id)) if request.user.is_superuser else None
        identity = Identity.linked(user).first() if user else None
        if user and identity:
            source_name = configured_sources()[identity.kind].noun
            advice = "To give them one here, delete their identity first."
            messages.error(request, f"{user}'s password is kept by {source_name}. {advice}")
            return redirect("admin:auth_user_change", user.pk)
        return super().user_change_password(request, id, form_url)
