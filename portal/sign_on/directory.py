"""Asking an LDAP directory. Imported only by a site that has one.

django-auth-ldap walks the groups. Its backend is not used, since that finds and saves users by
name, one at a time. A search that fails always raises, so it takes nobody out of their projects.
"""

import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import ldap
from django_auth_ldap import config as library
from ldap.cidict import cidict
from ldap.dn import str2dn
from ldap.filter import escape_filter_chars

from portal.sign_on.config import Directory
from portal.sign_on.person import Person, Unusable

TIMEOUT_SECONDS = 5
# What stays with an entry when it is renamed, and is never given to another: in 389 Directory
# Server and FreeIPA, in OpenLDAP, and in Active Directory.
_IDS = ("nsUniqueId", "entryUUID", "objectGUID")
_GROUP_CLASSES = ("posixGroup", "groupOfNames", "groupOfUniqueNames", "group")
_GROUP_TYPES = (
    library.PosixGroupType(),
    library.NestedGroupOfNamesType(),
    library.NestedGroupOfUniqueNamesType(),
)
_AT_ONCE = 100  # Servers limit the entries in an answer, OpenLDAP to 500.


class Entry(NamedTuple):
    """As the library's group types want a user."""

    dn: str
    attrs: Any
    connection: Any

    def first(self, attribute: str) -> str:
        """Of several values, the one in the entry's own name: their order may change."""
        values = self.attrs.get(attribute) or [""]
        own = {value.lower() for _, value, _ in str2dn(self.dn)[0]}
        return str(next((value for value in values if value.lower() in own), values[0]))


class Search(library.LDAPSearch):  # type: ignore[misc]
    """The library's would read a % in a group's name as a place for an argument."""

    def execute(self, connection: Any, *_: Any) -> list[Entry]:
        found = connection.search_s(self.base_dn, self.scope, self.filterstr, self.attrlist)
        return [Entry(dn, _as_text(attrs), connection) for dn, attrs in found if dn is not None]


def _as_text(attrs: dict[str, list[bytes]]) -> Any:
    def text(name: str, value: bytes) -> str:
        is_binary = name.lower() == "objectguid"
        return "\\" + value.hex("\\") if is_binary else value.decode(errors="replace")

    return cidict({name: [text(name, v) for v in values] for name, values in attrs.items()})


def _why(error: Exception) -> str:
    facts = error.args[0] if error.args and isinstance(error.args[0], dict) else {}
    return ": ".join(filter(None, (facts.get("desc"), facts.get("info")))) or "no answer in time"


def _hangs(url: str) -> bool:
    """libldap would spin for ever in the handshake of such a server. Nothing is sent to it here."""
    if (parts := urlsplit(url)).scheme != "ldaps":
        return False
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    try:
        with socket.create_connection((parts.hostname, parts.port or 636), TIMEOUT_SECONDS) as way:
            tls.wrap_socket(way, server_hostname=parts.hostname).close()
    except OSError as error:
        return isinstance(error, TimeoutError)
    return False


def _connect(source: Directory, url: str) -> Any:
    if _hangs(url):
        raise Unusable(f"{url} gives no answer in time: check that server")
    connection = ldap.initialize(url)
    connection.timeout = TIMEOUT_SECONDS
    options = {
        ldap.OPT_NETWORK_TIMEOUT: TIMEOUT_SECONDS,
        ldap.OPT_TIMEOUT: TIMEOUT_SECONDS,
        ldap.OPT_REFERRALS: 0,
        ldap.OPT_X_TLS_REQUIRE_CERT: ldap.OPT_X_TLS_DEMAND,  # Whatever ldap.conf says.
    }
    if ca_file := source.ca_file or ssl.get_default_verify_paths().cafile:
        options[ldap.OPT_X_TLS_CACERTFILE] = ca_file
    try:
        for option, value in options.items():
            connection.set_option(option, value)
        connection.set_option(ldap.OPT_X_TLS_NEWCTX, 0)  # Which puts those about TLS in force.
    except ValueError:
        raise Unusable(f"{ca_file} cannot be read: check FAIRWAY_LDAP_CA_FILE") from None
    try:
        if source.starts_tls(url):
            connection.start_tls_s()
        connection.simple_bind_s(source.bind_dn, source.bind_password)
    except (ldap.INVALID_CREDENTIALS, ldap.INAPPROPRIATE_AUTH, ldap.INVALID_DN_SYNTAX) as error:
        advice = "check FAIRWAY_LDAP_BIND_DN and its password"
        raise Unusable(f"{url} refuses Fairway ({_why(error)}): {advice}") from None
    except ldap.LDAPError as error:
        advice = "check FAIRWAY_LDAP_URL, and that its certificate is trusted and has that name"
        raise Unusable(f"{url} cannot be used ({_why(error)}): {advice}") from None
    return connection


