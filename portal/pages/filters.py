"""What every template may use."""

from typing import Any

from django import template
from django.templatetags.static import static
from django.utils.html import format_html

from scheduling import units

register = template.Library()
register.filter("size", units.size_text)
register.filter("clock", units.clock)
register.filter("exact_size", units.exact_size)


@register.simple_tag
def icon(name: str) -> str:
    sheet = static("fairway/icons.svg")
    return format_html(
        '<svg class="icon" aria-hidden="true"><use href="{}#{}"/></svg>', sheet, name
    )


@register.simple_tag(takes_context=True)
def nav(context: Any, address: str, label: str, symbol: str) -> str:
    """A link that is marked while the page is that one, or lies under it."""
    here = context["request"].path
    is_under = address != "/" and here.startswith(address)
    is_current = here == address or is_under
    if address == "/jobs/" and here.startswith("/jobs/new/"):
        is_current = False
    link = '<a href="{}" aria-current="{}">{}{}</a>'
    return format_html(link, address, "page" if is_current else "false", icon(symbol), label)
