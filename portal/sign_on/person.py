"""What the directory or the provider says of someone, and the two ways in which asking can fail."""

from dataclasses import dataclass

from portal.sign_on.config import Source


@dataclass(frozen=True, kw_only=True)
class Person:
    source: Source
    issuer: str = ""
    subject: str
    name: str
    email: str = ""
    first_name: str = ""
    last_name: str = ""
    account: str = ""  # The value that the admin's rule points to.
    uid: int | None = None
    groups: frozenset[str] = frozenset()
    why_groups_unknown: str = ""  # If there is a reason, `groups` is empty and says nothing.

    @property
    def has_required_group(self) -> bool:
        """False while a group is required and the person's groups are unknown."""
        wanted = {name.strip().lower() for name in self.source.require_group.split(",")} - {""}
        return not wanted or any(group.lower() in wanted for group in self.groups)


class NotLetIn(Exception):
    """They have shown who they are. The text is a sentence for them."""


class Unusable(Exception):
    """The source is away, or set up wrongly. The text is for the admin."""
