"""The cluster's nodes, queues, limits and reservations, as the planner's plain data.

config/cluster_config.py builds these from the database.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from operator import itemgetter
from statistics import median_low
from typing import Any, NamedTuple

from scheduling.core import gpu_types, units
from scheduling.core.charging import CORES_ALONE, Billing
from scheduling.core.limit_types import NO_AMOUNTS, NODES, LimitType, NamedAmounts
from scheduling.planner.host_index import HostIndex

# `Amounts` are keyed by these names, and by the names of a site's own resources.
CPUS, MEM, GPUS, SCRATCH = "cpus", "mem", "gpus", "scratch"
Amounts = Mapping[str, int]
# A `Vector` has the same amounts in the order of `Cluster.dimensions`, which is faster to compare.
Vector = tuple[int, ...]
CPU_DIM, MEM_DIM, GPU_DIM, FIRST_CUSTOM_DIM = range(4)

UNLIMITED = 2**62
WEEK = 7 * 86400
INFINITE_SECONDS = 10**10  # How long a job with no walltime is taken to run.
MAX_CACHE_ENTRIES = 20_000
MAX_WEIGHT_LEVELS = 32  # Placement may try each, so with more weights, neighbours count as equal.
# The settings on which `Cluster.cache` depends, and the other values that depend on no more.
_MATCHED_SETTINGS = {"hosts", "queues", "qos", "environments", "resources"}
_DERIVED_FROM_HOSTS = (
    *("index", "sizes", "scarcity", "scarcity_ranks", "kinds_by_size"),
    *("mixed_gpus", "dimensions", "gpu_dimensions"),
)


class Owner(NamedTuple):
    """The user who submitted a job, and the project that pays for it."""

    user: str
    project: str


@dataclass(frozen=True, eq=False)
class Host:
    """A compute node."""

    id: int
    name: str
    capacity: Amounts
    hostname: str = ""
    arch: str = ""  # Empty until the node has been reached.
    features: frozenset[str] = frozenset()
    attributes: Mapping[str, str] = field(default_factory=dict)
    swap_bytes: int = UNLIMITED
    jobs_per_core: int = 1  # `capacity` counts each core that many times.
    weight: int = 1  # The lower, the sooner it is used.
    facts: Mapping[str, Any] = field(default_factory=dict)  # More for requirements to test.
    harvested: bool = False  # It is someone's workstation.
    # Its sockets, the cores of each and their threads. None until the node has been reached.
    topology: tuple[int, int, int] | None = None
    threads_per_cpu: int = 1  # What a job gets with each of the cores in `capacity`.
    gpu_types: Mapping[str, int] = field(default_factory=dict)  # Empty if they have no types.

    @cached_property
    def has_mixed_gpus(self) -> bool:
        """Whether it has GPUs of several types, each of which is then in `capacity` too."""
        return len(self.gpu_types) > 1

    @cached_property
    def gpu_labels(self) -> tuple[str, ...]:
        """The names by which a job may ask for any of its GPUs, as if by their type."""
        values = filter(None, map(self.attributes.get, gpu_types.RESOURCE_NAMES))
        return tuple(sorted({*self.features, *values})) if self.capacity.get(GPUS) else ()

    @cached_property
    def kind(self) -> str:
        """Nodes that agree in this, in their size and in what is free can take the same jobs."""
        cores = self.cores, self.topology, self.threads_per_cpu
        return repr((cores, self.gpu_types, self.gpu_labels))

    @cached_property
    def cores(self) -> int:
        """The real cores, which are the most that one job can have here."""
        return self.capacity[CPUS] // self.jobs_per_core

    def is_called(self, pattern: str) -> bool:
        """Match the node's name in Fairway or its own host name, with or without a domain."""
        pattern = pattern.lower()
        name = self.name.lower()
        hostname = self.hostname.lower() or name
        return (
            pattern.partition(".")[0] == name
            or fnmatchcase(name, pattern)
            or fnmatchcase(hostname, pattern)
        )


