"""`fairway unlock` and `fairway sync-directory`."""

from argparse import Namespace

from portal.cli import CommandError, admin
from portal.sign_on import directory_sync, lock_out
from portal.sign_on.config import Directory
from portal.sign_on.models import configured
from portal.sign_on.person import Unusable
from scheduling.core import units
from scheduling.core.errors import printable


def unlock(options: Namespace) -> None:
    admin.migrate()
    try:
        about = {"ip_address": lock_out.plain_address(options.who.strip())}
    except ValueError:
        about = {"username": lock_out.plain_name(options.who)}
    was_lifted = lock_out.lift(lock_out.recent().filter(**about))
    print(printable(options.who), "may try again." if was_lifted else "has no failed sign-ins.")


def sync_directory(options: Namespace) -> None:
    admin.migrate()
    if not isinstance(source := configured().get("ldap"), Directory):
        raise CommandError("this site has no directory: FAIRWAY_LDAP_URL is not set")
    try:
        result = directory_sync.sync(source, force=options.force)
    except Unusable as why:
        raise CommandError(printable(str(why))) from None
    print(f"Compared {units.counted(result.checked, 'user')} with the directory.")
    if result.disabled:
        print(f"Disabled {', '.join(result.disabled)}.")
