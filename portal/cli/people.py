"""The subcommands `fairway unlock` and `fairway sync-directory`."""

from argparse import Namespace

from portal.cli import CommandError, admin
from portal.sign_on import directory_sync, lock_out
from portal.sign_on.config import Directory
from portal.sign_on.models import configured_sources
from portal.sign_on.person import SourceError
from scheduling.core import units
from scheduling.core.errors import printable


def unlock(options: Namespace) -> None:
    admin.migrate()
    try:
        lookup = {"ip_address": lock_out.normalise_address(options.who.strip())}
    except ValueError:
        lookup = {"username": lock_out.normalise_name(options.who)}
    was_lifted = lock_out.lift(lock_out.recent_failures().filter(**lookup))
    print(printable(options.who), "may try again." if was_lifted else "has no failed sign-ins.")


def sync_directory(options: Namespace) -> None:
    admin.migrate()
    source = configured_sources().get("ldap")
    if not isinstance(source, Directory):
        raise CommandError("this site has no directory: FAIRWAY_LDAP_URL is not set")
    try:
        result = directory_sync.sync(source, force=options.force)
    except SourceError as error:
        raise CommandError(printable(str(error))) from None
    print(f"Compared {units.format_count(result.checked, 'user')} with the directory.")
    if result.disabled:
        print(f"Disabled {', '.join(result.disabled)}.")
