"""Metrics for Prometheus. All are read from the database, so every web process gives the same."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from django.db.models import Count, Min, Sum
from django.utils import timezone
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from scheduling.accounting.waits import BANDS
from scheduling.cluster import occupancy
from scheduling.models import Job, Project, Queue, SchedulerState, Usage
from scheduling.reports.overview import pending_mail

MAX_PROJECTS = 200
NODE_STATES = ("idle", "mixed", "full", "down", "drained", "unavailable")
LIVE_STATES = ("queued", "held", "running", "suspended")


def _gauge(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"fairway_{name}", text, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge


class SiteCollector(Collector):
    """Labels name only queues, states and the largest projects: no job, user or node."""

    def __init__(self, *, with_projects: bool) -> None:
        self.with_projects = with_projects

    def collect(self) -> Iterator[Metric]:
        queues = dict(Queue.objects.values_list("pk", "name"))
        yield from _nodes()
        yield from _jobs(queues)
        yield _waits(queues)
        yield from _services()
        if self.with_projects:
            yield from _projects()


def _nodes() -> Iterator[Metric]:
    nodes = occupancy.nodes()
    states = Counter(node.state for node in nodes)
    yield _gauge("nodes", "Nodes that run jobs.", "state", {s: states[s] for s in NODE_STATES})
    for name, field, text in (
        ("cores", "cores", "Cores"),
        ("memory_bytes", "mem_bytes", "Memory"),
        ("gpus", "gpus", "GPUs"),
    ):
        amounts = dict.fromkeys(("used", "free", "unavailable"), 0)
        for node in nodes:
            amounts["used"] += (used := getattr(node.used, field))
            rest = max(getattr(node.total, field) - used, 0)
            amounts["free" if node.takes_jobs else "unavailable"] += rest
        yield _gauge(name, f"{text} of all nodes.", "state", amounts)


def _jobs(queues: dict[int, str]) -> Iterator[Metric]:
    live = Job.objects.filter(ended_at=None).values_list("queue", "state")
    found = {(q, s): rest for q, s, *rest in live.annotate(Count("id"), Min("submitted_at"))}
    text, now, ages = "Unfinished jobs. An array counts once.", timezone.now(), {}
    jobs = GaugeMetricFamily("fairway_jobs", text, labels=["queue", "state"])
    for pk, name in queues.items():
        for state in LIVE_STATES:
            jobs.add_metric([name, state], found.get((pk, state), (0, now))[0])
        ages[name] = (now - found.get((pk, "queued"), (0, now))[1]).total_seconds()
    yield jobs
    yield _gauge("oldest_queued_job_seconds", "Since it was submitted.", "queue", ages)


def _waits(queues: dict[int, str]) -> Metric:
    sums = [Sum(name) for name in ("wait_seconds", *(band.column for band in BANDS))]
    found = {name: rest for name, *rest in Usage.objects.values_list("queue").annotate(*sums)}
    text = "From when a task was free to start until it did. Counted when its first run ends."
    waits = HistogramMetricFamily("fairway_wait_seconds", text, labels=["queue"])
    bounds = [*(f"{band.most}.0" for band in BANDS[:-1]), "+Inf"]
    for name in queues.values():
        seconds, *counts = map(int, found.get(name, [0] * len(sums)))
        waits.add_metric([name], list(zip(bounds, accumulate(counts), strict=True)), seconds)
    return waits


def _services() -> Iterator[Metric]:
    beat, mail = SchedulerState.objects.get().listening_at, pending_mail()
    age = (timezone.now() - mail.oldest_at).total_seconds() if mail.oldest_at else 0
    for name, text, value in (
        ("loop_beat_timestamp_seconds", "The loop's last heartbeat.", beat and beat.timestamp()),
        ("mail_pending", "Messages that no server has taken yet.", mail.count),
        ("oldest_pending_mail_seconds", "Since it was written.", age),
    ):
        yield GaugeMetricFamily(f"fairway_{name}", text, value or 0)


def _projects() -> Iterator[Metric]:
    """Gauges, since a refund lowers them."""
    rows = Usage.objects.values_list("project").annotate(Sum("core_seconds"), Sum("gpu_seconds"))
    used = {pk: (cores, gpus) for pk, cores, gpus in rows}
    projects = sorted(Project.objects.all(), key=lambda p: -used.get(p.pk, (0, 0))[0])
    projects = projects[:MAX_PROJECTS]
    for n, kind in enumerate(("core", "gpu")):
        own = {project.name: used.get(project.pk, (0, 0))[n] for project in projects}
        yield _gauge(f"project_{kind}_seconds", "Charged so far, less refunds.", "project", own)
    shares = {project.name: project.shares for project in projects}
    yield _gauge("project_shares", "Its weight in fair share.", "project", shares)
