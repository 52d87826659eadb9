"""`fairway doctor`: what is set up amiss, and where the database and the nodes disagree."""

import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from nodes.agent.protocol import Message
from nodes.control import preflight
from nodes.models import Node
from nodes.ssh import transport
from portal.cli import CommandError, admin
from portal.config import home
from portal.deployment import checks
from portal.monitoring import controllers, processes
from scheduling.core import units
from scheduling.core.errors import printable
from scheduling.core.states import ACTIVE
from scheduling.db.election import HUNG_SECONDS
from scheduling.loop import job_errors
from scheduling.models import Attempt, Mail, SchedulerState, Site, Task

SETTLING_SECONDS = 2  # An order or a report may be on its way, so a finding must be made twice.
MAX_JOBS_NAMED = 100
LOW_DISK_BYTES = 50 * units.MB


def run(options: Namespace) -> None:
    admin.migrate()
    answers = _ask_nodes()
    flaws = [*checks.of_controller(), *checks.of_nodes(answers)]
    findings = list(_findings(answers))
    if findings or any(_processes()):
        time.sleep(SETTLING_SECONDS)
        findings = [*_processes(), *(f for f in _findings(_ask_nodes()) if f in findings)]
    if settings.IS_DEPLOYED:
        findings += flaws
    else:  # A trial may do without cgroups, for one.
        sys.stderr.writelines(f"fairway: warning: {printable(flaw)}\n" for flaw in flaws)
    for finding in findings:
        print(printable(finding))
    if findings:
        raise CommandError(units.counted(len(findings), "problem"))
    print(f"The database and {units.counted(Node.objects.count(), 'node')} agree.")


def _ask_nodes() -> dict[Node, Message]:
    nodes, key = list(Node.objects.all()), Site.objects.get().key
    with ThreadPoolExecutor(32) as pool:
        return dict(zip(nodes, pool.map(lambda n: _inventory(n.target(key)), nodes), strict=True))


def _processes() -> Iterator[str]:
    heard = SchedulerState.objects.get().listening_at
    beats = heard and timezone.now() - heard <= timedelta(seconds=HUNG_SECONDS)
    if not beats:
        yield "No scheduler is running: start `fairway up` or fairway-scheduler, or see its log"
    is_controller = any(lock.exists() for lock in home.LOCKS.values())
    for service in processes.PARTS:
        if is_controller and not processes.is_running(service) and (beats or service == "web"):
            advice = f"start `fairway up` or fairway-{service}, or see its log"
            yield f"The {service} service is not running on this controller: {advice}"
    for trouble in processes.troubles(processes.running_parts()):
        yield f"The {trouble}; see {home.LOGS}"
    for controller, trouble in controllers.of_others():
        yield f"On the controller {controller}, the {trouble}"


def _findings(answers: dict[Node, Message]) -> Iterator[str]:
    now = timezone.now()
    disks = {path.stat().st_dev: path for path in (home.MAIL, home.LOGS, home.PRIVATE, home.HOME)}
    for path in disks.values():
        if shutil.disk_usage(path).free < LOW_DISK_BYTES:
            yield f"The disk of {path} is nearly full"
    if Mail.objects.filter(due_at__isnull=False, created_at__lt=now - timedelta(hours=1)).exists():
        yield "Mail has waited for over an hour: see Mail in the admin"
    if aside := job_errors.jobs_set_aside():
        ids = ", ".join(map(str, aside[:MAX_JOBS_NAMED])) + ", ..." * (len(aside) > MAX_JOBS_NAMED)
        advice = "see the log, then release or cancel"
        yield f"The scheduler has set aside {units.counted(len(aside), 'job')}; {advice}: {ids}"
    attempts = list(Attempt.objects.filter(ended_at=None))
    active = dict(Task.objects.filter(state__in=ACTIVE).values_list("pk", "job"))
    for task in active.keys() - {attempt.task_id for attempt in attempts}:
        yield f"Job {active[task]} counts as running, but has no open attempt"
    for node, answer in answers.items():
        own = {a.pk: a for a in attempts if node.pk in a.node_ids}
        yield from (f"{node}: {finding}" for finding in _compare(own, answer))


def _inventory(target: transport.Target) -> Message:
    asked_at = time.time()
    if "error" not in (answer := transport.ask(target, "inventory")):
        answer["ahead"] = preflight.seconds_ahead(answer["time"], asked_at)
    return answer


def _compare(own: dict[int, Attempt], answer: Message) -> Iterator[str]:
    if "error" in answer:
        yield f"cannot be reached ({answer['error']})"
        yield from (
            f"job {job} is booked on it" for job in sorted({a.job_id for a in own.values()})
        )
        return
    if answer["free_bytes"] < LOW_DISK_BYTES:
        yield "the disk of its spool is nearly full"
    states = {int(number): state for number, state in answer["attempts"].items()}
    for number in sorted(states.keys() - own.keys()):
        if states[number] != "ended":
            yield f"it still has attempt {number}, which the database has given up or never had"
    for number, attempt in own.items():
        state = states.get(number)
        # A part of a larger job waits for the others to end.
        if state == "ended" and len(attempt.placement) == 1:
            yield f"job {attempt.job_id} has ended there, and its result has not been collected"
        elif state == "unwatched":
            yield f"the process that watched job {attempt.job_id} has gone"
        elif state is None:
            yield f"it knows nothing of job {attempt.job_id}, which the database has running there"
