"""The models of sign-on: external identities, group rules, and one-time links."""

from django.conf import settings
from django.contrib.auth.models import User
from django.db import models

from portal.sign_on.config import Source
from scheduling.models import LoginLink, Membership, Project
from scheduling.models.people import UserSecret

KINDS = (("ldap", "LDAP"), ("oidc", "OpenID Connect"))


def configured_sources() -> dict[str, Source]:
    """Return the site's enabled sources, by kind ("ldap" or "oidc")."""
    return settings.SIGN_ON_SOURCES


class Identity(models.Model):
    """The link between a user and their entry in the directory or the provider.

    Names can pass to other people, so an identity is found by issuer and subject. One that an admin
    has entered has neither yet, and takes those of the first person who signs in under its name.
    """

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="identities")
    kind = models.CharField("source", max_length=4, choices=KINDS)
    name = models.CharField("name there", max_length=150)
    issuer = models.CharField(max_length=500, blank=True, editable=False)
    subject = models.CharField(max_length=500, blank=True, editable=False)
    groups = models.JSONField(default=list, blank=True, editable=False)
    seen_at = models.DateTimeField("last seen", null=True, editable=False)
    had_account = models.BooleanField(default=False, editable=False)
    why_no_account = models.TextField("why no Unix account", blank=True, editable=False)

    class Meta:
        verbose_name_plural = "identities"
        constraints = (
            models.UniqueConstraint(fields=("user", "kind"), name="one_identity_of_a_kind"),
            models.UniqueConstraint(
                fields=("kind", "issuer", "subject"),
                condition=~models.Q(subject=""),
                name="one_user_for_a_subject",
            ),
        )

    def __str__(self) -> str:
        return f"{self.user} as {self.name} by {self.get_kind_display()}"

    @classmethod
    def enabled_for(cls, user: User) -> "models.QuerySet[Identity]":
        """Return the user's identities in the sources that are enabled.

        A site that has turned a source off may give that source's users passwords.
        """
        return cls.objects.filter(user=user, kind__in=configured_sources()).order_by("kind")

    @classmethod
    def linked(cls, user: User) -> "models.QuerySet[Identity]":
        """Return the identities that the user has signed in with, which replace a password."""
        return cls.enabled_for(user).exclude(subject="")


class GroupRule(models.Model):
    """A rule that makes the people in a group members, or leads, of a project."""

    kind = models.CharField("source", max_length=4, choices=KINDS)
    group = models.CharField(max_length=300, help_text="Its name there, such as hpc-ocean.")
    project = models.ForeignKey(Project, models.CASCADE, related_name="+")
    lead = models.BooleanField(default=False, help_text="They lead the project too.")

    class Meta:
        constraints = (
            models.UniqueConstraint(fields=("kind", "group", "project"), name="one_group_rule"),
        )

    def __str__(self) -> str:
        return f"{self.group} {'leads' if self.lead else 'is in'} {self.project}"


class Grant(models.Model):
    """A record of what group rules did to a membership, which is all that they may undo."""

    membership = models.OneToOneField(Membership, models.CASCADE, related_name="grant")
    made = models.BooleanField(default=False)  # A rule created the membership.
    made_lead = models.BooleanField(default=False)  # A rule made the member a lead.

    def __str__(self) -> str:
        return f"{self.membership}, by a group"


class ResetLink(UserSecret):
    """A password reset link that was mailed. Django's token is valid only while this row exists."""


class AddressLink(UserSecret):
    """A user's request for a new mail address, which the link that is mailed there confirms."""

    address = models.EmailField()


LINKS = (LoginLink, ResetLink, AddressLink)  # The models of links that work only once.
