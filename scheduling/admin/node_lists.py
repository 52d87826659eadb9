"""Choosing nodes by a host list on an admin's form, besides picking them one by one."""

from typing import Any

from django import forms
from django.core.exceptions import ValidationError

from nodes.models import Node
from scheduling.core.errors import excerpt, printable
from scheduling.dialects import hostlist


class HostListField(forms.CharField):
    """A host list, which is cleaned into the nodes that it names."""

    def __init__(
        self,
        label: str = "Nodes by host list",
        help_text: str = "Such as n[001-400],g1. They are added to the nodes chosen above.",
    ) -> None:
        super().__init__(label=label, required=False, help_text=help_text)

    def clean(self, value: Any) -> list[Node]:
        text = super().clean(value)
        try:
            names = set(hostlist.expand(text)) if text else set()
        except ValueError as error:
            raise ValidationError(printable(f"{excerpt(text)}: {error}.")) from None
        nodes = [node for node in Node.objects.all() if node.name in names] if names else []
        if unknown := names - {node.name for node in nodes}:
            raise ValidationError(f"There is no node {excerpt(hostlist.fold(sorted(unknown)))}.")
        return nodes


def add_listed_nodes(cleaned_data: dict[str, Any]) -> None:
    """Add the nodes of a form's `host_list` to its `nodes`."""
    if (listed := cleaned_data.get("host_list")) and "nodes" in cleaned_data:
        cleaned_data["nodes"] = list(dict.fromkeys([*cleaned_data["nodes"], *listed]))
