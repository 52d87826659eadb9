"""Prometheus metrics. All are read from the database, so every web process reports the same.

docs/monitoring.md lists them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate, groupby
from operator import attrgetter

from django.db.models import Count, Max, Min, Sum
from django.utils import timezone
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from portal.models import LockBucket, LongHold
from portal.monitoring import lock_monitor
from scheduling.accounting.waits import BANDS
from scheduling.cluster import occupancy
from scheduling.db import lock_holds
from scheduling.models import Job, Project, Queue, SchedulerState, Usage
from scheduling.reports.overview import pending_mail

MAX_PROJECTS = 200
NODE_STATES = ("idle", "mixed", "full", "down", "drained", "unavailable")
UNFINISHED_STATES = ("queued", "held", "running", "suspended")


def _gauge(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    """Return a gauge with one label, and a sample for each of the label's values."""
    gauge = GaugeMetricFamily(f"fairway_{name}", text, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


class SiteCollector(Collector):
    """The collector of all of the site's metrics.

    To bound the number of series, labels name only queues, states, operations and the largest
    projects. Only the few longest holds of the scheduler lock name a user and a job.
    """

    def __init__(self, *, is_for_admin: bool) -> None:
        self.is_for_admin = is_for_admin

    def collect(self) -> Iterator[Metric]:
        queues = dict(Queue.objects.values_list("pk", "name"))
        yield from _node_metrics()
        yield from _job_metrics(queues)
        yield _wait_histogram(queues)
        yield from _service_metrics()
        yield from _lock_histograms()
        if self.is_for_admin:
            yield from _project_metrics()
            yield _longest_lock_holds()


def _node_metrics() -> Iterator[Metric]:
    nodes = occupancy.node_usage()
    states = Counter(node.state for node in nodes)
    yield _gauge("nodes", "Nodes that run jobs.", "state", {s: states[s] for s in NODE_STATES})
    for name, field, text in (
        ("cores", "cores", "Cores"),
        ("memory_bytes", "mem_bytes", "Memory"),
        ("gpus", "gpus", "GPUs"),
    ):
        amounts = dict.fromkeys(("used", "free", "unavailable"), 0)
        for node in nodes:
            used = getattr(node.used, field)
            amounts["used"] += used
            rest = max(getattr(node.total, field) - used, 0)
            amounts["free" if node.takes_jobs else "unavailable"] += rest
        yield _gauge(name, f"{text} of all nodes.", "state", amounts)


def _job_metrics(queues: dict[int, str]) -> Iterator[Metric]:
    unfinished = Job.objects.filter(ended_at=None).values_list("queue", "state")
    counts = {}
    oldest = {}
    for pk, state, count, submitted_at in unfinished.annotate(Count("id"), Min("submitted_at")):
        counts[pk, state] = count
        oldest[pk, state] = submitted_at
    text = "Unfinished jobs. An array counts once."
    jobs = GaugeMetricFamily("fairway_jobs", text, labels=["queue", "state"])
    now = timezone.now()
    ages = {}
    for pk, name in queues.items():
        for state in UNFINISHED_STATES:
            jobs.add_metric([name, state], counts.get((pk, state), 0))
        ages[name] = (now - oldest.get((pk, "queued"), now)).total_seconds()
    yield jobs
    yield _gauge("oldest_queued_job_seconds", "Since it was submitted.", "queue", ages)


def _wait_histogram(queues: dict[int, str]) -> Metric:
    sums = [Sum(name) for name in ("wait_seconds", *(band.column for band in BANDS))]
    by_queue = {name: rest for name, *rest in Usage.objects.values_list("queue").annotate(*sums)}
    text = "From when a task was free to start until it did. Counted when its first run ends."
    waits = HistogramMetricFamily("fairway_wait_seconds", text, labels=["queue"])
    bounds = [*(f"{band.max_seconds}.0" for band in BANDS[:-1]), "+Inf"]
    for name in queues.values():
        seconds, *counts = map(int, by_queue.get(name, [0] * len(sums)))
        waits.add_metric([name], list(zip(bounds, accumulate(counts), strict=True)), seconds)
    return waits


def _service_metrics() -> Iterator[Metric]:
    beat = SchedulerState.objects.get().listening_at
    mail = pending_mail()
    age = (timezone.now() - mail.oldest_at).total_seconds() if mail.oldest_at else 0
    for name, text, value in (
        ("loop_beat_timestamp_seconds", "The loop's last heartbeat.", beat and beat.timestamp()),
        ("mail_pending", "Messages that no server has taken yet.", mail.count),
        ("oldest_pending_mail_seconds", "Since it was written.", age),
    ):
        yield GaugeMetricFamily(f"fairway_{name}", text, value or 0)


def _lock_histograms() -> Iterator[Metric]:
    bounds = [*map(str, lock_holds.BUCKET_SECONDS), "+Inf"]
    histograms = {
        kind: HistogramMetricFamily(f"fairway_lock_{kind}_seconds", text, labels=["operation"])
        for kind, text in (("hold", "Holds of the scheduler lock."), ("wait", "Waits for it."))
    }
    rows = LockBucket.objects.order_by("kind", "operation")
    for (kind, operation), group in groupby(rows, key=attrgetter("kind", "operation")):
        buckets = {bucket.position: bucket for bucket in group}
        counts = (buckets[n].count if n in buckets else 0 for n in range(len(bounds)))
        seconds = sum(bucket.seconds for bucket in buckets.values())
        cumulative = list(zip(bounds, accumulate(counts), strict=True))
        histograms[kind].add_metric([operation], cumulative, seconds)
    yield from histograms.values()


def _longest_lock_holds() -> Metric:
    labels = ["operation", "step", "user", "jobs"]
    text = "The longest recent holds of the scheduler lock."
    gauge = GaugeMetricFamily("fairway_lock_longest_hold_seconds", text, labels=labels)
    recent = LongHold.objects.filter(published_at__gt=timezone.now() - lock_monitor.RECENT)
    longest = recent.values_list(*labels).annotate(longest=Max("seconds")).order_by("-longest")
    for *values, seconds in longest[: lock_holds.MAX_LONG_HOLDS]:
        gauge.add_metric(values, seconds)
    return gauge


def _project_metrics() -> Iterator[Metric]:
    """Yield the charges of the largest projects. They are gauges, since a refund lowers them."""
    rows = Usage.objects.values_list("project").annotate(Sum("core_seconds"), Sum("gpu_seconds"))
    core_seconds = {pk: cores for pk, cores, _ in rows}
    gpu_seconds = {pk: gpus for pk, _, gpus in rows}
    projects = sorted(Project.objects.all(), key=lambda project: -core_seconds.get(project.pk, 0))
    projects = projects[:MAX_PROJECTS]
    for unit, charged in (("core", core_seconds), ("gpu", gpu_seconds)):
        values = {project.name: charged.get(project.pk, 0) for project in projects}
        yield _gauge(f"project_{unit}_seconds", "Charged so far, less refunds.", "project", values)
    shares = {project.name: project.shares for project in projects}
    yield _gauge("project_shares", "Its weight in fair share.", "project", shares)
