"""The cluster as the planner sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from scheduling import units

# Amounts are keyed by these, and by the names of a site's own resources.
CPUS, MEM, GPUS, SCRATCH = "cpus", "mem", "gpus", "scratch"
BOUNDLESS = 2**62
Amounts = Mapping[str, int]


@dataclass(frozen=True)
class Host:
    id: int
    name: str
    capacity: Amounts
    hostname: str = ""
    arch: str = ""  # Empty until the node has been reached.
    features: frozenset[str] = frozenset()
    attributes: Mapping[str, str] = field(default_factory=dict)
    swap_bytes: int = BOUNDLESS

    def is_called(self, pattern: str) -> bool:
        """By its name here or its own host name, with or without a domain."""
        pattern = pattern.lower()
        names = (self.name.lower(), self.hostname.lower() or self.name.lower())
        return pattern.partition(".")[0] == names[0] or any(fnmatchcase(n, pattern) for n in names)


@dataclass(frozen=True)
class QueueRule:
    name: str
    hosts: frozenset[int] | None = None  # None is all of them.
    started: bool = True


@dataclass(frozen=True)
class EnvironmentRule:
    name: str
    rule: str  # fill, single, round_robin, or the number of slots on each node.
    queues: frozenset[str] = frozenset()  # Empty is all of them.


@dataclass(frozen=True)
class ResourceRule:
    """A count or a size is used up by jobs; a text or a flag is only matched."""

    kind: str
    total: int | None = None  # For the whole cluster. None if each node has its own.

    @property
    def is_consumed(self) -> bool:
        return self.kind in ("count", "size")

    def amount(self, text: str) -> int:
        if self.kind == "size":
            return units.parse_size(text)
        return 1 if text.lower() == "true" else units.parse_count(text, 0, BOUNDLESS)

    def attribute(self, text: str) -> str:
        if self.kind == "flag":
            return str(text.lower() in ("true", "t", "yes", "y", "1"))
        return text.lower()


@dataclass(frozen=True, eq=False)
class Cluster:
    hosts: tuple[Host, ...]
    queues: Mapping[str, QueueRule]
    environments: tuple[EnvironmentRule, ...] = ()
    resources: Mapping[str, ResourceRule] = field(default_factory=dict)

    def describe(self, amounts: Amounts) -> str:
        """Such as '4 cores and 8 GB of memory'."""
        parts = []
        for name, amount in amounts.items():
            if name in (CPUS, GPUS):
                parts.append(units.counted(amount, "core" if name == CPUS else "GPU"))
            elif name == MEM or self.resources[name].kind == "size":
                parts.append(f"{units.size_text(amount)} of {'memory' if name == MEM else name}")
            else:
                parts.append(f"{amount:,} of {name}")
        return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))
