import hashlib
import secrets
from datetime import timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.core.validators import RegexValidator
from django.db import models
from django.utils import timezone


class Profile(models.Model):
    """Binds a portal user to the Unix account that their jobs run as. Only admins write it."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, related_name="profile")
    account = models.CharField(
        "Unix account",
        max_length=64,
        db_index=True,
        validators=[RegexValidator(r"\A\w[\w.@-]*\$?\Z", "This is not a Unix account's name.")],
    )

    def __str__(self) -> str:
        return f"{self.user} runs as {self.account}"


class Secret(models.Model):
    """A random text that stands for a user. Only its hash is kept."""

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
        secret = secrets.token_hex(24)
        cls(user=user, digest=cls.digest_of(secret)).save()
        return secret


class Token(Secret):
    class Meta:
        verbose_name = "API token"

    @classmethod
    def owner_of(cls, secret: str) -> User | None:
        tokens = cls.objects.filter(digest=cls.digest_of(secret), user__is_active=True)
        token = tokens.select_related("user__profile").first()
        return token.user if token else None


class LoginLink(Secret):
    LIFETIME = timedelta(hours=24)

    @classmethod
    def redeem(cls, secret: str) -> User | None:
        """The link's user, once."""
        fresh = cls.objects.filter(created_at__gt=timezone.now() - cls.LIFETIME)
        link = fresh.filter(digest=cls.digest_of(secret), user__is_active=True).first()
        return link.user if link and fresh.filter(pk=link.pk).delete()[0] else None
