"""The checks of the sign-on settings that `fairway doctor` runs. Each finding says what to do."""

import os
from collections.abc import Iterator
from urllib.parse import urlsplit

from portal.sign_on.config import Directory, Provider, is_loopback
from portal.sign_on.models import Identity, configured_sources
from portal.sign_on.person import SourceError


def findings() -> Iterator[str]:
    """Yield the problems of each source, and any variables that are set for a disabled one."""
    for source in configured_sources().values():
        if source.ca_file and not os.access(source.ca_file, os.R_OK):
            yield f"Fairway cannot read {source.ca_file}: check {source.variable('ca_file')}"
        elif isinstance(source, Directory):
            yield from _check_directory(source)
        elif isinstance(source, Provider):
            yield from _check_provider(source)
    for kind, main_field in ((Directory, "url"), (Provider, "issuer")):
        has_variables = any(
            name.startswith(kind.variable("")) and value for name, value in os.environ.items()
        )
        if has_variables and kind.kind not in configured_sources():
            yield f"{kind.variable('*')} do nothing without {kind.variable(main_field)}: set it"


def _check_directory(source: Directory) -> Iterator[str]:
    from portal.sign_on import directory

    linked = Identity.objects.filter(kind="ldap", user__is_active=True).exclude(subject="")
    subjects = list(linked.order_by("-seen_at").values_list("subject", flat=True)[:100])
    for url in source.urls:
        if urlsplit(url).scheme == "ldap" and not (source.starts_tls(url) or is_loopback(url)):
            yield f"Passwords go to {url} in the clear: remove FAIRWAY_LDAP_START_TLS, or use ldaps"
        try:
            with directory.open_client(source, [url]) as client:
                client.check_group_base()
                if not client.has_users():
                    yield (
                        f"{url} shows Fairway nobody with a {source.name}: check "
                        "FAIRWAY_LDAP_BASE, FAIRWAY_LDAP_USER_FILTER and FAIRWAY_LDAP_BIND_DN"
                    )
                elif len(subjects) - len(client.entries(subjects)) > max(1, len(subjects) / 2):
                    yield (
                        f"{url} no longer has most of its users: if it was rebuilt, choose "
                        '"Match by name again" under Identities in the admin'
                    )
        except SourceError as error:
            yield f"The directory: {error}"


def _check_provider(source: Provider) -> Iterator[str]:
    from portal.sign_on import provider

    try:
        provider.discover(source)
    except SourceError as error:
        yield f"The identity provider: {error}"
