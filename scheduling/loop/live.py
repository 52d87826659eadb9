"""The unfinished jobs, in memory, and what their attempts use."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime

from scheduling.models import Attempt, Job, Payload
from scheduling.states import State


class Live:
    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self.attempts: dict[int, Attempt] = {}
        self.used: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._payloads: dict[int, Payload] = {}
        self._start_times: list[tuple[datetime, int]] = []
        self._timed: set[tuple[datetime, int]] = set()

    def replace(self, job: Job) -> list[Attempt]:
        """Take a job as just read. Returns the attempts that someone else has ended."""
        old = self.jobs.get(job.id)
        before = [task.attempt for task in old.live if task.attempt] if old else []
        for attempt in before:
            self.close(attempt)
        self.jobs[job.id] = job
        for task in job.live:
            if task.attempt:
                self.book(task.attempt)
                self.attempts[task.attempt.pk] = task.attempt
        return [attempt for attempt in before if attempt.pk not in self.attempts]

    def forget(self, job_id: int) -> None:
        del self.jobs[job_id]
        self._payloads.pop(job_id, None)

    def book(self, attempt: Attempt) -> None:
        for part in attempt.placement:
            self.used[part["node"]].update(part["amounts"])

    def close(self, attempt: Attempt) -> None:
        del self.attempts[attempt.pk]
        for part in attempt.placement:
            self.used[part["node"]].subtract(part["amounts"])

    def on_node(self, node_id: int) -> list[Attempt]:
        return [attempt for attempt in self.attempts.values() if attempt.node_id == node_id]

    def payloads(self, job_ids: set[int]) -> dict[int, Payload]:
        """An array's is kept for its later tasks."""
        found = {job_id: self._payloads[job_id] for job_id in job_ids & self._payloads.keys()}
        found |= Payload.objects.in_bulk(job_ids - found.keys())
        self._payloads |= {job_id: found[job_id] for job_id in job_ids if self.jobs[job_id].array}
        return found

    def note_start_time(self, job: Job) -> None:
        if job.not_before and any(task.state == State.DEFERRED for task in job.live):
            if (entry := (job.not_before, job.id)) not in self._timed:
                self._timed.add(entry)
                heapq.heappush(self._start_times, entry)

    @property
    def next_start_time(self) -> datetime | None:
        return self._start_times[0][0] if self._start_times else None

    def due(self, now: datetime) -> Iterator[Job]:
        while self._start_times and self._start_times[0][0] <= now:
            self._timed.remove(entry := heapq.heappop(self._start_times))
            if job := self.jobs.get(entry[1]):
                yield job
