"""What a source reports about a person, and the two errors that signing in can raise."""

from dataclasses import dataclass

from portal.sign_on.config import Source


@dataclass(frozen=True, kw_only=True)
class Person:
    """A person as the directory or the provider describes them."""

    source: Source
    issuer: str = ""
    subject: str
    name: str
    email: str = ""
    first_name: str = ""
    last_name: str = ""
    account: str = ""  # The attribute or claim from which the Unix account is derived.
    uid: int | None = None
    groups: frozenset[str] = frozenset()
    why_groups_unknown: str = ""  # If this is set, `groups` is empty and means nothing.

    @property
    def has_required_group(self) -> bool:
        """Whether the person is in a required group, if any is. Unknown groups do not count."""
        required = {name.strip().lower() for name in self.source.require_group.split(",")} - {""}
        return not required or any(group.lower() in required for group in self.groups)


class AccessDeniedError(Exception):
    """The person has proved who they are, but may not sign in. The text is a sentence for them."""


class SourceError(Exception):
    """The source is unreachable or misconfigured. The text is for the admin."""
