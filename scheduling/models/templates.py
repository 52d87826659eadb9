"""Job templates: scripts with parameters, from which users start new jobs."""

import re

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import models
from django.utils.text import capfirst

from scheduling.core.errors import RequestError
from scheduling.dialects import script, template_parameters, variables
from scheduling.models.projects import Project


def _is_storable_text(value: object) -> bool:
    return isinstance(value, str) and not re.search(r"[\0\ud800-\udfff]", value)


class Template(models.Model):
    """A script to start from. It is private to its owner unless it is shared."""

    MAX_EACH = 500  # The limit on one user's templates.

    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    name = models.CharField(max_length=100)
    description = models.CharField(max_length=300, blank=True)
    script = models.TextField()
    workdir = models.CharField(
        "directory", max_length=4000, blank=True, default="", help_text="Empty: the user's home."
    )
    arguments = models.JSONField(
        default=list, blank=True, help_text="A list: its $1, $2 and so on."
    )
    parameters = models.JSONField(
        default=list, blank=True, help_text="A list; each has a name, a default and a label."
    )
    project = models.ForeignKey(
        Project,
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="+",
        help_text="Its members may use the template.",
    )
    site_wide = models.BooleanField(default=False, help_text="Every user may use it.")

    class Meta:
        ordering = ("name", "id")

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        self.parameters = self.parameters or []
        self.arguments = self.arguments or []
        if not isinstance(self.arguments, list) or not all(map(_is_storable_text, self.arguments)):
            raise ValidationError({"arguments": "Give a list of texts."})
        try:
            variables.check_size({}, self.arguments)
        except RequestError as error:
            raise ValidationError({"arguments": f"{capfirst(str(error))}."}) from None
        try:
            self.script = self.script and script.clean(self.script)
            template_parameters.check(self.parameters, self.script)
        except RequestError as error:
            raise ValidationError({"script": f"{capfirst(str(error))}."}) from None
        except ValueError as error:
            raise ValidationError({"parameters": f"{capfirst(str(error))}."}) from None

    @classmethod
    def open_to(cls, user: User) -> "models.QuerySet[Template]":
        """Return the templates that the user may use: their own, their projects' and the site's."""
        projects = Project.objects.filter(memberships__user=user)
        shared = models.Q(site_wide=True) | models.Q(project__in=projects)
        return cls.objects.filter(shared | models.Q(owner=user)).select_related("owner", "project")
