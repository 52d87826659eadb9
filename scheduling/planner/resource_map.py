"""What is running, as timelines and as counts against limits."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Iterator
from operator import add, neg
from typing import NamedTuple

from scheduling.planner.cluster import (
    INFINITE_SECONDS,
    UNLIMITED,
    Cluster,
    Host,
    Owner,
    Scope,
    Vector,
)
from scheduling.planner.timeline import Event, Timeline, booking

POOL = -1  # The host that stands for what the whole cluster shares, such as licences.
OPEN_ENDED_SECONDS = 86400  # What is set aside of an allocation for a job with no walltime.
Use = tuple[int, int, int]  # Jobs, cores, GPUs; or, for a project or member, 0 and their seconds.
# A limit's scope, the part of it that is in a reservation, a member, or a project's name.
Counted = Scope | tuple[Scope, str] | Owner | str


class RunningJob(NamedTuple):
    key: Hashable
    job: int
    owner: Owner
    queue: str
    parts: tuple[tuple[int, Vector], ...]  # By host.
    cores: int
    seconds: int  # Its walltime.
    started: int
    end: int
    reservation: str = ""
    preempt_mode: str = ""  # How it can be preempted: suspend, requeue or cancel.
    stop_at: int | None = None  # When it will be, if that has been decided.
    seconds_left: int | None = None  # Set while it is suspended for another job.
    charged: int = 0  # Of its seconds, those that are in the ledger already.

    @property
    def gpus(self) -> int:
        return sum(amounts[2] for _, amounts in self.parts)

    def effect(self, amounts: Vector) -> tuple[Vector, list[Event]]:
        """What it holds now of one of its parts, and when it gives that back."""
        if self.seconds_left is None and (self.stop_at is None or self.stop_at >= self.end):
            return amounts, [(self.end, False, amounts)]
        kept = (0, *amounts[1:])  # A suspended job gives up only its cores.
        for_good = (self.started + INFINITE_SECONDS, False, kept)
        if self.stop_at is None or self.seconds_left is not None:
            return kept, [for_good]
        if self.preempt_mode != "suspend":
            return amounts, [(self.stop_at, False, amounts)]
        return amounts, [(self.stop_at, False, (amounts[0], *[0] * len(kept[1:]))), for_good]


def reserved_charge(cores: int, gpus: int, seconds: int, charged: int = 0) -> Use:
    """For a walltime of `seconds`, of which some may have been charged."""
    seconds = OPEN_ENDED_SECONDS if seconds >= INFINITE_SECONDS else max(seconds - charged, 0)
    return 0, cores * seconds, gpus * seconds


class ResourceMap:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.runs: dict[Hashable, RunningJob] = {}
        self.on_host: defaultdict[int, set[Hashable]] = defaultdict(set)
        self.paused: set[Hashable] = set()
        self.use: dict[Counted, Use] = {}
        # The whole cluster's timelines are under "", and each reservation has its own.
        self.spaces: dict[str, dict[int, Timeline]] = {}
        reserved: defaultdict[int, list[Event]] = defaultdict(list)
        hosts = {host.id: host for host in cluster.hosts}
        for name, advance_reservation in cluster.reservations.items():
            edges = [0, *(edge for time in advance_reservation.times for edge in time), UNLIMITED]
            gaps = list(zip(edges[::2], edges[1::2], strict=True))
            self.spaces[name] = {}
            for host_id in advance_reservation.parts.keys() & hosts.keys():
                amounts = cluster.vector(advance_reservation.parts[host_id])
                for place in (host_id, POOL) if cluster.pools else (host_id,):
                    reserved[place] += (
                        e for time in advance_reservation.times for e in booking(*time, amounts)
                    )
                closed = (event for gap in gaps for event in booking(*gap, amounts))
                size = cluster.size(advance_reservation.parts[host_id])
                self.spaces[name][host_id] = Timeline.idle(hosts[host_id], size, closed)
        self.spaces[""] = {
            n: Timeline.idle(h, cluster.sizes[n], reserved[n]) for n, h in hosts.items()
        }
        self.open = set(hosts)  # Those with a free core.
        if cluster.pools:
            size = tuple(cluster.pools.get(name, UNLIMITED) for name in cluster.dimensions)
            self.spaces[""][POOL] = Timeline.idle(Host(POOL, "", {}), size, reserved[POOL])

    def draft(self) -> "ResourceMap":
        """A copy to plan on with `book` and `count`. It shares the index of runs with this one."""
        other = copy.copy(self)
        other.spaces = {name: lines.copy() for name, lines in self.spaces.items()}
        other.open, other.use = self.open.copy(), self.use.copy()
        return other

    def frozen(self) -> "ResourceMap":
        """A copy that no later change to this one reaches."""
        other = self.draft()
        other.runs, other.paused = self.runs.copy(), self.paused.copy()
        other.on_host = defaultdict(set, {host: keys.copy() for host, keys in self.on_host.items()})
        return other

    def put(self, run: RunningJob) -> None:
        self.remove(run.key)
        self.runs[run.key] = run
        for host, _ in run.parts:
            self.on_host[host].add(run.key)
        if run.seconds_left is not None:
            self.paused.add(run.key)
        self.book(run)
        self.count(run)

    def remove(self, key: Hashable) -> None:
        if run := self.runs.pop(key, None):
            for host, _ in run.parts:
                self.on_host[host].discard(key)
            self.paused.discard(key)
            self.book(run, undo=True)
            self.count(run, undo=True)

    def count(self, run: RunningJob, *, undo: bool = False) -> None:
        gpus = run.gpus
        aside = reserved_charge(run.cores, gpus, run.seconds, run.charged)
        uses: list[tuple[Counted, Use]] = []
        if not self.cluster.is_prepaid(run.owner.project, run.reservation):
            uses.append((run.owner.project, aside))
        for scope in self.cluster.scopes(run.owner, run.queue):
            uses.append((scope, (1, run.cores, gpus)))
            if run.reservation:
                uses.append(((scope, run.reservation), (1, run.cores, gpus)))
            if scope.rule.of_member:
                uses.append((run.owner, aside))
        for key, use in uses:
            jobs, cores, cards = map(
                add, self.use.get(key, (0, 0, 0)), map(neg, use) if undo else use
            )
            self.use[key] = jobs, cores, cards

    def book(self, run: RunningJob, *, undo: bool = False) -> None:
        for space, host, held, events in self._entries(run):
            if line := self.spaces[space].get(host):
                line = self.spaces[space][host] = (line.minus if undo else line.plus)(held, events)
                if not space and host != POOL:
                    (self.open.add if line.free[0] > 0 else self.open.discard)(host)

    def _entries(self, run: RunningJob) -> Iterator[tuple[str, int, Vector, list[Event]]]:
        advance_reservation = self.cluster.reservations.get(run.reservation)
        for host, amounts in run.parts:
            held, events = run.effect(amounts)
            if advance_reservation:
                yield run.reservation, host, held, events
                # What it holds comes out of its reservation, and must not count twice.
                if (time := advance_reservation.current(run.started)) and time[
                    0
                ] <= run.started < run.end:
                    back = (min(time[1], run.end), True, tuple(map(neg, amounts)))
                    events = [*events, (time[0], False, amounts), back]
            yield "", host, held, events
            if self.cluster.pools and any(amounts[3:]):
                yield "", POOL, held, events
