"""The rules that every change to users must keep, however it is made.

A site keeps an active admin, a superuser is staff too, and a Unix account belongs to one user. The
rules compare all users before and after a change, so one change may hand the role of admin over or
exchange two accounts, and a site that already breaks a rule can still change other things.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from django.contrib.auth.models import User


class UserRights(NamedTuple):
    """The facts about one user that the rules depend on."""

    name: str
    account: str = ""  # Empty if none is bound.
    is_active: bool = True
    is_staff: bool = False
    is_superuser: bool = False

    @property
    def is_admin(self) -> bool:
        return self.is_active and self.is_staff and self.is_superuser

    @property
    def is_superuser_only(self) -> bool:
        return self.is_superuser and not self.is_staff


Users = Mapping[Hashable, UserRights]  # By primary key. An unsaved user has any other key.


def snapshot() -> dict[Hashable, UserRights]:
    """Return every user's rights, by primary key."""
    columns = ("pk", "username", "profile__account", "is_active", "is_staff", "is_superuser")
    rows = User.objects.order_by("pk").values_list(*columns)
    return {pk: UserRights(name, account or "", *flags) for pk, name, account, *flags in rows}


def violations(before: Users, after: Users) -> Iterator[str]:
    """Yield a sentence for each rule that the change from `before` to `after` breaks."""
    if explanation := _explain_loss_of_admins(before, after):
        yield explanation
    holders = _users_by_account(after)
    for key, user in after.items():
        old = before.get(key, UserRights(""))
        if user.is_superuser_only and not old.is_superuser_only:
            yield f"{user.name} would be a superuser who cannot open the admin. Tick “Staff” too."
        if user.account and user.account != old.account:
            others = [h for h in holders[user.account.lower()] if h.name != user.name]
            if others:
                yield _explain_account_taken(user, others[0])


def explain_needed_as_admin(user: User) -> str:
    """Return why the user cannot be disabled or deleted, or "" if they can."""
    users = snapshot()
    return _explain_loss_of_admins(users, {pk: each for pk, each in users.items() if pk != user.pk})


def belongs_to_another_user(account: str, user: User) -> bool:
    """Return whether the Unix account belongs to someone other than this user."""
    return any(
        other.name != user.username for other in _users_by_account(snapshot())[account.lower()]
    )


def existing_violations() -> Iterator[str]:
    """Yield a sentence for each rule that the site breaks now.

    A violation may be older than the rules, or come from a user who is bound to the account that
    ran `fairway up`.
    """
    users = snapshot()
    for user in users.values():
        if user.is_superuser_only:
            yield f"{user.name} is a superuser who cannot open the admin. Tick “Staff” too."
    for holders in _users_by_account(users).values():
        if len(bound := [user for user in holders if user.account]) > 1:
            names = " and ".join(user.name for user in bound)
            yield f"The Unix account {bound[0].account} is bound to {names}. Leave it to one."


def _users_by_account(users: Users) -> dict[str, list[UserRights]]:
    """Group the users by Unix account, in lower case, since some directories ignore case.

    A user with no bound account has the account of their own name by default.
    """
    by_account = defaultdict[str, list[UserRights]](list)
    for user in users.values():
        by_account[(user.account or user.name).lower()].append(user)
    return by_account


def _explain_account_taken(user: UserRights, other: UserRights) -> str:
    whose = other.name if other.is_active else f"{other.name}, who is disabled"
    advice = "Take it from that user first" if other.account else "Rename that user first"
    how = "it is bound to" if other.account else "by default it belongs to the user"
    return f"{user.name} cannot have the Unix account {user.account}: {how} {whose}. {advice}."


def _explain_loss_of_admins(before: Users, after: Users) -> str:
    def admins(users: Users) -> list[str]:
        return [user.name for user in users.values() if user.is_admin]

    def superusers(users: Users) -> list[str]:
        return [user.name for user in users.values() if user.is_active and user.is_superuser]

    for names_in in (admins, superusers):
        if (names := names_in(before)) and not names_in(after):
            return (
                f"Without {' or '.join(names)} the site would have no active admin. "
                "Make another user an admin first."
            )
    return ""
