"""Mail to admins, project leads and other users that is not about a job."""

from collections.abc import Iterable

from django.conf import settings
from django.contrib.auth.models import User
from django.db.models import QuerySet

from scheduling.core.errors import printable
from scheduling.models import Mail, Project


def active_admins() -> QuerySet[User]:
    return User.objects.filter(is_superuser=True, is_active=True).select_related("profile")


def project_leads(project: Project) -> QuerySet[User]:
    """Return the project's leads who are active users."""
    leads = User.objects.filter(memberships__project=project, memberships__lead=True)
    return leads.filter(is_active=True).select_related("profile")


def mails_to(users: Iterable[User], subject: str, *paragraphs: str) -> list[Mail]:
    """Return one unsaved mail for each address, so that a bad address affects no other user."""
    body = "\n\n".join(filter(None, paragraphs)) + "\n"
    return [
        Mail(fairness_key=address, recipients=[address], subject=printable(subject), body=body)
        for address in dict.fromkeys(map(_address, users))
    ]


def _address(user: User) -> str:
    name = user.email or (user.profile.account if hasattr(user, "profile") else user.username)
    return name if "@" in name else f"{name}@{settings.MAIL_DOMAIN}"
