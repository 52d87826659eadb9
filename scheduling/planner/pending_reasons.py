"""Works out why a job in the backlog has not started. core/wait_reasons.py lists the reasons."""

from scheduling.core.wait_reasons import Reason, WaitReason
from scheduling.planner.backlog import JobClass
from scheduling.planner.matching import ResolvedRequest, unmet_minimums
from scheduling.planner.placement import place_on_idle_cluster
from scheduling.planner.search import Search

UNEXPLAINED = Reason(WaitReason.RESOURCES, "Waiting; Fairway could not work out why")


class ReasonFinder:
    """Gives job classes their reasons. Those that are not about limits are cached by request."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self._by_request: dict[ResolvedRequest, Reason] = {}

    def reason_for(self, job_class: JobClass) -> Reason:
        search, resolved = self.search, job_class.resolved
        if search.snapshot.has_limits:
            usable = search.snapshot.usable(resolved)
            reasons = [search.allowance(job_class, candidate).reason for candidate in usable]
            if reasons and reasons[0] and all(reasons):
                return reasons[0]
        if resolved not in self._by_request:
            self._by_request[resolved] = self._resource_reason(job_class._replace(seconds=0))
        return self._by_request[resolved]

    def _resource_reason(self, job_class: JobClass) -> Reason:
        search, resolved, request = self.search, job_class.resolved, job_class.resolved.request
        cluster, available = search.cluster, search.snapshot.available
        wanted = cluster.describe(request.total())
        if reservation := cluster.reservations.get(request.reservation):
            period = reservation.current(search.now)
            if period and period.start > search.now:
                text = f"Waiting for the reservation {reservation.name}"
                return Reason(WaitReason.RESERVATION, text)
        if usable := search.snapshot.usable(resolved):
            if search.might_fit(resolved) and any(search.fit_now(0, job_class, c) for c in usable):
                text = "Starting now would delay a job of higher priority, or a reservation"
                return Reason(WaitReason.PRIORITY, text)
            what = "whole nodes" if request.exclusive else wanted
            return Reason(WaitReason.RESOURCES, f"Waiting for {what} to be free")
        if not place_on_idle_cluster(cluster, resolved):
            text = f"Its queue's nodes cannot give {wanted} as they are set up now"
            return Reason(WaitReason.NEVER_FITS, text)
        if not any(cluster.queues[candidate.queue].started for candidate in resolved.candidates):
            text = "An admin has stopped its queue from starting jobs"
            return Reason(WaitReason.QUEUE_STOPPED, text)
        for host in (host for candidate in resolved.candidates for host in candidate.hosts):
            if host.id in available and (
                unmet := unmet_minimums(host, available[host.id], request)
            ):
                return Reason(WaitReason.RESOURCES, f"Waiting for a node with enough {unmet[0]}")
        text = "The nodes that could run it are down or drained"
        return Reason(WaitReason.NODES_UNAVAILABLE, text)
