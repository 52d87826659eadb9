"""`fairway node`: listing, draining and removing nodes. The site need not be running."""

import fcntl
import os
import sys
from argparse import Namespace
from collections.abc import Iterable

from nodes.models import Node
from portal.cli import CommandError, admin, job
from portal.config import home
from scheduling.cluster import draining
from scheduling.core import units
from scheduling.core.errors import excerpt, printable, suggestion
from scheduling.db.locking import scheduler_lock
from scheduling.dialects import hostlist
from scheduling.lifecycle.change_set import Actor


def confinement(node: Node) -> str:
    kind = str(node.facts.get("confinement", "-"))
    return "no cgroups" if kind == "none" else kind


def print_table(rows: Iterable[list[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def show(options: Namespace) -> None:
    admin.migrate()
    if not (nodes := list(Node.objects.all())):
        print("There are no nodes: add some with `fairway node add HOST`.")
        return
    jobs, site_is_up = draining.running_jobs(nodes), _site_is_up()
    rows = [["NAME", "STATE", "JOBS", "CORES", "MEMORY", "GPUS", "CONFINEMENT", "LOGIN", "NOTE"]]
    for node in nodes:
        state, note = _condition(node, site_is_up)
        cores, memory = node.total_cpus, node.total_mem_bytes
        row = [node.name, state, str(len(jobs.get(node.pk, ())))]
        row += ["-" if cores is None else str(cores), units.size_text(memory) if memory else "-"]
        rows.append([*row, str(node.total_gpus), confinement(node), node.ssh or "local", note])
    print_table(rows)
    if not site_is_up:
        print("`fairway up` is not running here, so no node's link is known.", file=sys.stderr)


def _condition(node: Node, site_is_up: bool) -> tuple[str, str]:
    if not site_is_up:
        state, trouble = "unknown", ""
    elif not node.connected:
        state, trouble = "down", node.last_error
    elif (trouble := node.problem) not in ("", "drained"):
        state = "unfit"
    else:
        state, trouble = "login" if node.cpus == 0 else "up", ""
    return state + ",drained" * node.drained, "; ".join(filter(None, (node.comment, trouble)))


def _site_is_up() -> bool:
    """The scheduler's parent holds this lock, and tries again if it finds it taken for a moment."""
    lock = os.open(home.LOCKS["scheduler"], os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(lock)
    return False


def _named(texts: list[str]) -> list[Node]:
    admin.migrate()
    try:
        names = dict.fromkeys(name for text in texts for name in hostlist.expand(text))
    except ValueError as error:
        raise CommandError(printable(f"{excerpt(' '.join(texts))}: {error}")) from None
    nodes = {node.name: node for node in Node.objects.all()}
    if unknown := [name for name in names if name not in nodes]:
        hint = suggestion(unknown[0], nodes) or "; `fairway node list` shows them"
        raise CommandError(f"there is no node {excerpt(hostlist.fold(unknown))}{hint}")
    return [nodes[name] for name in names]


def _folded(nodes: list[Node]) -> str:
    return hostlist.fold(node.name for node in nodes)


def drain(options: Namespace) -> None:
    nodes = _named(options.nodes)
    draining.change_state([node.pk for node in nodes], True, options.reason)
    jobs = set().union(*draining.running_jobs(nodes).values())
    if options.migrate:
        print(f"Drained {_folded(nodes)}")
        job.report(draining.migrate_jobs(nodes, Actor()), "Moving")
        return
    left = f"; {units.counted(len(jobs), 'running job')} will go on" if jobs else ""
    print(f"Drained {_folded(nodes)}{left}")


def resume(options: Namespace) -> None:
    nodes = _named(options.nodes)
    draining.change_state([node.pk for node in nodes], False)
    print(f"Resumed {_folded(nodes)}")


def remove(options: Namespace) -> None:
    nodes = _named(options.nodes)
    with scheduler_lock():
        if reason := draining.why_not_removable(nodes):
            raise CommandError(f"nothing was removed: {reason}")
        Node.objects.filter(pk__in=[node.pk for node in nodes]).delete()
    print(f"Removed {_folded(nodes)}")
