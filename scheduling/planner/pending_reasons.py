"""Works out why a job in the backlog has not started. core/wait_reasons.py lists the reasons."""

from scheduling.core.wait_reasons import Reason, WaitReason
from scheduling.planner import hetjobs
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
        if job_class.components:
            return self._heterogeneous_reason(job_class)
        return self._limit_reason(job_class) or self._cached_resource_reason(job_class)

    def _limit_reason(self, job_class: JobClass) -> Reason | None:
        search = self.search
        if search.snapshot.has_limits:
            usable = search.snapshot.usable(job_class.resolved)
            reasons = [search.allowance(job_class, candidate).reason for candidate in usable]
            if reasons and all(reasons):
                return reasons[0]
        return None

    def _cached_resource_reason(self, job_class: JobClass) -> Reason:
        resolved = job_class.resolved
        if resolved not in self._by_request:
            self._by_request[resolved] = self._resource_reason(job_class._replace(seconds=0))
        return self._by_request[resolved]

    def _heterogeneous_reason(self, whole: JobClass) -> Reason:
        """Return the reason of the component that keeps the others waiting, or that of them all."""
        search, numbered = self.search, list(enumerate(whole.components))

        def of_component(offset: int, reason: Reason) -> Reason:
            return reason._replace(text=f"Component {offset}: {reason.text}")

        for offset, each in numbered:
            if not search.snapshot.usable(each.resolved):
                return of_component(offset, self._cached_resource_reason(each))
        components = hetjobs.usable_components(search.snapshot, 0, whole)
        if not components:
            anywhere = [hetjobs.Component(n, c, c.resolved.candidates) for n, c in numbered]
            if hetjobs.fit_on_idle_cluster(search.cluster, anywhere):
                text = "Too many nodes are down or drained for all its components to run at once"
                return Reason(WaitReason.NODES_UNAVAILABLE, text)
            text = "The nodes cannot hold all its components at once, as they are set up now"
            return Reason(WaitReason.NEVER_FITS, text)
        with hetjobs.counting_for_a_moment(search):
            for offset, each, usable in components:
                if reason := self._limit_reason(each):
                    text = f"With its other components, {reason.text[0].lower()}{reason.text[1:]}"
                    return reason._replace(text=text) if offset else reason
                allowed = search.allowed_candidates(each, usable)
                search.count_as_running(offset, each, allowed[0].queue)
        reasons = [self._cached_resource_reason(each) for each in whole.components]
        for offset, reason in enumerate(reasons):
            if reason.code != WaitReason.PRIORITY:
                return of_component(offset, reason)
        briefly = [c._replace(job_class=c.job_class._replace(seconds=0)) for c in components]
        if hetjobs.fit_now(search, briefly):
            return reasons[0]
        return Reason(WaitReason.RESOURCES, "Waiting for room for all its components at once")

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
