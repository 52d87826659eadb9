"""The subcommands `fairway unlock` and `fairway sync-directory`."""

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
        lookup = {"ip_address": lock_out.plain_address(options.who.strip())}
    except ValueError:
        lookup = {"username": lock_out.plain_name(options.who)}
    was_lifted = lock_out.lift(lock_out.recent().filter(**lookup))
    print(printable(options.who), "may try again." if was_lifted else "has no failed sign-ins.")


def sync_directory(options: Namespace) -> None:
    admin.migrate()
    source = configured().get("ldap")
    if not isinstance(source, Directory):
        raise CommandError("this site has no directory: FAIRWAY_LDAP_URL is not set")
    try:
        result = directory_sync.sync(source, force=options.force)
    except Unusable as error:
        raise CommandError(printable(str(error))) from None
    print(f"Compared {units.counted(result.checked, 'user')} with the directory.")
    if result.disabled:
        print(f"Disabled {', '.join(result.disabled)}.")
