"""`fairway node`: lists, drains, resumes, reboots and removes nodes, even with the site down."""

import sys
from argparse import Namespace
from collections.abc import Iterable

from nodes.models import Node
from portal.cli import CommandError, admin, job
from portal.monitoring import processes
from scheduling.cluster import draining, node_access, rebooting
from scheduling.core import units
from scheduling.core.errors import RequestError, did_you_mean, excerpt, printable
from scheduling.db.locking import scheduler_lock
from scheduling.dialects import hostlist
from scheduling.lifecycle.change_set import Actor
from scheduling.models import Site


def confinement(node: Node) -> str:
    """Return how a node confines its jobs, as it is shown to admins."""
    kind = str(node.facts.get("confinement", "-"))
    return "no cgroups" if kind == "none" else kind


def print_table(rows: Iterable[list[str]]) -> None:
    """Print rows in left-aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def show(options: Namespace) -> None:
    admin.migrate()
    nodes = list(Node.objects.all())
    if not nodes:
        print("There are no nodes: add some with `fairway node add HOST`.")
        return
    jobs = draining.running_jobs_by_node(nodes)
    site = Site.objects.get()
    site_is_up = processes.is_running("scheduler")
    rows = [["NAME", "STATE", "JOBS", "CORES", "MEMORY", "GPUS", "CONFINEMENT", "LOGIN", "NOTE"]]
    for node in nodes:
        state, note = _state_and_note(node, site_is_up)
        if node.connected:
            note = "; ".join(filter(None, (note, *node_access.warnings(node, site))))
        cores = node.total_cpus
        memory = node.total_mem_bytes
        row = [node.name, state, str(len(jobs.get(node.pk, ())))]
        row += ["-" if cores is None else str(cores), units.format_size(memory) if memory else "-"]
        login = "local" if node.local else node.ssh or "-"
        rows.append([*row, str(node.total_gpus), confinement(node), login, note])
    print_table(rows)
    if not site_is_up:
        print("`fairway up` is not running here, so no node's link is known.", file=sys.stderr)


def _state_and_note(node: Node, site_is_up: bool) -> tuple[str, str]:
    problem = ""
    if not site_is_up:
        state = "unknown"
    elif not node.connected:
        state = "down"
        problem = node.last_error
    elif node.problem not in ("", "drained"):
        state = "unfit"
        problem = node.problem
    else:
        state = "login" if node.cpus == 0 else "up"
    if node.drained:
        state += ",drained"
    return state, "; ".join(filter(None, dict.fromkeys((node.comment, problem, node.reboot_note))))


def _find_nodes(texts: list[str]) -> list[Node]:
    """Return the nodes that host lists such as n[01-04] name, or raise CommandError."""
    admin.migrate()
    try:
        names = dict.fromkeys(name for text in texts for name in hostlist.expand(text))
    except ValueError as error:
        raise CommandError(printable(f"{excerpt(' '.join(texts))}: {error}")) from None
    nodes = {node.name: node for node in Node.objects.all()}
    if unknown := [name for name in names if name not in nodes]:
        hint = did_you_mean(unknown[0], nodes) or "; `fairway node list` shows them"
        raise CommandError(f"there is no node {excerpt(hostlist.fold(unknown))}{hint}")
    return [nodes[name] for name in names]


def _hostlist(nodes: list[Node]) -> str:
    return hostlist.fold(node.name for node in nodes)


def drain(options: Namespace) -> None:
    nodes = _find_nodes(options.nodes)
    draining.set_drained([node.pk for node in nodes], True, options.reason)
    jobs = set().union(*draining.running_jobs_by_node(nodes).values())
    if options.migrate:
        print(f"Drained {_hostlist(nodes)}")
        job.report(draining.migrate_jobs(nodes, Actor()), "Moving")
        return
    remark = f"; {units.format_count(len(jobs), 'running job')} will go on" if jobs else ""
    print(f"Drained {_hostlist(nodes)}{remark}")


def resume(options: Namespace) -> None:
    nodes = _find_nodes(options.nodes)
    draining.set_drained([node.pk for node in nodes], False)
    print(f"Resumed {_hostlist(nodes)}")


def reboot(options: Namespace) -> None:
    nodes = _find_nodes(options.nodes)
    ids = [node.pk for node in nodes]
    if options.cancel:
        if too_late := rebooting.cancel(ids):
            raise CommandError(f"the command has been sent to {hostlist.fold(too_late)} already")
        print(f"{_hostlist(nodes)} will not reboot")
        return
    try:
        rebooting.request(ids, asap=options.asap, then=options.then, reason=options.reason)
    except RequestError as error:
        raise CommandError(str(error)) from None
    print(f"{_hostlist(nodes)} will reboot when idle")


def remove(options: Namespace) -> None:
    nodes = _find_nodes(options.nodes)
    with scheduler_lock():
        if reason := draining.explain_not_removable(nodes):
            raise CommandError(f"nothing was removed: {reason}")
        Node.objects.filter(pk__in=[node.pk for node in nodes]).delete()
    print(f"Removed {_hostlist(nodes)}")
