"""Indexes of a cluster's nodes, so that matching a request need not visit each of them."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from scheduling.core.host_ranges import HostRange

if TYPE_CHECKING:
    from scheduling.planner.cluster import Host

_WILDCARDS = frozenset("*?[")


class HostIndex:
    """Finds nodes by their names, and groups those that are alike."""

    def __init__(self, hosts: Sequence["Host"]) -> None:
        self._hosts = hosts

    @cached_property
    def by_id(self) -> dict[int, "Host"]:
        return {host.id: host for host in self._hosts}

    @cached_property
    def positions(self) -> dict[int, int]:
        """Each node's place in the cluster's order, by its id."""
        return {host.id: position for position, host in enumerate(self._hosts)}

    # Names

    def called(self, patterns: Iterable[str]) -> frozenset[int]:
        """Return the ids of the nodes for which `Host.is_called` holds with any of the patterns.

        A pattern may also be a `HostRange`.
        """
        known = self._by_either_name
        ids: set[int] = set()
        for pattern in {pattern.lower() for pattern in patterns}:
            for name in self._names_to_try(pattern):
                ids.update(self._by_name.get(name.partition(".")[0], ()))
                ids.update(known.get(name, ()))
            if not _WILDCARDS.isdisjoint(pattern):
                for name in filter(re.compile(fnmatch.translate(pattern)).match, known):
                    ids.update(known[name])
        return frozenset(ids)

    def _names_to_try(self, pattern: str) -> Iterable[str]:
        known = self._by_either_name
        if found := HostRange.parse(pattern):
            return found.names() if len(found.numbers) < 4 * len(known) else found.names_like(known)
        return [pattern]

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        ids = defaultdict(list)
        for host in self._hosts:
            ids[host.name.lower()].append(host.id)
        return dict(ids)

    @cached_property
    def _by_either_name(self) -> dict[str, list[int]]:
        """The nodes by their names in Fairway, and by their own host names."""
        ids = defaultdict(list)
        for host in self._hosts:
            for name in {host.name.lower(), (host.hostname or host.name).lower()}:
                ids[name].append(host.id)
        return dict(ids)

    # Kinds

    @cached_property
    def by_properties(self) -> list[list["Host"]]:
        """The nodes, in groups that have the same kind of hardware, features and attributes."""
        return self._grouped(_properties)

    @cached_property
    def by_all_but_names(self) -> list[list["Host"]]:
        """The nodes, in groups that differ in nothing but their names."""
        return self._grouped(_all_but_names)

    @cached_property
    def singly(self) -> list[list["Host"]]:
        return [[host] for host in self._hosts]

    def _grouped(self, key: Callable[["Host"], Hashable]) -> list[list["Host"]]:
        groups = defaultdict(list)
        for host in self._hosts:
            groups[key(host)].append(host)
        return list(groups.values())


def _properties(host: "Host") -> Hashable:
    hardware = host.topology, host.threads_per_cpu, tuple(host.gpu_types)
    return host.harvested, host.arch, hardware, host.features, frozenset(host.attributes.items())


def _all_but_names(host: "Host") -> Hashable:
    sizes = frozenset(host.capacity.items()), host.swap_bytes, host.jobs_per_core
    return _properties(host), sizes, frozenset(host.facts.items())
