"""`fairway doctor`: checks the set-up and processes, and compares the database with the nodes."""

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

# A launch request or a report may be in transit, so a finding counts only if it is made again after
# this long.
RECHECK_SECONDS = 2
MAX_JOBS_NAMED = 100
LOW_DISK_BYTES = 50 * units.MB


def run(options: Namespace) -> None:
    admin.migrate()
    inventories = _fetch_inventories()
    setup_problems = [*checks.check_controller(), *checks.check_nodes(inventories)]
    setup_problems += checks.check_node_access()
    findings = list(_state_findings(inventories))
    if findings or any(_process_findings()):
        time.sleep(RECHECK_SECONDS)
        first_findings = findings
        findings = list(_process_findings())
        findings += [
            text for text in _state_findings(_fetch_inventories()) if text in first_findings
        ]
    if settings.IS_DEPLOYED:
        findings += setup_problems
    else:  # On a trial site these are only warnings: it may do without cgroups, for example.
        sys.stderr.writelines(
            f"fairway: warning: {printable(problem)}\n" for problem in setup_problems
        )
    for finding in findings:
        print(printable(finding))
    if findings:
        raise CommandError(units.format_count(len(findings), "problem"))
    print(f"The database and {units.format_count(Node.objects.count(), 'node')} agree.")


def _fetch_inventories() -> dict[Node, Message]:
    nodes = list(Node.objects.all())
    key = Site.objects.get().key
    with ThreadPoolExecutor(32) as pool:
        return dict(
            zip(nodes, pool.map(lambda n: _fetch_inventory(n.target(key)), nodes), strict=True)
        )


def _process_findings() -> Iterator[str]:
    """Yield the services and processes that are not running, here or on another controller."""
    heartbeat = SchedulerState.objects.get().listening_at
    is_alive = heartbeat and timezone.now() - heartbeat <= timedelta(seconds=HUNG_SECONDS)
    if not is_alive:
        yield "No scheduler is running: start `fairway up` or fairway-scheduler, or see its log"
    is_controller = any(lock.exists() for lock in home.LOCKS.values())
    for service in processes.PARTS:
        if is_controller and not processes.is_running(service) and (is_alive or service == "web"):
            advice = f"start `fairway up` or fairway-{service}, or see its log"
            yield f"The {service} service is not running on this controller: {advice}"
    for fault in processes.faults(processes.running_parts()):
        yield f"The {fault}; see {home.LOGS}"
    for controller, fault in controllers.other_controllers_faults():
        yield f"On the controller {controller}, the {fault}"


def _state_findings(inventories: dict[Node, Message]) -> Iterator[str]:
    """Yield the problems in the site's state: full disks, stuck mail, and jobs that are amiss."""
    now = timezone.now()
    disks = {path.stat().st_dev: path for path in (home.MAIL, home.LOGS, home.PRIVATE, home.HOME)}
    for path in disks.values():
        if shutil.disk_usage(path).free < LOW_DISK_BYTES:
            yield f"The disk of {path} is nearly full"
    if Mail.objects.filter(due_at__isnull=False, created_at__lt=now - timedelta(hours=1)).exists():
        yield "Mail has waited for over an hour: see Mail in the admin"
    if failed_jobs := job_errors.jobs_set_aside():
        ids = ", ".join(map(str, failed_jobs[:MAX_JOBS_NAMED]))
        if len(failed_jobs) > MAX_JOBS_NAMED:
            ids += ", ..."
        count = units.format_count(len(failed_jobs), "job")
        advice = "see the log, then release or cancel"
        yield f"The scheduler has set aside {count}; {advice}: {ids}"
    attempts = list(Attempt.objects.filter(ended_at=None))
    active = dict(Task.objects.filter(state__in=ACTIVE).values_list("pk", "job"))
    for task in active.keys() - {attempt.task_id for attempt in attempts}:
        yield f"Job {active[task]} counts as running, but has no open attempt"
    for node, inventory in inventories.items():
        attempts_on_node = {a.pk: a for a in attempts if node.pk in a.node_ids}
        yield from (
            f"{node}: {finding}" for finding in _compare_with_node(attempts_on_node, inventory)
        )


def _fetch_inventory(target: transport.Target) -> Message:
    """Return what a node has in its spool, with "ahead" for its clock's offset, or an "error"."""
    asked_at = time.time()
    inventory = transport.query_agent(target, "inventory")
    if "error" not in inventory:
        inventory["ahead"] = preflight.clock_offset_seconds(inventory["time"], asked_at)
    return inventory


def _compare_with_node(attempts: dict[int, Attempt], inventory: Message) -> Iterator[str]:
    """Yield the differences between a node's open attempts in the database and its inventory."""
    if "error" in inventory:
        yield f"cannot be reached ({inventory['error']})"
        yield from (
            f"job {job} is booked on it" for job in sorted({a.job_id for a in attempts.values()})
        )
        return
    if inventory["free_bytes"] < LOW_DISK_BYTES:
        yield "the disk of its spool is nearly full"
    states = {int(number): state for number, state in inventory["attempts"].items()}
    for number in sorted(states.keys() - attempts.keys()):
        if states[number] != "ended":
            yield f"it still has attempt {number}, which the database has given up or never had"
    for number, attempt in attempts.items():
        state = states.get(number)
        # One node's part of a multi-node job rightly waits for the others to end.
        if state == "ended" and len(attempt.placement) == 1:
            yield f"job {attempt.job_id} has ended there, and its result has not been collected"
        elif state == "unwatched":
            yield f"the process that watched job {attempt.job_id} has gone"
        elif state is None:
            yield f"it knows nothing of job {attempt.job_id}, which the database has running there"
