"""Job templates: finding, filling in and saving them, and who may change them."""

import re
from collections.abc import Mapping

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import Http404
from django.shortcuts import get_object_or_404

from portal.composer.built_in import BUILT_IN, BuiltInTemplate
from portal.composer.draft import Draft
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import template_parameters
from scheduling.models import Project, Template


def find_stored(key: object, user: User) -> Template:
    """Return the stored template with this id, or raise Http404 if the user may not see it."""
    if not re.fullmatch(r"[0-9]{1,18}", str(key)):
        raise Http404
    return get_object_or_404(Template.open_to(user), pk=key)


def find(key: str, user: User) -> Template | BuiltInTemplate:
    """Return a built-in template by its key, or a stored one by its id."""
    return BUILT_IN.get(key) or find_stored(key, user)


def to_draft(
    template: Template | BuiltInTemplate,
    given: Mapping[str, str],
    dialect: str,
    config: ClusterConfig,
) -> Draft:
    """Make a draft from a template, with `given` as the values of its parameters.

    `dialect` applies only to built-in templates. A stored template keeps its author's dialect.
    """
    if isinstance(template, Template):
        draft = Draft(template.script, config)
    else:
        dialect = dialect or config.site.flavour
        dialect = dialect if dialect in template.dialects else "slurm"
        draft = Draft(template.body(dialect), config, dialect)
        draft.change({"name": template.key})
        draft.change(template.fields | _gpu_queue(template, config) | {"walltime": 3600})
        if draft.refused:  # The site has no parallel environment.
            return to_draft(template, given, "slurm", config)
    try:
        draft.script = template_parameters.fill(draft.script, template.parameters, given)
    except ValueError as error:
        raise RequestError(ErrorCode.VALUE, str(error)) from None
    return draft


def _gpu_queue(template: BuiltInTemplate, config: ClusterConfig) -> dict[str, str]:
    """Choose the first queue with GPUs, if the template needs one and the default has none."""
    if "gpus" not in template.fields:
        return {}
    enabled = (name for name, queue in config.queues.items() if queue.enabled)
    with_gpus = [
        name for name in enabled if any(host.capacity["gpus"] for host in config.hosts_of(name))
    ]
    return (
        {"queue": with_gpus[0]} if with_gpus and str(config.default_queue) not in with_gpus else {}
    )


def projects_to_share_with(user: User) -> QuerySet[Project]:
    if user.is_superuser:
        return Project.objects.all()
    return Project.objects.filter(memberships__user=user)


def may_change(template: Template, user: User) -> bool:
    """Return whether the user may edit or delete the template.

    Other users run a template's script, so only admins may change one that the whole site sees.
    """
    return user.is_superuser or (template.owner_id == user.pk and not template.site_wide)


def check_may_change(template: Template, user: User) -> None:
    if not may_change(template, user):
        who = "an admin" if template.site_wide else f"{template.owner} or an admin"
        raise RequestError(ErrorCode.PERMISSION, f"only {who} may change this template")


def save(template: Template, user: User) -> None:
    """Save a template, if the user may share it that widely and does not have too many."""
    if template.site_wide and not user.is_superuser:
        raise RequestError(
            ErrorCode.PERMISSION, "only an admin may share a template with the whole site"
        )
    if template.project and template.project not in projects_to_share_with(user):
        raise RequestError(ErrorCode.PERMISSION, f"you are not a member of {template.project}")
    if not template.pk and Template.objects.filter(owner=user).count() >= Template.MAX_EACH:
        raise RequestError(
            ErrorCode.LIMIT, f"you have {Template.MAX_EACH} templates; delete one first"
        )
    template.save()
