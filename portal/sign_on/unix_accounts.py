"""Binds users from a source to Unix accounts by the site's rule, and never to a system account."""

import os
import pwd

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError

from nodes.agent.util.accounts import is_system_uid
from nodes.models import Node
from nodes.ssh import keys
from portal.sign_on.config import extract_by_pattern
from portal.sign_on.models import Identity
from portal.sign_on.person import Person
from scheduling.config import user_rules
from scheduling.models import Profile


class NoAccountError(Exception):
    """The rule gives this person no Unix account. The text says why."""


def account_by_rule(person: Person) -> str:
    """Return the person's Unix account, or raise NoAccountError.

    Do not hold the scheduler lock, since looking an account up may wait on the network.
    """
    source = person.source
    if not source.account:
        raise NoAccountError(f"this site takes no Unix accounts from {source.noun}")
    if not person.account:
        raise NoAccountError(f"{source.noun} gives no {source.account}")
    name = extract_by_pattern(source.account_pattern, person.account)
    try:
        Profile._meta.get_field("account").clean(name, None)
    except ValidationError:
        raise NoAccountError(f"the {source.account} does not fit this site's rule") from None
    uid = person.uid
    if entry := _passwd_entry(name) or _passwd_entry(name.lower()):
        if uid not in (None, entry.pw_uid):
            raise NoAccountError(
                f"{name} has another uid on the portal's host than in {source.noun}"
            )
        name, uid = entry.pw_name, entry.pw_uid
    if uid is None:  # Without a uid, nothing shows that it is not a system account.
        raise NoAccountError(f"the portal's host knows no account called {name}")
    logins = Node.objects.exclude(ssh="").values_list("ssh", flat=True)
    is_fairways = uid == os.getuid() or any(
        keys.parse_login(login).user == name for login in logins
    )
    if is_system_uid(uid) or is_fairways:
        raise NoAccountError(f"{name} is a system account")
    return name


def _passwd_entry(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        return None


def bind(identity: Identity, account: str, no_account_reason: str) -> None:
    """Bind the account to the user, or record why not. The caller holds the scheduler lock.

    The rule never changes a binding, and never restores one that an admin has removed.
    """
    if Profile.objects.filter(user=identity.user).exists():
        identity.had_account = True
        no_account_reason = ""
    elif identity.user.identities.filter(had_account=True).exists():
        no_account_reason = "an admin has taken it away"
    elif account and user_rules.belongs_to_another_user(account, identity.user):
        no_account_reason = f"{account} is bound to another user, or is their name"
    elif account:
        Profile.objects.create(user=identity.user, account=account)
        identity.had_account = True
    identity.why_no_account = no_account_reason


def explain_missing_account(user: User) -> str:
    """Return the message for a user who has no Unix account, or "" if they have one."""
    if hasattr(user, "profile"):
        return ""
    reasons = Identity.enabled_for(user).values_list("why_no_account", flat=True)
    detail = next((f": {reason}" for reason in reasons if reason), "")
    return f"You have no Unix account yet, so you cannot run jobs{detail}. An admin can bind one."
