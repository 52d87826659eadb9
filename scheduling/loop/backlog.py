"""The jobs that could start, grouped by shape so that a pass need not walk them all."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from scheduling.lifecycle.reasons import startable
from scheduling.models import Job
from scheduling.planner.cluster import Cluster
from scheduling.planner.demand import Demand, demand_of
from scheduling.planner.plan import Reason, Request
from scheduling.refusals import Refusal


class Backlog:
    def __init__(self, cluster: Cluster, jobs: Mapping[int, Job]) -> None:
        self._cluster, self._jobs = cluster, jobs
        self.by_demand: dict[Demand, list[Request]] = {}
        self._entries: dict[int, tuple[Demand, Request]] = {}
        self._reasons: dict[Demand, Reason] = {}
        self._newcomers: set[int] = set()
        for job in jobs.values():
            self.update(job)

    def update(self, job: Job) -> None:
        if entry := self._entries.pop(job.id, None):
            requests = self.by_demand[entry[0]]
            del requests[bisect_left(requests, entry[1])]
            if not requests:
                del self.by_demand[entry[0]]
                self._reasons.pop(entry[0], None)
        if tasks := startable(job):
            demand, request = self._demand(job), Request(self._rank(job), job.id, tasks)
            insort(self.by_demand.setdefault(demand, []), request)
            self._entries[job.id] = demand, request
            self._newcomers.add(job.id)

    def _demand(self, job: Job) -> Demand:
        try:
            return demand_of(job.spec, self._cluster.resources)
        except Refusal:  # An admin has removed a resource that it asks for, so nothing suits it.
            chunks = [replace(chunk, resources={}) for chunk in job.spec.chunks]
            bare = replace(job.spec, chunks=chunks, job_resources={}, node_resources={}, queues=[])
            return demand_of(bare, {})

    def _rank(self, job: Job) -> tuple[int, ...]:
        """Arrival order. A job may step back, or go before its owner's other jobs."""
        priority, place = job.spec.priority, job.id
        if priority > 0:
            others = (self._jobs[other] for other in self._entries)
            place = min([place, *(other.id for other in others if other.owner_id == job.owner_id)])
        return max(0, -priority), place, -priority, job.id

    def changed_reasons(
        self, reasons: Mapping[Demand, Reason]
    ) -> Iterator[tuple[Reason, list[Job]]]:
        """The waiting jobs that do not yet carry their shape's reason."""
        candidates: defaultdict[Demand, set[int]] = defaultdict(set)
        for job_id in self._newcomers & self._entries.keys():
            candidates[self._entries[job_id][0]].add(job_id)
        self._newcomers.clear()
        for demand, reason in reasons.items():
            if self._reasons.get(demand) != reason and demand in self.by_demand:
                self._reasons[demand] = reason
                candidates[demand] = {request.job for request in self.by_demand[demand]}
            jobs = (self._jobs[job_id] for job_id in candidates[demand])
            if stale := [job for job in jobs if (job.wait_code, job.wait_reason) != reason]:
                yield reason, stale
