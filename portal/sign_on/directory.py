"""The LDAP client. Only a site that has a directory imports this module.

django-auth-ldap resolves the groups. Its backend is not used, since that finds and saves users by
name, one at a time. A failed search always raises, so it never removes anyone from a project.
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
from portal.sign_on.person import Person, SourceError

TIMEOUT_SECONDS = 5
# The attributes that survive a rename and are never reused: in 389 Directory Server and FreeIPA, in
# OpenLDAP, and in Active Directory.
_ID_ATTRIBUTES = ("nsUniqueId", "entryUUID", "objectGUID")
_GROUP_CLASSES = ("posixGroup", "groupOfNames", "groupOfUniqueNames", "group")
_GROUP_TYPES = (
    library.PosixGroupType(),
    library.NestedGroupOfNamesType(),
    library.NestedGroupOfUniqueNamesType(),
)
_SEARCH_BATCH_SIZE = 100  # Servers limit the entries in an answer, OpenLDAP to 500.


class Entry(NamedTuple):
    """An LDAP entry, with the attributes that django-auth-ldap's group types expect of a user."""

    dn: str
    attrs: Any
    connection: Any

    def first(self, attribute: str) -> str:
        """Return one value of an attribute, or "".

        Of several values, the one in the entry's DN is preferred, since their order may change.
        """
        values = self.attrs.get(attribute) or [""]
        in_dn = {value.lower() for _, value, _ in str2dn(self.dn)[0]}
        return str(next((value for value in values if value.lower() in in_dn), values[0]))


class Search(library.LDAPSearch):  # type: ignore[misc]
    """A search that uses its filter as it is.

    The library's own would read a % in a group's name as a placeholder.
    """

    def execute(self, connection: Any, *_: Any) -> list[Entry]:
        results = connection.search_s(self.base_dn, self.scope, self.filterstr, self.attrlist)
        return [Entry(dn, _as_text(attrs), connection) for dn, attrs in results if dn is not None]


def _as_text(attrs: dict[str, list[bytes]]) -> Any:
    """Decode an entry's attributes. A binary objectGUID is given as a filter would escape it."""

    def text(name: str, value: bytes) -> str:
        is_binary = name.lower() == "objectguid"
        return "\\" + value.hex("\\") if is_binary else value.decode(errors="replace")

    return cidict({name: [text(name, v) for v in values] for name, values in attrs.items()})


def _describe_error(error: Exception) -> str:
    details = error.args[0] if error.args and isinstance(error.args[0], dict) else {}
    return (
        ": ".join(filter(None, (details.get("desc"), details.get("info")))) or "no answer in time"
    )


def _hangs_in_handshake(url: str) -> bool:
    """Return whether an ldaps server accepts connections but never completes the TLS handshake.

    libldap would spin for ever on such a server. This test sends no data, so it need not verify the
    certificate.
    """
    parts = urlsplit(url)
    if parts.scheme != "ldaps":
        return False
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    tls.verify_mode = ssl.CERT_NONE
    try:
        with socket.create_connection(
            (parts.hostname, parts.port or 636), TIMEOUT_SECONDS
        ) as plain:
            tls.wrap_socket(plain, server_hostname=parts.hostname).close()
    except OSError as error:
        return isinstance(error, TimeoutError)
    return False


def _connect(source: Directory, url: str) -> Any:
    """Return a connection that is bound as Fairway's own account. Raises SourceError."""
    if _hangs_in_handshake(url):
        raise SourceError(f"{url} gives no answer in time: check that server")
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
        connection.set_option(ldap.OPT_X_TLS_NEWCTX, 0)  # This applies the TLS options.
    except ValueError:
        raise SourceError(f"{ca_file} cannot be read: check FAIRWAY_LDAP_CA_FILE") from None
    try:
        if source.starts_tls(url):
            connection.start_tls_s()
        connection.simple_bind_s(source.bind_dn, source.bind_password)
    except (ldap.INVALID_CREDENTIALS, ldap.INAPPROPRIATE_AUTH, ldap.INVALID_DN_SYNTAX) as error:
        advice = "check FAIRWAY_LDAP_BIND_DN and its password"
        raise SourceError(f"{url} refuses Fairway ({_describe_error(error)}): {advice}") from None
    except ldap.LDAPError as error:
        advice = "check FAIRWAY_LDAP_URL, and that its certificate is trusted and has that name"
        raise SourceError(f"{url} cannot be used ({_describe_error(error)}): {advice}") from None
    return connection


