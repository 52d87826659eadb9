"""Finding, using and keeping templates, and who may."""

import re
from collections.abc import Mapping

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import Http404
from django.shortcuts import get_object_or_404

from portal.composer.built_in import BUILT_IN, BuiltIn
from portal.composer.draft import Draft
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import parameters
from scheduling.models import Project, Template


def stored(key: object, user: User) -> Template:
    if not re.fullmatch(r"[0-9]{1,18}", str(key)):
        raise Http404
    return get_object_or_404(Template.open_to(user), pk=key)


def find(key: str, user: User) -> Template | BuiltIn:
    return BUILT_IN.get(key) or stored(key, user)


def use(
    template: Template | BuiltIn, given: Mapping[str, str], dialect: str, config: ClusterConfig
) -> Draft:
    """`dialect` is for those that are built in; a stored one is in its author's."""
    if isinstance(template, Template):
        draft = Draft(template.script, config)
    else:
        dialect = dialect or config.site.flavour
        dialect = dialect if dialect in template.dialects else "slurm"
        draft = Draft(template.body(dialect), config, dialect)
        draft.change({"name": template.key})
        draft.change(template.request | _gpu_queue(template, config) | {"walltime": 3600})
        if draft.refused:  # The site has no parallel environment.
            return use(template, given, "slurm", config)
    try:
        draft.script = parameters.fill(draft.script, template.parameters, given)
    except ValueError as error:
        raise RequestError(ErrorCode.VALUE, str(error)) from None
    return draft


def _gpu_queue(template: BuiltIn, config: ClusterConfig) -> dict[str, str]:
    """The first queue with GPUs, if they are wanted and the usual queue has none."""
    if "gpus" not in template.request:
        return {}
    enabled = (name for name, queue in config.queues.items() if queue.enabled)
    able = [n for n in enabled if any(host.capacity["gpus"] for host in config.hosts_of(n))]
    return {"queue": able[0]} if able and str(config.default_queue) not in able else {}


def projects_to_share_with(user: User) -> QuerySet[Project]:
    return Project.objects.filter(**{} if user.is_superuser else {"memberships__user": user})


def may_change(template: Template, user: User) -> bool:
    """Others run what it says, so what the whole site sees is for admins alone."""
    return user.is_superuser or (template.owner_id == user.pk and not template.site_wide)


def check_may_change(template: Template, user: User) -> None:
    if not may_change(template, user):
        who = "an admin" if template.site_wide else f"{template.owner} or an admin"
        raise RequestError(ErrorCode.PERMISSION, f"only {who} may change this template")


def save(template: Template, user: User) -> None:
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
