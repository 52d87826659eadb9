"""What belongs to a user: Unix account, preferences, API tokens and login links.

Migrations import the two validators by name.
"""

import hashlib
import secrets
import zoneinfo
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.validators import RegexValidator
from django.db import DatabaseError, models, transaction
from django.utils import timezone
from django.utils.text import capfirst

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import values
from scheduling.models.projects import Project


class Profile(models.Model):
    """Binds a portal user to the Unix account that their jobs run as. Only admins write it."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, related_name="profile")
    account = models.CharField(
        "Unix account",
        max_length=64,
        db_index=True,
        validators=[RegexValidator(r"\A\w[\w.@-]*\$?\Z", "This is not a Unix account's name.")],
    )
    default_project = models.ForeignKey(
        Project,
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="+",
        help_text="For jobs that name none, while the user may use it. Empty: their first.",
    )
    default_qos = models.ForeignKey(
        "Qos",
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        verbose_name="default QOS",
        help_text="Empty: that of the job's project, or the site's.",
    )

    def __str__(self) -> str:
        return f"{self.user} runs as {self.account}"


def check_time_zone(name: str) -> None:
    """Validate the name of a time zone."""
    if name not in zoneinfo.available_timezones():
        raise ValidationError("Give a time zone such as Europe/Zagreb.")


def check_addresses(text: str) -> None:
    """Validate a list of mail addresses that are separated by commas."""
    try:
        values.addresses(text)
    except ValueError as error:
        raise ValidationError(f"{capfirst(str(error))}.") from None


class Preferences(models.Model):
    """The settings that users choose for themselves."""

    user = models.OneToOneField(
        settings.AUTH_USER_MODEL, models.CASCADE, related_name="preferences"
    )
    time_zone = models.CharField(max_length=64, blank=True, validators=[check_time_zone])
    mail_events = models.CharField(
        max_length=3,
        blank=True,
        validators=[RegexValidator(r"^[abe]*$", "Use the letters a, b and e.")],
        help_text="The mail that a new job starts with in the portal: aborted, begun, ended.",
    )
    mail_to = models.CharField(
        "send mail to",
        max_length=1000,
        blank=True,
        validators=[check_addresses],
        help_text="For any job that names no address. Separate several with commas.",
    )

    class Meta:
        verbose_name_plural = "preferences"

    def __str__(self) -> str:
        return f"preferences of {self.user}"

    @classmethod
    def for_user(cls, user: User) -> "Preferences":
        """Return the user's preferences, or unsaved defaults."""
        return getattr(user, "preferences", None) or cls(user=user)


class UserSecret(models.Model):
    """A random text that authenticates a user. Only its hash is stored."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self._meta.verbose_name} of {self.user}"

    @staticmethod
    def digest_of(secret: str) -> str:
        return hashlib.sha256(secret.encode(errors="replace")).hexdigest()

    @classmethod
    def issue(cls, user: User) -> str:
        """Store a new secret for the user, and return its text, which cannot be recovered later."""
        secret = secrets.token_hex(24)
        cls(user=user, digest=cls.digest_of(secret)).save()
        return secret


class Token(UserSecret):
    """A user's credential for the API."""

    MAX_EACH = 100  # The limit on the tokens that one user creates for themselves.

    name = models.CharField(max_length=100, blank=True, default="")
    used_at = models.DateTimeField(null=True, editable=False, help_text="To within an hour.")

    class Meta:
        verbose_name = "API token"

    @classmethod
    def owner_of(cls, secret: str) -> User | None:
        """Return the active user whose token this is, and record that the token was used."""
        tokens = cls.objects.filter(digest=cls.digest_of(secret), user__is_active=True)
        token = tokens.select_related("user__profile").first()
        if token and not (token.used_at and timezone.now() - token.used_at < timedelta(hours=1)):
            with suppress(DatabaseError), transaction.atomic():  # A full disk still allows reading.
                cls.objects.filter(pk=token.pk).update(used_at=timezone.now())
        return token.user if token else None

    @classmethod
    def issue_named(cls, user: User, name: str) -> tuple["Token", str]:
        """Create a token for the user, within the limit, and return it with its secret."""
        if cls.objects.filter(user=user).count() >= cls.MAX_EACH:
            raise RequestError(ErrorCode.LIMIT, f"you have {cls.MAX_EACH} tokens; revoke one first")
        secret = secrets.token_hex(24)
        return cls.objects.create(user=user, name=name, digest=cls.digest_of(secret)), secret


class LoginLink(UserSecret):
    """The secret in a link that signs a user in once."""

    LIFETIME = timedelta(hours=24)

    @classmethod
    def redeem(cls, secret: str) -> User | None:
        """Use up a link, and return its user. A link that is unknown, old or used gives None."""
        fresh = cls.objects.filter(created_at__gt=timezone.now() - cls.LIFETIME)
        link = fresh.filter(digest=cls.digest_of(secret), user__is_active=True).first()
        if not link:
            return None
        deleted, _ = fresh.filter(pk=link.pk).delete()  # Of two requests, only one deletes it.
        return link.user if deleted else None
