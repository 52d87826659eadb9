from django.conf import settings
from django.contrib.auth.models import User
from django.db import models

from portal.sign_on.config import Source
from scheduling.models import LoginLink, Membership, Project
from scheduling.models.people import Secret

KINDS = (("ldap", "LDAP"), ("oidc", "OpenID Connect"))


def configured() -> dict[str, Source]:
    return settings.SIGN_ON_SOURCES


class Identity(models.Model):
    """Who a user is to the directory or the provider.

    Names change hands, so it is found by issuer and subject. One that an admin has entered has
    neither yet, and takes those of the first person who signs in under its name.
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
    def in_force(cls, user: User) -> "models.QuerySet[Identity]":
        """A site that has turned a source off may give its users passwords."""
        return cls.objects.filter(user=user, kind__in=configured()).order_by("kind")

    @classmethod
    def linked(cls, user: User) -> "models.QuerySet[Identity]":
        """Those that have taken the place of the user's password."""
        return cls.in_force(user).exclude(subject="")


class GroupRule(models.Model):
    """The people of a group are members of a project."""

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
    """What groups have done to a membership, which is all that they may undo."""

    membership = models.OneToOneField(Membership, models.CASCADE, related_name="grant")
    made = models.BooleanField(default=False)
    made_lead = models.BooleanField(default=False)

    def __str__(self) -> str:
        return f"{self.membership}, by a group"


class ResetLink(Secret):
    """One that was mailed. Django's token is good only while its row is here."""


class AddressLink(Secret):
    """A user's request for a new mail address, which the link that is mailed there confirms."""

    address = models.EmailField()


LINKS = (LoginLink, ResetLink, AddressLink)  # Each works once.
