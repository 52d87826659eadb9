"""Reads and validates the FAIRWAY_* variables of sign-on as Fairway starts. It needs no Django."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from importlib.util import find_spec
from typing import Any, ClassVar, TypeVar
from urllib.parse import urlsplit

from scheduling.core.errors import did_you_mean

_YES = dict.fromkeys(("yes", "true", "on", "1"), "yes")
_NO = dict.fromkeys(("no", "false", "off", "0"), "no")
_LDAP_URL = (
    r"(ldaps?://([\w-]{1,63}(\.[\w-]{1,63})*\.?|\[[a-f\d:]+\])(:\d{1,5})?|ldapi://[\w%.-]*)/?"
)
SectionType = TypeVar("SectionType", bound="Section")


def _yes_no_field(default: str, *other_words: str) -> Any:
    """Return a field that takes yes or no in any usual spelling, or one of the other words."""
    return field(
        default=default, metadata={"words": _YES | _NO | {word: word for word in other_words}}
    )


def is_loopback(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "ldapi" or parts.hostname in ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True, kw_only=True)
class Section:
    """A group of settings, in which each field is the variable FAIRWAY_<KIND>_<FIELD>."""

    kind: ClassVar[str]

    @classmethod
    def variable(cls, name: str) -> str:
        """Return the name of a field's variable."""
        return f"FAIRWAY_{cls.kind}_{name}".upper()

    @classmethod
    def read(cls: type[SectionType], variables: Mapping[str, str]) -> SectionType:
        """Build the section from the environment.

        Raises ValueError for a bad or unknown variable.
        """
        known = {cls.variable(spec.name): spec for spec in fields(cls)}
        values = {}
        for name, text in variables.items():
            if name.startswith(cls.variable("")) and text.strip():
                if name not in known:  # A misspelt restriction must not let everybody in.
                    raise ValueError(f"there is no {name}{did_you_mean(name, known)}")
                values[known[name].name] = _parse_value(name, known[name], text)
        for name, spec in known.items():
            if spec.default is MISSING and spec.name not in values:
                raise ValueError(f"{name} must be set too")
        return cls(**values)


def _parse_value(name: str, spec: "Field[Any]", text: str) -> Any:
    is_secret = not spec.repr
    if not is_secret:  # Spaces may be part of a secret.
        text = text.strip()
    if words := spec.metadata.get("words"):
        if text.lower() not in words:
            raise ValueError(f"{name} is {' or '.join(dict.fromkeys(words.values()))}, not {text}")
        return words[text.lower()]
    if spec.type is int:
        if not text.isdecimal() or not 0 < int(text) <= 100_000:
            raise ValueError(f"{name} is a number from 1 to 100000, not {text}")
        return int(text)
    if name.endswith("_PATTERN"):
        try:
            count = re.compile(text).groups
        except re.error as error:
            raise ValueError(f"{name} is no regular expression: {error}") from None
        if count != 1:
            raise ValueError(f"{name} needs one pair of brackets, around the part to keep")
    return text


@dataclass(frozen=True, kw_only=True)
class LockOut(Section):
    """How many failed sign-ins lock a name or an address out, and for how long."""

    kind = "lockout"

    failures: int = 5
    address_failures: int = 100
    minutes: int = 15


@dataclass(frozen=True, kw_only=True)
class Source(Section):
    """An external source of identities, with the admin's rules for the people in it."""

    noun: ClassVar[str]  # What messages call the source.

    ca_file: str = ""
    name: str = ""
    name_pattern: str = ""
    account: str = ""
    account_pattern: str = ""
    project_pattern: str = ""
    require_group: str = ""
    adopt: str = _yes_no_field("no", "all")
    new_users: str = _yes_no_field("yes")


def extract_by_pattern(pattern: str, text: str) -> str:
    """Return the pattern's one group if the whole text matches, and otherwise "".

    An empty pattern keeps the whole text.
    """
    match = re.fullmatch(pattern or "(.*)", text, re.IGNORECASE | re.ASCII)
    return (match and match[1]) or ""


@dataclass(frozen=True, kw_only=True)
class Directory(Source):
    """The settings of an LDAP directory."""

    kind = "ldap"
    noun = "the directory"

    url: str
    base: str
    group_base: str = ""
    user_filter: str = "(objectClass=*)"
    name: str = "uid"
    bind_dn: str = ""
    bind_password: str = field(default="", repr=False)
    start_tls: str = _yes_no_field("")

    def __post_init__(self) -> None:
        for url in self.urls:
            if (
                not re.fullmatch(_LDAP_URL, url, re.IGNORECASE | re.ASCII)
                or urlsplit(url).port == 0
            ):
                raise ValueError("FAIRWAY_LDAP_URL is such as ldaps://ldap.example.org")
        if bool(self.bind_dn) != bool(self.bind_password):
            raise ValueError("FAIRWAY_LDAP_BIND_DN and FAIRWAY_LDAP_BIND_PASSWORD go together")
        for name in ("name", "account"):
            if not re.fullmatch(r"[\w.-]*", getattr(self, name), re.ASCII):
                raise ValueError(f"{self.variable(name)} is an attribute's name, such as uid")
        if not find_spec("django_auth_ldap"):
            raise ValueError(
                "FAIRWAY_LDAP_URL needs Fairway's extra `ldap`: install gcc, python3-dev, "
                "libldap-dev and libsasl2-dev, then run `pip install django-auth-ldap` beside it"
            )

    @property
    def urls(self) -> list[str]:
        return self.url.replace(",", " ").split()

    def starts_tls(self, url: str) -> bool:
        """Return whether to use StartTLS. By default it is used on ldap:// except to loopback."""
        is_wanted = self.start_tls == "yes" if self.start_tls else not is_loopback(url)
        return is_wanted and urlsplit(url).scheme == "ldap"


@dataclass(frozen=True, kw_only=True)
class Provider(Source):
    """The settings of an OpenID Connect provider."""

    kind = "oidc"
    noun = "the identity provider"

    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    label: str = "single sign-on"
    scopes: str = "openid profile email"
    name: str = "preferred_username"
    groups: str = "groups"
    omits_empty_groups: str = _yes_no_field("no")

    def __post_init__(self) -> None:
        if not is_secure_url(self.issuer):
            raise ValueError("FAIRWAY_OIDC_ISSUER is such as https://id.example.org/realms/main")


def is_secure_url(url: str) -> bool:
    """Return whether a URL is HTTPS, or is HTTP to loopback."""
    parts = urlsplit(url)
    schemes = ("https", "http") if is_loopback(url) else ("https",)
    return bool(parts.hostname) and parts.scheme in schemes


def sources(variables: Mapping[str, str]) -> dict[str, Source]:
    """Return the enabled sources by kind.

    A source is off without its URL or issuer, so that removing one line turns it off.
    """
    main_fields: dict[type[Source], str] = {Directory: "url", Provider: "issuer"}
    return {
        source.kind: source.read(variables)
        for source, name in main_fields.items()
        if variables.get(source.variable(name), "").strip()
    }