class Visit:
    """One connection's questions."""

    def __init__(self, source: Directory, connection: Any) -> None:
        self._source, self._connection = source, connection

    def _users(self, condition: str) -> list[Entry]:
        source = self._source
        own = source.user_filter if source.user_filter[0] == "(" else f"({source.user_filter})"
        wanted = {source.name, source.account, *_IDS, "mail", "givenName", "sn"} - {""}
        wanted |= {"uid", "uidNumber", "gidNumber"}
        search = Search(source.base, ldap.SCOPE_SUBTREE, f"(&{own}{condition})", sorted(wanted))
        return search.execute(self._connection)

    def has_users(self) -> bool:
        try:
            return bool(self._users(f"({self._source.name}=*)"))
        except (ldap.SIZELIMIT_EXCEEDED, ldap.ADMINLIMIT_EXCEEDED):
            return True

    def check_group_base(self) -> None:
        if self._source.group_base:
            Search(self._source.group_base, ldap.SCOPE_BASE, attrlist=["cn"]).execute(
                self._connection
            )

    def sign_in(self, name: str, password: str) -> Person | None:
        source = self._source
        if not password:  # To a server that is an anonymous bind, which succeeds.
            return None
        found = self._users(f"({source.name}={escape_filter_chars(name)})")
        # A server overlooks more in a name than the lock-out does.
        spellings = [v.lower() for entry in found for v in entry.attrs.get(source.name, ())]
        if len(found) != 1 or name.lower() not in spellings:
            return None
        try:
            self._connection.simple_bind_s(found[0].dn, password)
        except (
            ldap.INVALID_CREDENTIALS,
            # An entry that has no password, or that the server has locked or disabled.
            ldap.INAPPROPRIATE_AUTH,
            ldap.CONSTRAINT_VIOLATION,
            ldap.UNWILLING_TO_PERFORM,
        ):
            return None
        self._connection.simple_bind_s(source.bind_dn, source.bind_password)
        return self.person(found[0])

    def _subject(self, entry: Entry) -> str:
        """It is also the filter that finds the entry again."""
        attribute = next((name for name in _IDS if entry.attrs.get(name)), self._source.name)
        value = entry.first(attribute).lower()
        return f"({attribute}={value if attribute == 'objectGUID' else escape_filter_chars(value)})"

    def entries(self, subjects: Sequence[str]) -> dict[str, Entry]:
        return {
            self._subject(entry): entry
            for start in range(0, len(subjects), _AT_ONCE)
            for entry in self._users(f"(|{''.join(subjects[start : start + _AT_ONCE])})")
        }

    def _groups(self, entry: Entry) -> tuple[frozenset[str], str]:
        """The names of its groups, or why they are unknown.

        A limit that one person's groups exceed must not stop the others from being compared.
        """
        classes = "".join(f"(objectClass={name})" for name in _GROUP_CLASSES)
        base = self._source.group_base or self._source.base
        search = Search(base, ldap.SCOPE_SUBTREE, f"(|{classes})", ["cn"])
        try:
            groups = [group for kind in _GROUP_TYPES for group in kind.user_groups(entry, search)]
        except (ldap.SIZELIMIT_EXCEEDED, ldap.ADMINLIMIT_EXCEEDED, ldap.TIMELIMIT_EXCEEDED) as cut:
            return frozenset(), f"the directory cut the list of groups short ({_why(cut)})"
        return frozenset(group.first("cn") for group in groups) - {""}, ""

    def person(self, entry: Entry) -> Person:
        source, uid = self._source, entry.first("uidNumber")
        groups, why_unknown = self._groups(entry)
        return Person(
            source=source,
            subject=self._subject(entry),
            name=entry.first(source.name),
            email=entry.first("mail"),
            first_name=entry.first("givenName"),
            last_name=entry.first("sn"),
            account=entry.first(source.account),
            uid=int(uid) if uid.removeprefix("-").isdecimal() else None,
            groups=groups,
            why_groups_unknown=why_unknown,
        )


@contextmanager
def visit(source: Directory, urls: Sequence[str] = ()) -> Iterator[Visit]:
    """At the first server that answers. Raises Unusable."""
    failures = []
    for url in urls or source.urls:
        try:
            connection = _connect(source, url)
            break
        except Unusable as failure:
            failures.append(str(failure))
    else:
        raise Unusable("; ".join(failures))
    try:
        yield Visit(source, connection)
    except ldap.LDAPError as error:
        advice = "check FAIRWAY_LDAP_BASE, FAIRWAY_LDAP_GROUP_BASE and FAIRWAY_LDAP_USER_FILTER"
        raise Unusable(f"{url} could not be searched ({_why(error)}): {advice}") from None
    finally:
        with suppress(ldap.LDAPError):
            connection.unbind_s()
