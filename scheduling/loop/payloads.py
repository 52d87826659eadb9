"""Getting jobs' payloads, which are their scripts, arguments and variables, to the nodes.

A small payload goes in each launch request. A large one is only named there, and an agent that
lacks it sends `fetch`. It is then loaded and sent once, for all of that node's attempts.

A link carries one such transfer at a time, so another job's launch request waits behind one payload
at most. Few links carry one at once, which bounds the loop's memory. An agent repeats its fetches
after each `welcome`, so nothing here has to outlive a connection.
"""

from typing import NamedTuple

from django.db.models import QuerySet
from django.db.models.functions import Length
from django.db.models.lookups import LessThanOrEqual

from nodes.agent.protocol import Message
from nodes.agent.state import payloads
from scheduling import planner_input
from scheduling.core.units import KB
from scheduling.db.prepared_queries import prepared
from scheduling.execution import launch_requests
from scheduling.loop import job_errors
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeConnection, NodeManager
from scheduling.models import Attempt, Payload
from scheduling.planner.errors import JobError, handling

MAX_SMALL_BYTES = 64 * KB  # For the script, and for the rest of a payload.
MAX_CACHED_ARRAYS = 64
MAX_TRANSFERS = 8


@prepared
def _load_if_small(job_ids: list[int]) -> QuerySet[Payload]:
    return Payload.objects.filter(
        LessThanOrEqual(Length("script"), MAX_SMALL_BYTES),
        LessThanOrEqual(Length("launch_json"), MAX_SMALL_BYTES),
        job__in=job_ids,
    )


class SmallPayloads:
    """Loads the payloads that go in launch requests, and caches those of arrays."""

    def __init__(self, active_jobs: ActiveJobs) -> None:
        self._jobs = active_jobs.jobs
        self._cache: dict[int, Payload | None] = {}  # By job id, with the last used at the end.

    def load(self, job_ids: set[int]) -> dict[int, Payload | None]:
        """Return each job's payload, or None for a large one, which is not read."""
        cached = {job_id: self._cache.pop(job_id) for job_id in job_ids & self._cache.keys()}
        loaded = {payload.pk: payload for payload in _load_if_small([*job_ids - cached.keys()])}
        found = {**dict.fromkeys(job_ids), **cached, **loaded}
        self._cache |= {job_id: found[job_id] for job_id in job_ids if self._jobs[job_id].array}
        recent = [*self._cache][-MAX_CACHED_ARRAYS:]
        self._cache = {job_id: self._cache[job_id] for job_id in recent if job_id in self._jobs}
        return found

    def forget(self, job_id: int) -> None:
        self._cache.pop(job_id, None)


class _Fetch(NamedTuple):
    """An agent's request for a payload. It lapses with the connection on which it came."""

    node_id: int
    key: str
    connection: NodeConnection


class PayloadTransfers:
    """Answers the agents' fetches, taking the jobs' owners in rotation."""

    def __init__(self, active_jobs: ActiveJobs, node_manager: NodeManager) -> None:
        self.active_jobs = active_jobs
        self.node_manager = node_manager
        # By owner, with the next to be served first, and then by node id and key.
        self._waiting: dict[int, dict[tuple[int, str], _Fetch]] = {}
        self._in_transit: dict[int, _Fetch] = {}  # By node id.

    def on_fetch(self, node_id: int, key: str) -> None:
        """Queue a fetch, unless it is being answered or its job has finished."""
        self._drop_lapsed_transfers()
        fetch = _Fetch(node_id, key, self.node_manager.connections[node_id])
        is_in_transit = node_id in self._in_transit and self._in_transit[node_id].key == key
        job = self.active_jobs.jobs.get(launch_requests.job_id_in(key))
        if job and not is_in_transit:
            self._waiting.setdefault(job.owner_id, {})[node_id, key] = fetch

    def on_fetched(self, node_id: int) -> None:
        """Record that a node has received its payload, so that its link may carry another."""
        self._in_transit.pop(node_id, None)

    @property
    def can_send(self) -> bool:
        return self._next() is not None

    def send_next(self) -> dict[int, JobError]:
        """Answer one fetch, if a transfer may begin. Returns any errors, by attempt id."""
        if not (chosen := self._next()):
            return {}
        owner_id, fetch = chosen
        others = self._waiting.pop(owner_id)
        del others[fetch.node_id, fetch.key]
        if others:
            self._waiting[owner_id] = others
        # A node gets only the payloads of its own attempts.
        if not (attempts := self._is_current(fetch) and self._attempts_for(fetch)):
            return {}
        try:
            with handling(attempts[0].job_id):
                message = _payload_message(attempts[0], fetch)
        except JobError as error:
            if job_errors.is_outage(error.__cause__):
                raise
            return {attempt.pk: _error_of(attempt, error) for attempt in attempts}
        self.node_manager.send_to_node(fetch.node_id, message)
        self._in_transit[fetch.node_id] = fetch
        return {}

    def _next(self) -> tuple[int, _Fetch] | None:
        """Return the first fetch whose link is free, with its job's owner."""
        self._drop_lapsed_transfers()
        if len(self._in_transit) < MAX_TRANSFERS:
            for owner_id, fetches in self._waiting.items():
                for fetch in fetches.values():
                    if fetch.node_id not in self._in_transit:
                        return owner_id, fetch
        return None

    def _drop_lapsed_transfers(self) -> None:
        current = filter(self._is_current, self._in_transit.values())
        self._in_transit = {fetch.node_id: fetch for fetch in current}

    def _is_current(self, fetch: _Fetch) -> bool:
        connection = self.node_manager.connections.get(fetch.node_id)
        return connection is fetch.connection and bool(fetch.connection.incarnation)

    def _attempts_for(self, fetch: _Fetch) -> list[Attempt]:
        """Return the open attempts that need the payload on that node."""
        return [
            attempt
            for attempt in self.active_jobs.attempts_on_node(fetch.node_id)
            if launch_requests.payload_key(attempt, fetch.node_id) == fetch.key
        ]


def _error_of(attempt: Attempt, error: JobError) -> JobError:
    """Return a job's error as that of one of its attempts, so that this attempt is set aside."""
    own = JobError(attempt.job_id, planner_input.run_key(attempt))
    own.__cause__ = error.__cause__
    return own


def _payload_message(attempt: Attempt, fetch: _Fetch) -> Message:
    payload = Payload.objects.get(job=attempt.job_id)
    fields = launch_requests.payload_fields(attempt, fetch.node_id, payload)
    return {"type": "payload", "key": fetch.key, "data": payloads.pack(fields)}
