"""Prints PBS's long format, as of `qstat -f`, as text or as JSON."""

import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from portal.commands.common.call import Call
from scheduling.core.errors import printable

Blocks = Iterable[
    tuple[str, Mapping[str, Any]]
]  # Each job, queue or node: its name and attributes.
WIDTH = 78


def lines(attributes: Mapping[str, Any], indent: int, *, wrap: bool) -> Iterator[str]:
    """Yield `name = value` for each attribute, and `name.key = value` for one that is a dict."""
    for name, value in attributes.items():
        pairs = [(name, value)]
        if name == "Variable_List":
            pairs = [(name, ",".join(f"{n}={v}".replace(",", "\\,") for n, v in value.items()))]
        elif isinstance(value, dict):
            pairs = [(f"{name}.{inner}", item) for inner, item in value.items()]
        for key, item in pairs:
            line = f"{' ' * indent}{key} = {printable(str(item))}"
            if not wrap:
                yield line
                continue
            yield line[:WIDTH]
            # A continuation starts with a tab, which counts as eight columns.
            yield from (f"\t{line[i : i + WIDTH - 8]}" for i in range(WIDTH, len(line), WIDTH - 8))


def print_text(call: Call, title: str, blocks: Blocks, *, wrap: bool) -> None:
    for name, attributes in blocks:
        call.print(f"{title}: {name}", *lines(attributes, 4, wrap=wrap), "")


def print_json(call: Call, key: str, blocks: Blocks) -> None:
    """Print one JSON document, a block at a time. It has `key` only if there is a block."""
    document: dict[str, Any] = {
        "timestamp": int(call.origin.now.timestamp()),
        "pbs_version": "23.06.06",
        "pbs_server": call.config.site.name,
    }
    unprinted = json.dumps(document, indent=4).removesuffix("\n}")
    separator = f",\n    {json.dumps(key)}: {{"
    closing = []
    for name, attributes in blocks:
        call.print(unprinted + separator)
        member = f"{json.dumps(name)}: {json.dumps(attributes, indent=4)}"
        unprinted, separator, closing = textwrap.indent(member, " " * 8), ",", ["    }"]
    call.print(unprinted, *closing, "}")
