"""The cluster as the planner sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from statistics import median_low
from typing import Any, NamedTuple

from scheduling.core import units

# Amounts are keyed by these, and by the names of a site's own resources.
CPUS, MEM, GPUS, SCRATCH = "cpus", "mem", "gpus", "scratch"
UNLIMITED = 2**62
Amounts = Mapping[str, int]
Vector = tuple[int, ...]  # The same, in the order of `Cluster.dimensions`.
WEEK = 7 * 86400
INFINITE_SECONDS = 10**10  # The seconds that a job with no walltime is taken to run.


class Owner(NamedTuple):
    user: str
    project: str


@dataclass(frozen=True, eq=False)
class Host:
    id: int
    name: str
    capacity: Amounts
    hostname: str = ""
    arch: str = ""  # Empty until the node has been reached.
    features: frozenset[str] = frozenset()
    attributes: Mapping[str, str] = field(default_factory=dict)
    swap_bytes: int = UNLIMITED
    jobs_per_core: int = 1  # `capacity` counts each core that many times.
    facts: Mapping[str, Any] = field(default_factory=dict)  # More for requirements to test.
    harvested: bool = False

    @cached_property
    def cores(self) -> int:
        return self.capacity[CPUS] // self.jobs_per_core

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
    priority: int = 0
    spread: bool = False  # To the least loaded node, in place of the fullest.
    urgent: bool = False
    preemption: str = ""  # How its jobs give way: suspend, requeue or cancel.
    grace_seconds: int = 0
    min_walltime_seconds: int = 0


@dataclass(frozen=True, eq=False)
class LimitRule:
    """A cap on the jobs that match, all together or for each user or project."""

    name: str
    queue: str = ""
    project: str = ""
    user: str = ""
    per: str = ""
    jobs: int = UNLIMITED
    cores: int = UNLIMITED
    gpus: int = UNLIMITED
    queued_jobs: int = UNLIMITED
    queued_tasks: int = UNLIMITED
    of_member: bool = False  # A lead's cap, for one user in one project.
    core_seconds: int = UNLIMITED  # Of such a cap: in the current allocation period.

    @property
    def noun(self) -> str:
        return "lead's cap" if self.of_member else "limit"


class Scope(NamedTuple):
    """The jobs that count together against a limit."""

    rule: LimitRule
    user: str
    project: str

    def __str__(self) -> str:
        parts = {"for the user": self.user, "in the project": self.project}
        parts["in the queue"] = self.rule.queue
        return (
            " ".join(f"{words} {name}" for words, name in parts.items() if name) or "at this site"
        )


@dataclass(frozen=True, eq=False)
class AdvanceReservation:
    """A reservation: the same amounts of the same hosts, at each of its times."""

    name: str
    times: tuple[tuple[int, int], ...]
    parts: Mapping[int, Amounts]
    payer: Owner | None = None  # Of a lead's. It counts against their limits in `queue`.
    queue: str = ""

    @cached_property
    def cores(self) -> int:
        return sum(part.get(CPUS, 0) for part in self.parts.values())

    @cached_property
    def gpus(self) -> int:
        return sum(part.get(GPUS, 0) for part in self.parts.values())

    @cached_property
    def longest_seconds(self) -> int:
        return max(end - start for start, end in self.times)

    def current(self, now: int) -> tuple[int, int] | None:
        """The time that is on, or else the next."""
        return next((time for time in self.times if time[1] > now), None)


@dataclass(frozen=True)
class Policy:
    """A job's priority is points for its fair share, its age and its queue."""

    backfill_depth: int = 5
    fair_share_points: int = 3500  # For a factor of 1.
    age_points: int = 1000  # For each week, with no ceiling, so that no job starves.

    def seconds(self, points: float) -> float:
        """The wait that is worth that many points."""
        return points * WEEK / self.age_points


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
        return 1 if text.lower() == "true" else units.parse_count(text, 0, UNLIMITED)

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
    limits: tuple[LimitRule, ...] = ()
    reservations: Mapping[str, AdvanceReservation] = field(default_factory=dict)
    policy: Policy = Policy()
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        return (CPUS, MEM, GPUS, *(name for name, r in self.resources.items() if r.is_consumed))

    @cached_property
    def pools(self) -> dict[str, int]:
        return {name: r.total for name, r in self.resources.items() if r.total is not None}

    def vector(self, amounts: Amounts) -> Vector:
        return tuple(amounts.get(name, 0) for name in self.dimensions)

    def amounts(self, vector: Vector) -> dict[str, int]:
        return {
            name: amount for name, amount in zip(self.dimensions, vector, strict=True) if amount
        }

    def size(self, amounts: Amounts) -> Vector:
        """A host's capacity. What the whole cluster shares does not limit it."""
        return self.vector({**amounts, **dict.fromkeys(self.pools, UNLIMITED)})

    @cached_property
    def sizes(self) -> dict[int, Vector]:
        return {host.id: self.size(host.capacity) for host in self.hosts}

    @cached_property
    def scarcity(self) -> dict[int, int]:
        """For each host, how much it should be spared for the jobs that can run nowhere else.

        Hosts with GPUs rank highest, then those with a counted resource that others lack, then
        those with over twice the usual memory for each core. Empty if all hosts rank alike.
        """
        if not self.hosts:
            return {}
        per_core = {host.id: host.capacity[MEM] / host.capacity[CPUS] for host in self.hosts}
        usual = median_low(per_core.values())
        own = [name for name in self.dimensions[3:] if name != SCRATCH and name not in self.pools]
        rare = [name for name in own if not all(host.capacity.get(name) for host in self.hosts)]
        ranks = {
            host.id: 4 * bool(host.capacity.get(GPUS))
            + 2 * any(map(host.capacity.get, rare))
            + (per_core[host.id] > 2 * usual)
            for host in self.hosts
        }
        return ranks if len(set(ranks.values())) > 1 else {}

    @cached_property
    def scarcity_ranks(self) -> list[int]:
        return sorted(set(self.scarcity.values())) or [0]

    @cached_property
    def paid_reservations(self) -> dict[str, AdvanceReservation]:
        return {
            name: advance_reservation
            for name, advance_reservation in self.reservations.items()
            if advance_reservation.payer
        }

    def is_prepaid(self, project: str, reservation: str) -> bool:
        """Whether the job is in a reservation for which its own project has hours set aside."""
        advance_reservation = self.paid_reservations.get(reservation)
        return bool(
            advance_reservation
            and advance_reservation.payer
            and advance_reservation.payer.project == project
        )

    def scopes(self, owner: Owner, queue: str) -> list[Scope]:
        """Remembered, since a site may have a cap for each of its members."""
        if (found := self._known_scopes.get(key := (owner, queue))) is None:
            found = self._known_scopes[key] = self._scopes(owner, queue)
        return found

    @cached_property
    def _known_scopes(self) -> dict[tuple[Owner, str], list[Scope]]:
        return {}

    def _scopes(self, owner: Owner, queue: str) -> list[Scope]:
        return [
            Scope(
                rule,
                owner.user if rule.per == "user" else rule.user,
                owner.project if rule.per == "project" else rule.project,
            )
            for rule in self.limits
            if rule.queue in ("", queue)
            and rule.project in ("", owner.project)
            and rule.user in ("", owner.user)
        ]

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