class DirectoryClient:
    """The queries that Fairway makes over one connection to the directory."""

    def __init__(self, source: Directory, connection: Any) -> None:
        self._source, self._connection = source, connection

    def _users(self, condition: str) -> list[Entry]:
        source = self._source
        user_filter = (
            source.user_filter if source.user_filter[0] == "(" else f"({source.user_filter})"
        )
        attributes = {source.name, source.account, *_ID_ATTRIBUTES, "mail", "givenName", "sn"} - {
            ""
        }
        attributes |= {"uid", "uidNumber", "gidNumber"}
        search = Search(
            source.base, ldap.SCOPE_SUBTREE, f"(&{user_filter}{condition})", sorted(attributes)
        )
        return search.execute(self._connection)

    def has_users(self) -> bool:
        try:
            return bool(self._users(f"({self._source.name}=*)"))
        except (ldap.SIZELIMIT_EXCEEDED, ldap.ADMINLIMIT_EXCEEDED):
            return True

    def check_group_base(self) -> None:
        """Raise an LDAP error if the configured base of groups does not exist."""
        if self._source.group_base:
            Search(self._source.group_base, ldap.SCOPE_BASE, attrlist=["cn"]).execute(
                self._connection
            )

    def sign_in(self, name: str, password: str) -> Person | None:
        """Return the person, if the name and the password are right."""
        source = self._source
        if not password:  # A server takes an empty password as an anonymous bind, which succeeds.
            return None
        results = self._users(f"({source.name}={escape_filter_chars(name)})")
        # A server ignores more differences in a name than the lock-out does. Accepting those would
        # let a guesser avoid the count.
        spellings = [v.lower() for entry in results for v in entry.attrs.get(source.name, ())]
        if len(results) != 1 or name.lower() not in spellings:
            return None
        try:
            self._connection.simple_bind_s(results[0].dn, password)
        except (
            ldap.INVALID_CREDENTIALS,
            # An entry that has no password, or that the server has locked or disabled.
            ldap.INAPPROPRIATE_AUTH,
            ldap.CONSTRAINT_VIOLATION,
            ldap.UNWILLING_TO_PERFORM,
        ):
            return None
        self._connection.simple_bind_s(source.bind_dn, source.bind_password)
        return self.person(results[0])

    def _subject(self, entry: Entry) -> str:
        """Return an entry's lasting id, in the form of the filter that finds the entry again."""
        attribute = next(
            (name for name in _ID_ATTRIBUTES if entry.attrs.get(name)), self._source.name
        )
        value = entry.first(attribute).lower()
        return f"({attribute}={value if attribute == 'objectGUID' else escape_filter_chars(value)})"

    def entries(self, subjects: Sequence[str]) -> dict[str, Entry]:
        """Return the entries that still exist for these subjects."""
        return {
            self._subject(entry): entry
            for start in range(0, len(subjects), _SEARCH_BATCH_SIZE)
            for entry in self._users(f"(|{''.join(subjects[start : start + _SEARCH_BATCH_SIZE])})")
        }

    def _groups(self, entry: Entry) -> tuple[frozenset[str], str]:
        """Return the names of an entry's groups and "", or no names and why they are unknown.

        This does not raise on a server's limit, since one person with too many groups must not stop
        the others from being synchronised.
        """
        classes = "".join(f"(objectClass={name})" for name in _GROUP_CLASSES)
        base = self._source.group_base or self._source.base
        search = Search(base, ldap.SCOPE_SUBTREE, f"(|{classes})", ["cn"])
        try:
            groups = [
                group
                for group_type in _GROUP_TYPES
                for group in group_type.user_groups(entry, search)
            ]
        except (
            ldap.SIZELIMIT_EXCEEDED,
            ldap.ADMINLIMIT_EXCEEDED,
            ldap.TIMELIMIT_EXCEEDED,
        ) as error:
            return (
                frozenset(),
                f"the directory cut the list of groups short ({_describe_error(error)})",
            )
        return frozenset(group.first("cn") for group in groups) - {""}, ""

    def person(self, entry: Entry) -> Person:
        source = self._source
        uid = entry.first("uidNumber")
        groups, unknown_reason = self._groups(entry)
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
            why_groups_unknown=unknown_reason,
        )


@contextmanager
def open_client(source: Directory, urls: Sequence[str] = ()) -> Iterator[DirectoryClient]:
    """Yield a client for the first server that answers. Raises SourceError."""
    failures = []
    for url in urls or source.urls:
        try:
            connection = _connect(source, url)
            break
        except SourceError as failure:
            failures.append(str(failure))
    else:
        raise SourceError("; ".join(failures))
    try:
        yield DirectoryClient(source, connection)
    except ldap.LDAPError as error:
        advice = "check FAIRWAY_LDAP_BASE, FAIRWAY_LDAP_GROUP_BASE and FAIRWAY_LDAP_USER_FILTER"
        raise SourceError(
            f"{url} could not be searched ({_describe_error(error)}): {advice}"
        ) from None
    finally:
        with suppress(ldap.LDAPError):
            connection.unbind_s()
