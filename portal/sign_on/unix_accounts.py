"""The admin's rule that gives people from outside their Unix accounts, and what it never gives."""

import os
import pwd

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError

from nodes.agent.util.accounts import is_system_uid
from nodes.models import Node
from nodes.ssh import keys
from portal.sign_on.config import kept_part
from portal.sign_on.models import Identity
from portal.sign_on.person import Person
from scheduling.config import user_rules
from scheduling.models import Profile


class NoAccount(Exception):
    """Its text says why."""


def by_rule(person: Person) -> str:
    """Call without the turn: looking an account up may wait on the network."""
    source = person.source
    if not source.account:
        raise NoAccount(f"this site takes no Unix accounts from {source.noun}")
    if not person.account:
        raise NoAccount(f"{source.noun} gives no {source.account}")
    name = kept_part(source.account_pattern, person.account)
    try:
        Profile._meta.get_field("account").clean(name, None)
    except ValidationError:
        raise NoAccount(f"the {source.account} does not fit this site's rule") from None
    uid = person.uid
    if entry := _look_up(name) or _look_up(name.lower()):
        if uid not in (None, entry.pw_uid):
            raise NoAccount(f"{name} has another uid on the portal's host than in {source.noun}")
        name, uid = entry.pw_name, entry.pw_uid
    if uid is None:  # So nothing shows that it is no system account.
        raise NoAccount(f"the portal's host knows no account called {name}")
    logins = Node.objects.exclude(ssh="").values_list("ssh", flat=True)
    is_fairways = uid == os.getuid() or any(keys.parse_login(s).user == name for s in logins)
    if is_system_uid(uid) or is_fairways:
        raise NoAccount(f"{name} is a system account")
    return name


def _look_up(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        return None


def bind(identity: Identity, account: str, why_not: str) -> None:
    """Call with the turn. The rule never changes a binding, nor makes again one that has gone."""
    if Profile.objects.filter(user=identity.user).exists():
        identity.had_account, why_not = True, ""
    elif identity.user.identities.filter(had_account=True).exists():
        why_not = "an admin has taken it away"
    elif account and user_rules.is_anothers(account, identity.user):
        why_not = f"{account} is bound to another user, or is their name"
    elif account:
        Profile.objects.create(user=identity.user, account=account)
        identity.had_account = True
    identity.why_no_account = why_not


def explanation(user: User) -> str:
    """For a user who has none."""
    if hasattr(user, "profile"):
        return ""
    reasons = Identity.in_force(user).values_list("why_no_account", flat=True)
    why = next((f": {reason}" for reason in reasons if reason), "")
    return f"You have no Unix account yet, so you cannot run jobs{why}. An admin can bind one."
