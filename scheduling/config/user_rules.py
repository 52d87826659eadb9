"""What no change to users may bring about, whichever way it comes.

A site keeps an active admin, a superuser is staff too, and a Unix account belongs to one user. The
rules compare all users before and after a change, so one change may hand the role of admin over or
exchange two accounts, and a site that already breaks a rule can still change other things.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from django.contrib.auth.models import User


class Rights(NamedTuple):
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


Users = Mapping[Hashable, Rights]  # By primary key. One that is not yet saved has any other key.


def snapshot() -> dict[Hashable, Rights]:
    columns = ("pk", "username", "profile__account", "is_active", "is_staff", "is_superuser")
    rows = User.objects.order_by("pk").values_list(*columns)
    return {pk: Rights(name, account or "", *flags) for pk, name, account, *flags in rows}


def violations(before: Users, after: Users) -> Iterator[str]:
    """A sentence for each rule that the change from `before` to `after` breaks."""
    if why := _loss_of_admins(before, after):
        yield why
    holders = _holders(after)
    for key, user in after.items():
        old = before.get(key, Rights(""))
        if user.is_superuser_only and not old.is_superuser_only:
            yield f"{user.name} would be a superuser who cannot open the admin. Tick “Staff” too."
        if user.account and user.account != old.account:
            for other in (h for h in holders[user.account.lower()] if h.name != user.name):
                yield _why_taken(user, other)
                break


def why_needed_as_admin(user: User) -> str:
    """Why the user cannot be disabled or deleted, if that is so."""
    users = snapshot()
    return _loss_of_admins(users, {pk: each for pk, each in users.items() if pk != user.pk})


def is_anothers(account: str, user: User) -> bool:
    return any(other.name != user.username for other in _holders(snapshot())[account.lower()])


def standing_violations() -> Iterator[str]:
    """Those from before there were rules, and of users bound to the account of `fairway up`."""
    users = snapshot()
    for user in users.values():
        if user.is_superuser_only:
            yield f"{user.name} is a superuser who cannot open the admin. Tick “Staff” too."
    for holders in _holders(users).values():
        if len(bound := [user for user in holders if user.account]) > 1:
            names = " and ".join(user.name for user in bound)
            yield f"The Unix account {bound[0].account} is bound to {names}. Leave it to one."


def _holders(users: Users) -> dict[str, list[Rights]]:
    """By account, in lower case, since some directories ignore case.

    A user who has none bound has the account of their name by default.
    """
    found = defaultdict[str, list[Rights]](list)
    for user in users.values():
        found[(user.account or user.name).lower()].append(user)
    return found


def _why_taken(user: Rights, other: Rights) -> str:
    whose = other.name + ", who is disabled" * (not other.is_active)
    advice = "Take it from that user first" if other.account else "Rename that user first"
    how = "it is bound to" if other.account else "by default it belongs to the user"
    return f"{user.name} cannot have the Unix account {user.account}: {how} {whose}. {advice}."


def _loss_of_admins(before: Users, after: Users) -> str:
    def admins(users: Users) -> list[str]:
        return [user.name for user in users.values() if user.is_admin]

    def superusers(users: Users) -> list[str]:
        return [user.name for user in users.values() if user.is_active and user.is_superuser]

    for chosen in (admins, superusers):
        if (names := chosen(before)) and not chosen(after):
            return (
                f"Without {' or '.join(names)} the site would have no active admin. "
                "Make another user an admin first."
            )
    return ""
