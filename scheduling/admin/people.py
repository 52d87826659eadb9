"""The admin pages for users, groups, projects, allocations and API tokens."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.admin import GroupAdmin, UserAdmin
from django.contrib.auth.forms import UserChangeForm
from django.contrib.auth.models import Group, User
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.html import format_html

from scheduling.admin.base import AuditedAdmin, LabelledInline, SettingsAdmin
from scheduling.config import user_rules
from scheduling.config.change_checks import Contradiction
from scheduling.models import Allocation, Membership, Profile, Project, Token

MAX_INLINE_MEMBERS = 50  # Each is a row of inputs, and all rows are validated under the lock.


class ProfileInline(admin.StackedInline):  # type: ignore[type-arg]
    """The Unix account that a user's jobs run as."""

    model = Profile
    verbose_name = "Jobs run as"
    autocomplete_fields = ("default_project",)

    def has_add_permission(self, request: HttpRequest, obj: object = None) -> bool:
        """Allow only superusers, since binding an account gives access to its files."""
        return request.user.is_superuser

    has_change_permission = has_delete_permission = has_add_permission


class StaffMembershipFormSet(forms.BaseInlineFormSet):  # type: ignore[type-arg]
    """Refuses a change to the editor's own memberships. It is for staff who are not superusers."""

    editor: User

    def clean(self) -> None:
        super().clean()
        for form in self.forms:
            users = (form.initial.get("user"), form.instance.user_id)
            if form.has_changed() and self.editor.pk in users:
                raise ValidationError("Only a superuser may change their own memberships.")


class MembershipInline(LabelledInline):
    """The memberships of a user or of a project."""

    model = Membership
    extra = 0
    autocomplete_fields = ("user", "project")

    def get_formset(self, request: HttpRequest, obj: Any = None, **kwargs: Any) -> Any:
        if not request.user.is_superuser:
            kwargs["formset"] = type("FormSet", (StaffMembershipFormSet,), {"editor": request.user})
        return super().get_formset(request, obj, **kwargs)


class AllocationInline(LabelledInline):
    """A project's allocations. Deleting is left to each one's own page, which checks its use."""

    model = Allocation
    extra = 0
    can_delete = False
    show_change_link = True


admin.site.unregister([User, Group])


@admin.register(Group)
class RoleAdmin(AuditedAdmin, GroupAdmin):
    """Django's groups of permissions, which only superusers may change."""

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.is_superuser

    has_change_permission = has_delete_permission = has_add_permission


@admin.register(User)
class PersonAdmin(SettingsAdmin, UserAdmin):  # type: ignore[type-arg]
    """Django's user page, with the Unix account, memberships and config/user_rules.py."""

    list_display = ("username", "profile__account", "email", "is_superuser", "is_active")
    form = UserChangeForm  # type: ignore[assignment]
    list_select_related = ("profile",)
    inlines = (ProfileInline, MembershipInline)
    readonly_fields = ("last_login", "date_joined")
    # Whoever controls a user's email address can reset their password.
    for_superusers = ("username", "email", "is_staff", "is_superuser", "groups", "user_permissions")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return request.user.is_superuser

    def _may_edit(self, request: HttpRequest, user: User | None) -> bool:
        """Only a superuser may edit a user who is staff or a superuser."""
        return request.user.is_superuser or not (user and (user.is_staff or user.is_superuser))

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self._may_edit(request, obj) and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        allowed = self._may_edit(request, obj) and obj != request.user
        return allowed and super().has_delete_permission(request, obj)

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        """Hide the password from lesser staff, whose read-only form would print its hash."""
        fieldsets = super().get_fieldsets(request, obj)
        return (
            fieldsets
            if request.user.is_superuser
            else [(None, {"fields": ["username"]}), *fieldsets[1:]]
        )

    def user_change_password(
        self, request: HttpRequest, id: str, form_url: str = ""
    ) -> HttpResponse:
        """Allow only superusers, since a user's password also opens their files."""
        if not request.user.is_superuser:
            raise PermissionDenied
        return super().user_change_password(request, id, form_url)

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        vars(request)["users_before"] = user_rules.snapshot()
        super().save_model(request, obj, form, change)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        # Check the user rules first, or the general check would also show the same fault as a
        # warning.
        for formset in formsets:
            self.save_formset(request, form, formset, change=change)
        before = vars(request)["users_before"]
        if violations := list(user_rules.violations(before, user_rules.snapshot())):
            raise Contradiction(*violations)
        super().save_related(request, form, [], change)


@admin.register(Project)
class ProjectAdmin(SettingsAdmin):
    """Edits projects, with their members and allocations."""

    list_display = ("name", "members", "shares", "open", "description")
    search_fields = ("name", "description")
    inlines = (MembershipInline, AllocationInline)
    ordering = ("name",)

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).annotate(member_count=Count("memberships"))

    @admin.display(ordering="member_count")
    def members(self, project: Any) -> int:
        return int(project.member_count)

    def _lists_members(self, request: HttpRequest, project: Any) -> bool:
        """Whether the page has a row for each member. A POST has them if its page had."""
        if request.method == "POST" and project:
            return "memberships-TOTAL_FORMS" in request.POST
        return not project or project.member_count <= MAX_INLINE_MEMBERS

    def get_inlines(self, request: HttpRequest, obj: Any = None) -> Any:
        return self.inlines if self._lists_members(request, obj) else (AllocationInline,)

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        link = () if self._lists_members(request, obj) else ("members_link",)
        return (*super().get_readonly_fields(request, obj), *link)

    @admin.display(description="members")
    def members_link(self, project: Any) -> str:
        return format_html(
            'Edit its {} members on <a href="{}">its Members page</a>, and name a lead on that '
            "user's own page.",
            f"{project.member_count:,}",
            reverse("project-members", args=[project.name]),
        )


@admin.register(Allocation)
class AllocationAdmin(SettingsAdmin):
    """Edits allocations. An allocation cannot be moved to another project."""

    list_display = ("project", "core_hours", "gpu_hours", "starts_on", "ends_on")
    autocomplete_fields = ("project",)
    search_fields = ("project__name",)

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return ("project",) if obj else ()


@admin.register(Token)
class TokenAdmin(AuditedAdmin):
    """Lists the API tokens that users or `fairway token` made. Deleting one revokes it."""

    list_display = readonly_fields = ("user", "name", "created_at", "used_at")
    deletes_in_bulk = True

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False
