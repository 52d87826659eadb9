"""Users, projects and their allocations."""

from django.contrib import admin
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.models import User
from django.http import HttpRequest

from scheduling.admin.base import SettingsAdmin
from scheduling.models import Allocation, Membership, Profile, Project, Token


class ProfileInline(admin.StackedInline):  # type: ignore[type-arg]
    model = Profile
    verbose_name = "Jobs run as"

    def has_add_permission(self, request: HttpRequest, obj: object = None) -> bool:
        """Binding an account gives its files away, so no lesser permission is enough."""
        return request.user.is_superuser

    has_change_permission = has_delete_permission = has_add_permission


class MembershipInline(admin.TabularInline):  # type: ignore[type-arg]
    model, extra = Membership, 0
    autocomplete_fields = ("user", "project")


class AllocationInline(admin.TabularInline):  # type: ignore[type-arg]
    model, extra = Allocation, 0


admin.site.unregister(User)


@admin.register(User)
class PersonAdmin(SettingsAdmin, UserAdmin):  # type: ignore[type-arg]
    list_display = ("username", "profile__account", "email", "is_superuser", "is_active")
    inlines = (ProfileInline, MembershipInline)


@admin.register(Project)
class ProjectAdmin(SettingsAdmin):
    list_display = ("name", "shares", "open", "description")
    search_fields = ("name", "description")
    inlines = (MembershipInline, AllocationInline)


@admin.register(Allocation)
class AllocationAdmin(SettingsAdmin):
    list_display = ("project", "core_hours", "gpu_hours", "starts_on", "ends_on")
    autocomplete_fields = ("project",)


@admin.register(Token)
class TokenAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """`fairway token` makes one. Deleting it here revokes it."""

    list_display = readonly_fields = ("user", "created_at")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False
