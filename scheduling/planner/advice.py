"""Suggests a shorter or smaller request with which a waiting job would start now."""

from collections.abc import Callable, Generator
from dataclasses import replace

from scheduling.core import units
from scheduling.planner.backlog import JobClass
from scheduling.planner.cluster import CPU_DIM, CPUS, INFINITE_SECONDS, MEM, MEM_DIM
from scheduling.planner.matching import CandidateQueue, ResolvedRequest
from scheduling.planner.resource_map import seconds_to_cover
from scheduling.planner.search import Search

MAX_ADVISED_SECONDS = 30 * 86400
MEMORY_STEP_BYTES = 256 * units.MB
StartsNow = Callable[[JobClass, list[CandidateQueue]], object]


class Advisor:
    """Tries variations of a request with `starts_now`, which does not check limits."""

    def __init__(self, search: Search, starts_now: StartsNow) -> None:
        self.search = search
        self.starts_now = starts_now

    def advice(
        self, job_class: JobClass, usable: list[CandidateQueue], allowed: list[CandidateQueue]
    ) -> Generator[None, None, str]:
        """Return a sentence, or "". `allowed` is those of `usable` in which limits let it start.

        This yields between tries, each of which may examine every node.
        """
        if job_class.resolved.request.reservation or not usable:
            return ""
        if not self.search.resource_map.hosts_with_free_cores:
            return ""
        options = []
        # The day that a budget must cover for a job with no walltime may be all that keeps it back.
        if allowed or job_class.seconds >= INFINITE_SECONDS:
            if seconds := (yield from self._shorter_walltime(job_class, usable)):
                options.append(f"a walltime of {units.format_duration(seconds)}")
        if allowed and len(job_class.resolved.chunks) == 1:
            options += yield from self._smaller_sizes(job_class, allowed)
        return f"It would start now with {', or with '.join(options)}" if options else ""

    def _shorter_walltime(
        self, job_class: JobClass, usable: list[CandidateQueue]
    ) -> Generator[None, None, int]:
        """Return the longest walltime that would start now and that its queue takes, or 0."""
        queues = self.search.cluster.queues

        def fits(minutes: int, candidates: list[CandidateQueue]) -> bool:
            shorter = job_class._replace(seconds=minutes * 60)
            return bool(
                self.starts_now(shorter, self.search.allowed_candidates(shorter, candidates))
            )

        shortest = min(queues[candidate.queue].min_walltime_seconds for candidate in usable)
        longest = max(min(seconds_to_cover(job_class.seconds), MAX_ADVISED_SECONDS), shortest)
        minutes = yield from _largest_that_fits(
            longest // 60, lambda minutes: fits(minutes, usable)
        )
        if minutes > 48 * 60:  # Whole hours are easier to type.
            minutes -= minutes % 60
        accepting = [c for c in usable if queues[c.queue].min_walltime_seconds <= minutes * 60]
        return minutes * 60 if minutes and fits(minutes, accepting) else 0

    def _smaller_sizes(
        self, job_class: JobClass, allowed: list[CandidateQueue]
    ) -> Generator[None, None, list[str]]:
        """For a job of one kind of chunk, describe the most cores and memory that would do."""
        resolved = job_class.resolved
        copies, chunk = resolved.copies[0], resolved.chunks[0]

        def fits(count: int, amounts: dict[str, int]) -> bool:
            return bool(self.starts_now(self._resized(job_class, count, amounts), allowed))

        if copies > 1:
            cores = (yield from _largest_that_fits(copies, lambda n: fits(n, {}))) * chunk[CPU_DIM]
        else:
            cores = yield from _largest_that_fits(chunk[CPU_DIM], lambda n: fits(1, {CPUS: n}))
        steps = yield from _largest_that_fits(
            chunk[MEM_DIM] // MEMORY_STEP_BYTES,
            lambda n: fits(copies, {MEM: n * MEMORY_STEP_BYTES}),
        )
        sizes = [units.format_count(cores, "core")] if cores else []
        if steps:
            sizes.append(f"{units.format_size(steps * MEMORY_STEP_BYTES * copies)} of memory")
        return sizes

    def _resized(self, job_class: JobClass, copies: int, amounts: dict[str, int]) -> JobClass:
        request = job_class.resolved.request
        chunk = request.chunks[0]
        items = tuple((name, amounts.get(name, amount)) for name, amount in chunk.amounts)
        resized = replace(
            request,
            chunks=(chunk._replace(copies=copies, amounts=items),),
            slots=(),
            min_nodes=min(request.min_nodes, copies),
        )
        resolved = ResolvedRequest(self.search.cluster, resized, job_class.resolved.candidates)
        return job_class._replace(resolved=resolved)


def _largest_that_fits(limit: int, fits: Callable[[int], bool]) -> Generator[None, None, int]:
    """Find by bisection the greatest number from 1 to `limit` that fits, or return 0."""
    if limit < 1 or not fits(1):
        return 0
    low, high = 1, limit
    while low < high:
        yield
        middle = (low + high + 1) // 2
        if fits(middle):
            low = middle
        else:
            high = middle - 1
    return low