@dataclass(frozen=True)
class QueueRule:
    """The settings of a queue that affect planning."""

    name: str
    hosts: frozenset[int] | None = None  # None means all nodes.
    started: bool = True
    priority: int = 0
    spread: bool = False  # Prefer the least loaded node to the fullest.
    tier: int = 0  # Its jobs go before those of lower tiers, and preempt them.
    preemption: str = ""  # How its jobs are preempted: suspend, requeue, cancel, or never.
    grace_seconds: int = 0
    min_walltime_seconds: int = 0
    billing: Billing | None = None  # None means the site's.

    def preempt_mode(self, *, is_rerunnable: bool, is_in_reservation: bool) -> str:
        """Return how one of the queue's jobs would be preempted, or "" if it never is."""
        if is_in_reservation:
            return ""
        if self.preemption == "requeue" and not is_rerunnable:
            return "cancel"
        return self.preemption


@dataclass(frozen=True)
class QosRule:
    """The settings of a QOS that affect planning. None leaves one as the job's queue has it."""

    name: str
    priority: int = 0
    charge_factor: float = 1
    tier: int | None = None
    preemption: str | None = None
    grace_seconds: int | None = None


NO_QOS = QosRule("")


@dataclass(frozen=True, eq=False)
class LimitRule:
    """A limit on the jobs that match its queue, QOS, project and user. An empty one matches all."""

    name: str
    queue: str = ""
    project: str = ""
    user: str = ""
    per: str = ""  # "user" or "project" to count each one's jobs apart, or "job" to count each job.
    caps: Mapping[LimitType, int] = field(default_factory=dict)
    of_member: bool = False  # It is a lead's cap, for one user in one project.
    core_seconds: int = UNLIMITED  # What such a member may spend in an allocation period.
    qos: str = ""

    @property
    def noun(self) -> str:
        return "lead's cap" if self.of_member else "limit"

    @cached_property
    def running_caps(self) -> list[tuple[LimitType, int]]:
        """The caps on what running jobs hold, as opposed to those on queued jobs."""
        return [(each, cap) for each, cap in self.caps.items() if each.resource]


class Scope(NamedTuple):
    """The jobs that count together against a limit."""

    rule: LimitRule
    user: str
    project: str

    def __str__(self) -> str:
        parts = {
            "for the user": self.user,
            "in the project": self.project,
            "in the queue": self.rule.queue,
            "with the QOS": self.rule.qos,
        }
        text = " ".join(f"{words} {name}" for words, name in parts.items() if name)
        if self.rule.per == "job":
            return f"for each job {text}".rstrip()
        return text or "at this site"

    def describe_cap(self, limit_type: LimitType) -> str:
        """Return a phrase such as 'the limit of 8 cores in the queue short'."""
        cap = limit_type.describe(self.rule.caps[limit_type])
        return f"the {self.rule.noun} of {cap} {self}"


class Occurrence(NamedTuple):
    """One of the periods for which a reservation holds its resources."""

    start: int
    end: int


@dataclass(frozen=True, eq=False)
class AdvanceReservation:
    """A reservation, which holds the same amounts of the same nodes in each of its periods."""

    name: str
    times: tuple[tuple[int, int], ...]
    parts: Mapping[int, Amounts]  # By node.
    payer: Owner | None = None  # A lead's reservation counts against their limits in `queue`.
    queue: str = ""

    @cached_property
    def total(self) -> dict[str, int]:
        """The cores, memory and GPUs that it holds on all of its nodes."""
        parts = self.parts.values()
        return {name: sum(part.get(name, 0) for part in parts) for name in (CPUS, MEM, GPUS)}

    @cached_property
    def longest_seconds(self) -> int:
        return max(end - start for start, end in self.times)

    def current(self, now: int) -> Occurrence | None:
        """Return the occurrence that is under way, or else the next."""
        position = bisect_right(self.times, now, key=itemgetter(1))
        return Occurrence(*self.times[position]) if position < len(self.times) else None


@dataclass(frozen=True)
class Policy:
    """The site's backfill depth and billing, and the weights of the formula in priority.py."""

    backfill_depth: int = 5
    fair_share_points: int = 3500  # For a fair-share factor of 1.
    age_points: int = 1000  # For each week of waiting.
    max_age_seconds: int = (
        0  # A longer wait gains no more. 0 is no ceiling, so that no job starves.
    )
    points_per_core: float = 0
    half_life_seconds: int = WEEK  # After this long, past use counts half. With 0 it never decays.
    billing: Billing = CORES_ALONE


