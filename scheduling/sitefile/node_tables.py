"""Turning `[[nodes]]` tables, each of which may name a host list, into the values of each node."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from scheduling.core.errors import excerpt, printable
from scheduling.dialects import hostlist
from scheduling.sitefile.schema import NodeTable, SiteFileError

_LOGIN = re.compile(r"([^@]*@)?(.*?)(:\d+)?", re.S)


def expand(texts: Iterable[str]) -> list[str]:
    """Return the names in some host lists. A plain name is left for its model to check."""
    names: dict[str, None] = {}
    for text in texts:
        try:
            names |= dict.fromkeys(hostlist.expand(text) if {"[", ","} & set(text) else [text])
        except ValueError as error:
            raise ValueError(f"{excerpt(text)}: {error}") from None
        _check_count(len(names))
    return list(names)


def _check_count(count: int) -> None:
    if count > hostlist.MAX_HOSTS:
        raise ValueError(f"there may be {hostlist.MAX_HOSTS:,} nodes at most")


def values_by_node(tables: Sequence[NodeTable]) -> dict[str, dict[str, Any]]:
    """Return the fields that the tables give for each node.

    A later table may change a key for some of an earlier table's nodes. Any other disagreement is
    refused, since it is more likely a slip in a range.
    """
    merged: dict[str, dict[str, Any]] = {}
    sources: dict[tuple[str, str], int] = {}  # By node and field: the position of its table.
    names_of_tables: list[set[str]] = []
    count = 0
    for position, table in enumerate(tables):
        try:
            names = expand([table.name])
            names_of_tables.append(set(names))
            _check_count(count := count + len(names))
            earlier = {sources[name, field] for name in names for field in merged.get(name, ())}
            wider = {n for n in earlier if names_of_tables[n] > names_of_tables[-1]}
            for name, values in _each_node(table, names):
                known = merged.setdefault(name, {})
                for field, value in values.items():
                    if known.get(field, value) != value and sources[name, field] not in wider:
                        other = excerpt(tables[sources[name, field]].name)
                        key = NodeTable.model_fields[field].alias or field
                        raise ValueError(f'{name} has a different {key} in nodes "{other}"')
                    known[field], sources[name, field] = value, position
        except ValueError as error:
            raise SiteFileError(printable(f'nodes "{excerpt(table.name)}": {error}')) from None
    return merged


def _each_node(table: NodeTable, names: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    values = table.given("name")
    if table.local or table.ssh:  # Either way of reaching it replaces the other.
        values = {"local": False, "ssh": "", **values}
    logins = _logins(table.ssh, names) if table.ssh else []
    for position, name in enumerate(names):
        yield name, (values | {"ssh": logins[position]}) if logins else values


def _logins(text: str, names: list[str]) -> list[str]:
    """Return each node's login, from one that has `{name}` or a host list in place of its host."""
    if "{name}" in text:
        return [text.replace("{name}", name) for name in names]
    match = _LOGIN.fullmatch(text)
    user, hosts, port = match.groups("") if match else ("", text, "")
    is_ipv6 = ":" in hosts
    addresses = [hosts] if is_ipv6 else expand([hosts])
    if len(addresses) != len(names):
        raise ValueError(
            f"ssh needs an address for each of its {len(names):,} nodes, and has "
            f"{len(addresses):,}: write root@{{name}}, or a host list of the same length"
        )
    return [f"{user}{address}{port}" for address in addresses]
