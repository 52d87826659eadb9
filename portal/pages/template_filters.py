"""The template tags and filters that every template may use without loading them."""

import secrets
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from django import template
from django.template.defaulttags import CsrfTokenNode
from django.templatetags.static import static
from django.utils import dateformat, timezone
from django.utils.html import format_html

from scheduling.core import units
from scheduling.forms import form_merging

register = template.Library()
register.filter("size", units.format_size)
register.filter("clock", units.format_duration)
register.filter("exact_size", units.format_exact_size)


@register.simple_tag(takes_context=True)
def csrf_token(context: Any) -> str:
    """Extend Django's tag, which every posting form has, with the form's id for idempotency.py.

    Chromium and Safari identify a form by the names of its first two controls. The second has a
    random name, so that after Back they restore nothing by position into a page that they have
    fetched again. static/fairway/form-state.js restores by name instead.
    """
    return format_html(
        '{}<input type="hidden" name="{}" disabled>'
        '<input type="hidden" name="form_id" value="{}" data-user="{}">',
        CsrfTokenNode().render(context),
        f"unique-{secrets.token_hex(4)}",
        secrets.token_hex(16),
        getattr(context.get("user"), "pk", None) or "",
    )


@register.simple_tag
def baseline(form: Any, inlines: Any = ()) -> str:
    """Record the values that a form was rendered with: see scheduling/forms/form_merging.py."""
    rows = [row for inline in inlines for row in inline.formset]
    value = form_merging.encode_baseline([form, *rows])
    return format_html('<input type="hidden" name="{}" value="{}">', form_merging.BASELINE, value)


@register.simple_tag
def icon(name: str) -> str:
    """Render one of the symbols in icons.svg."""
    sheet = static("fairway/icons.svg")
    return format_html(
        '<svg class="icon" aria-hidden="true"><use href="{}#{}"/></svg>', sheet, name
    )


@register.simple_tag(takes_context=True)
def nav(context: Any, address: str, label: str, symbol: str) -> str:
    """Render a sidebar link, which is marked on its own page and on the pages under it."""
    here = context["request"].path
    is_under = address != "/" and here.startswith(address)
    is_current = here == address or is_under
    if address == "/jobs/" and here.startswith("/jobs/new/"):
        is_current = False
    link = '<a href="{}" aria-current="{}">{}{}</a>'
    return format_html(link, address, "page" if is_current else "false", icon(symbol), label)


@register.simple_tag(takes_context=True)
def tab(context: Any, address: str, label: str) -> str:
    """Render a link to another page of a project, keeping the chosen period."""
    request = context["request"]
    period = urlencode(
        {name: request.GET[name] for name in ("since", "until") if name in request.GET}
    )
    current = "page" if request.path == address else "false"
    return format_html(
        '<a href="{}" aria-current="{}">{}</a>',
        f"{address}?{period}" if period else address,
        current,
        label,
    )


@register.filter
def moment(when: datetime | None, clock: str = "H:i") -> str:
    """Format a day and a time in the current zone, with the year unless it is this one."""
    if not when:
        return ""
    local = timezone.localtime(when)
    year = "" if local.year == timezone.localdate().year else "Y, "
    return dateformat.format(local, f"M j, {year}{clock}")


@register.filter
def hours(seconds: float) -> str:
    """Format seconds as hours, with fewer decimals for larger amounts."""
    amount = abs(seconds) / 3600
    if amount >= 100 or not amount:
        decimals = 0
    elif amount >= 10:
        decimals = 1
    else:
        decimals = 2
    return f"{seconds / 3600:,.{decimals}f}"