@dataclass(frozen=True)
class EnvironmentRule:
    """A parallel environment of Grid Engine, which says how a job's slots are spread."""

    name: str
    rule: str  # fill, single, round_robin, or the number of slots on each node.
    queues: frozenset[str] = frozenset()  # Empty means all queues.


@dataclass(frozen=True)
class ResourceRule:
    """One of a site's own resources. Jobs use up a count or a size, and match a text or a flag."""

    kind: str
    total: int | None = None  # For the whole cluster. None if each node has its own.

    @property
    def is_consumed(self) -> bool:
        return self.kind in ("count", "size")

    def amount(self, text: str) -> int:
        """Parse the value of a count or a size. Raises ValueError."""
        if self.kind == "size":
            return units.parse_size(text)
        return 1 if text.lower() == "true" else units.parse_count(text, 0, UNLIMITED)

    def attribute(self, text: str) -> str:
        """Normalise the value of a text or a flag, so that it can be compared."""
        if self.kind == "flag":
            return str(text.lower() in ("true", "t", "yes", "y", "1"))
        return text.lower()


@dataclass
class Effort:
    """A running count of the nodes that planning has examined, by which a pass bounds its work."""

    nodes: int = 0


@dataclass(frozen=True, eq=False)
class Cluster:
    """All the settings that planning needs. A change of settings makes a new one."""

    hosts: tuple[Host, ...]
    queues: Mapping[str, QueueRule]
    environments: tuple[EnvironmentRule, ...] = ()
    resources: Mapping[str, ResourceRule] = field(default_factory=dict)
    limits: tuple[LimitRule, ...] = ()
    reservations: Mapping[str, AdvanceReservation] = field(default_factory=dict)
    policy: Policy = Policy()
    qos: Mapping[str, QosRule] = field(default_factory=dict)
    # Results such as the nodes that suit a request. They outlive a change of limits, reservations
    # or policy, so one that depends on a reservation has that in its key.
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    effort: Effort = field(default_factory=Effort, init=False, repr=False)

    def revised(self, **settings: Any) -> "Cluster":
        """Return a cluster with these settings, which keeps what was derived from the others.

        A setting that is equal to the present one stays the same object, and if all are, so does
        the cluster. Whether a part has changed can thus be told by identity.
        """
        changed = {
            name: value
            for name, value in settings.items()
            if value is not getattr(self, name) and value != getattr(self, name)
        }
        if not changed:
            return self
        other = replace(self, **changed)
        kept: list[str] = []
        if not changed.keys() & _MATCHED_SETTINGS:
            kept.append("cache")
        if not changed.keys() & {"hosts", "resources"}:
            kept += _DERIVED_FROM_HOSTS
        if "limits" not in changed:
            kept += ("_scope_cache", "_limits_by_user", "limited_names")
        vars(other).update({name: vars(self)[name] for name in kept if name in vars(self)})
        return other

    def trim_cache(self) -> None:
        """Empty the cache if it has grown large. Call this before adding to it."""
        if len(self.cache) > MAX_CACHE_ENTRIES:
            self.cache.clear()

    @cached_property
    def dimensions(self) -> tuple[str, ...]:
        """The resource that each position of a `Vector` stands for."""
        own = (name for name, rule in self.resources.items() if rule.is_consumed)
        types = sorted({name for counts in self.mixed_gpus.values() for name in counts})
        return (CPUS, MEM, GPUS, *own, *(gpu_types.PREFIX + name for name in types))

    @cached_property
    def mixed_gpus(self) -> dict[int, Mapping[str, int]]:
        """The GPUs by type of each node that has several types. See gpu_choice.py."""
        return {host.id: host.gpu_types for host in self.hosts if host.has_mixed_gpus}

    @cached_property
    def gpu_dimensions(self) -> dict[str, int]:
        """The position in a `Vector` of each type that such a node has."""
        return gpu_types.by_type({name: n for n, name in enumerate(self.dimensions)})

    @cached_property
    def pools(self) -> dict[str, int]:
        """The totals of the resources that the whole cluster shares, such as licences."""
        return {name: r.total for name, r in self.resources.items() if r.total is not None}

    def vector(self, amounts: Amounts) -> Vector:
        return tuple(amounts.get(name, 0) for name in self.dimensions)

    def amounts(self, vector: Vector) -> dict[str, int]:
        named = zip(self.dimensions, vector, strict=True)
        return {name: amount for name, amount in named if amount}

    def size(self, amounts: Amounts) -> Vector:
        """Return a node's capacity. Pools are counted apart, so a node does not limit them."""
        return self.vector({**amounts, **dict.fromkeys(self.pools, UNLIMITED)})

    @cached_property
    def sizes(self) -> dict[int, Vector]:
        return {host.id: self.size(host.capacity) for host in self.hosts}

    @cached_property
    def index(self) -> HostIndex:
        return HostIndex(self.hosts)

    @cached_property
    def kinds_by_size(self) -> list[tuple[Host, Vector]]:
        """One node of each size, with that size."""
        kinds = {(self.sizes[host.id], host.kind): host for host in self.hosts}
        return [(host, size) for (size, _), host in kinds.items()]

    @cached_property
    def scarcity(self) -> dict[int, int]:
        """For each node, how strongly it is kept free for the jobs that can run nowhere else.

        The site's weights decide first. Among equals, nodes with GPUs rank highest, then those with
        a counted resource that others lack, then those with over twice the usual memory for each
        core. It is empty if all nodes rank alike.
        """
        if not self.hosts:
            return {}
        mem_per_core = {host.id: host.capacity[MEM] / host.capacity[CPUS] for host in self.hosts}
        usual = median_low(mem_per_core.values())
        rare = [
            name
            for name in self.dimensions[FIRST_CUSTOM_DIM:]
            if name != SCRATCH and name not in self.pools
            if not all(host.capacity.get(name) for host in self.hosts)
        ]

        weights = sorted({host.weight for host in self.hosts})
        levels = min(len(weights), MAX_WEIGHT_LEVELS)
        level_of = {weight: n * levels // len(weights) for n, weight in enumerate(weights)}

        def rank(host: Host) -> int:
            for_gpus = 4 if host.capacity.get(GPUS) else 0
            for_rare = 2 if any(map(host.capacity.get, rare)) else 0
            for_memory = 1 if mem_per_core[host.id] > 2 * usual else 0
            return 8 * level_of[host.weight] + for_gpus + for_rare + for_memory

        ranks = {host.id: rank(host) for host in self.hosts}
        return ranks if len(set(ranks.values())) > 1 else {}

    @cached_property
    def scarcity_ranks(self) -> list[int]:
        return sorted(set(self.scarcity.values())) or [0]

    @cached_property
    def paid_reservations(self) -> dict[str, AdvanceReservation]:
        """The reservations that leads have made. An admin's is free."""
        return {name: each for name, each in self.reservations.items() if each.payer}

    @cached_property
    def reservation_times(self) -> tuple[list[int], list[int]]:
        """The starts of all the reservations' occurrences in order, and likewise their ends."""
        periods = [period for each in self.reservations.values() for period in each.times]
        return sorted(start for start, _ in periods), sorted(end for _, end in periods)

    def paid_reservations_under(self, scope: Scope) -> dict[str, AdvanceReservation]:
        """Return the leads' reservations that count against a limit."""
        return self._paid_reservations_by_scope.get(scope, {})

    @cached_property
    def _paid_reservations_by_scope(self) -> dict[Scope, dict[str, AdvanceReservation]]:
        by_scope: defaultdict[Scope, dict[str, AdvanceReservation]] = defaultdict(dict)
        for name, reservation in self.paid_reservations.items():
            assert reservation.payer
            for scope in self.scopes(reservation.payer, reservation.queue):
                if scope.rule.per != "job":
                    by_scope[scope][name] = reservation
        return by_scope

    def is_prepaid(self, project: str, reservation: str) -> bool:
        """Tell whether a job runs in a reservation that its own project is paying for."""
        paid = self.paid_reservations.get(reservation)
        return bool(paid and paid.payer and paid.payer.project == project)

    def charge_factor(self, qos: str) -> float:
        return self.qos.get(qos, NO_QOS).charge_factor

    def queue_rule(self, queue: str, qos: str) -> QueueRule:
        """Return a queue's rule, with the preemption that applies to its jobs with that QOS."""
        rule = self._queue_rules.get((queue, qos))
        if rule is None:
            rule, own = self.queues.get(queue) or QueueRule(queue), self.qos.get(qos, NO_QOS)
            settings = {
                name: getattr(own, name) for name in ("tier", "preemption", "grace_seconds")
            }
            rule = replace(rule, **{name: v for name, v in settings.items() if v is not None})
            self._queue_rules[queue, qos] = rule
        return rule

    @cached_property
    def _queue_rules(self) -> dict[tuple[str, str], QueueRule]:
        return {}

    @cached_property
    def longest_grace_seconds(self) -> int:
        rules: list[QueueRule | QosRule] = [*self.queues.values(), *self.qos.values()]
        return max((rule.grace_seconds or 0 for rule in rules), default=0)

    @cached_property
    def has_preemption(self) -> bool:
        rules: list[QueueRule | QosRule] = [*self.queues.values(), *self.qos.values()]
        return any(rule.preemption for rule in rules)

    @cached_property
    def limited_names(self) -> frozenset[str]:
        """The keys of `LimitUsage.named` that some limit caps."""
        return frozenset(each.resource for r in self.limits for each in r.caps if each.is_named)

    def limited_amounts(self, parts: Iterable[tuple[int, Vector]]) -> NamedAmounts:
        """Return how much of `limited_names` a job has, given what it holds on each node."""
        if not self.limited_names:
            return NO_AMOUNTS
        total: Counter[str] = Counter()
        for host_id, vector in parts:
            total[NODES.resource] += 1
            # An exclusive job has all of a resource whose amount the node does not state.
            total.update({k: n for k, n in self.amounts(vector).items() if n < UNLIMITED // 2})
            host = self.index.by_id.get(host_id)
            if host and len(host.gpu_types) == 1:
                [kind] = host.gpu_types
                total[gpu_types.PREFIX + kind] += vector[GPU_DIM]
        return NamedAmounts({name: total[name] for name in self.limited_names if total[name]})

    def scopes(self, owner: Owner, queue: str, qos: str = "") -> list[Scope]:
        """Return the limits that a job counts against. A site may have one for each member."""
        scopes = self._scope_cache.get((owner, queue, qos))
        if scopes is None:
            scopes = self._scope_cache[owner, queue, qos] = self._find_scopes(owner, queue, qos)
        return scopes

    @cached_property
    def _scope_cache(self) -> dict[tuple[Owner, str, str], list[Scope]]:
        return {}

    @cached_property
    def _limits_by_user(self) -> dict[str, list[int]]:
        """The positions in `limits` of those that name each user. The rest are under ""."""
        positions = defaultdict(list)
        for position, rule in enumerate(self.limits):
            positions[rule.user].append(position)
        return dict(positions)

    def _find_scopes(self, owner: Owner, queue: str, qos: str) -> list[Scope]:
        by_user = self._limits_by_user
        positions = sorted({*by_user.get("", ()), *by_user.get(owner.user, ())})
        return [
            Scope(
                rule,
                owner.user if rule.per == "user" else rule.user,
                owner.project if rule.per == "project" else rule.project,
            )
            for rule in (self.limits[position] for position in positions)
            if rule.qos in ("", qos)
            if rule.queue in ("", queue) and rule.project in ("", owner.project)
        ]

    def describe(self, amounts: Amounts) -> str:
        """Return a phrase such as '4 cores and 8 GB of memory'."""
        parts = []
        typed = sum(gpu_types.by_type(amounts).values())
        for name, amount in amounts.items():
            if name.startswith(gpu_types.PREFIX):
                parts.append(units.format_count(amount, f"{name[len(gpu_types.PREFIX) :]} GPU"))
            elif name == GPUS and typed:
                parts += [units.format_count(amount - typed, "GPU")] if amount > typed else []
            elif name in (CPUS, GPUS):
                parts.append(units.format_count(amount, "core" if name == CPUS else "GPU"))
            elif name == MEM or self.resources[name].kind == "size":
                parts.append(f"{units.format_size(amount)} of {'memory' if name == MEM else name}")
            else:
                parts.append(f"{amount:,} of {name}")
        if len(parts) < 2:
            return "".join(parts)
        return f"{', '.join(parts[:-1])} and {parts[-1]}"
