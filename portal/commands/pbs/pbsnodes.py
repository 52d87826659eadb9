"""pbsnodes."""
# ruff: noqa: E501  (Table headings are kept whole.)

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.common.listing import NodeUse
from portal.commands.pbs import blocks, ids
from portal.commands.pbs.attributes import Attributes
from scheduling.cluster import draining
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import State
from scheduling.dialects.options import Option, Table, one_of

OPTIONS = Table(
    "pbsnodes [options] [node ...]",
    Option("-a", help="All nodes."),
    Option("-v", help="Accepted; a node is one vnode."),
    Option("-l", help="Only the nodes that are down or offline, a line each."),
    Option("-S", help="A table."),
    Option("-j", help="With -S: jobs and free resources."),
    Option("-L", help="Accepted; columns are never cut."),
    Option("-F", "json", "As JSON.", one_of("json")),
    Option("-o", help="Take the nodes offline: their jobs go on, and none starts. For admins."),
    Option("-c -r", help="Bring the nodes back. For admins."),
    Option("-C", "COMMENT", "Set the nodes' comment. For admins."),
    Option("--version", help="Print the version."),
    Option("--help", help="Print this text."),
)


def run(call: Call) -> int:
    settings = call.read(OPTIONS)
    by_name = {use.node.name: use for use in listing.nodes(settings.operands).values()}
    unknown = [name for name in settings.operands if name not in by_name]
    call.complain(*(f"Node: {name},  Error: Unknown node " for name in unknown))
    chosen = [by_name[name] for name in settings.operands or by_name if name in by_name]
    if settings.each("o", "r", "C"):
        if not settings.operands:
            raise RequestError(ErrorCode.OPTION, "name the nodes")
        drained = "o" in settings if settings.each("o", "r") else None
        draining.set_state([use.node.pk for use in chosen], call.user, drained, settings.get("C"))
    elif "l" in settings:
        troubled = [use for use in chosen if use.node.problem]
        call.print(*(f"{u.node.name:<20} {_state(u):<20} {_comment(u)}" for u in troubled))
    elif "F" in settings:
        blocks.print_json(call, "nodes", {u.node.name: _attributes(u, call) for u in chosen})
    elif "S" in settings:
        call.print(*(_jobs_table if "j" in settings else _table)(chosen))
    else:
        for use in chosen:
            found = _attributes(use, call)
            found |= {"jobs": ", ".join(found["jobs"])} if "jobs" in found else {}
            call.print(use.node.name, *blocks.lines(found, 5, wrap=False), "")
    return int(bool(unknown))


def _state(use: NodeUse) -> str:
    node = use.node
    words = ["down"] * (not node.connected) + ["offline"] * bool(node.objection(node.facts))
    return ",".join(words) or ("job-busy" if use.used["cpus"] >= use.cpus else "free")


def _comment(use: NodeUse) -> str:
    return use.node.comment or ("" if use.node.connected else use.node.last_error)


def _attributes(use: NodeUse, call: Call) -> Attributes:
    node = use.node
    found = {
        "Mom": node.facts.get("hostname", node.name),
        "ntype": "PBS",
        "state": _state(use),
        "pcpus": use.cpus,
        "jobs": [ids.of_task(attempt.task, call) for attempt in use.attempts],
        "resources_available": {
            "arch": "linux",
            "host": node.name,
            "mem": f"{use.mem_bytes // 1024}kb",
            "ncpus": use.cpus,
            "ngpus": node.total_gpus,
            "vnode": node.name,
            **({"feature": ",".join(node.features)} if node.features else {}),
            **node.resources,
        },
        "resources_assigned": {
            "mem": f"{use.used['mem'] // 1024}kb",
            "ncpus": use.used["cpus"],
            "ngpus": use.used["gpus"],
        },
        "comment": _comment(use),
        "sharing": "default_shared",
    }
    return {name: value for name, value in found.items() if value not in ("", [])}


def _gigabytes(size: int) -> str:
    return f"{round(size / units.GB)}gb"


def _jobs_table(uses: list[NodeUse]) -> list[str]:
    lines = [
        "                                                        mem       ncpus   nmics   ngpus",
        "vnode           state           njobs   run   susp      f/t        f/t     f/t     f/t   jobs",
        "--------------- --------------- ------ ----- ------ ------------ ------- ------- ------- -------",
    ]
    for use in uses:
        jobs, gpus = len(use.attempts), use.node.total_gpus
        suspended = sum(attempt.task.state == State.SUSPENDED for attempt in use.attempts)
        memory = f"{_gigabytes(use.mem_bytes - use.used['mem'])}/{_gigabytes(use.mem_bytes)}"
        cores, cards = (
            f"{use.cpus - use.used['cpus']}/{use.cpus}",
            f"{gpus - use.used['gpus']}/{gpus}",
        )
        numbers = ",".join(dict.fromkeys(str(attempt.job_id) for attempt in use.attempts)) or "--"
        lines.append(
            f"{use.node.name:<15} {_state(use):<15} {jobs:6} {jobs - suspended:5} {suspended:6} "
            f"{memory:>12} {cores:>7} {'0/0':>7} {cards:>7} {numbers}"
        )
    return lines


def _table(uses: list[NodeUse]) -> list[str]:
    return [
        "vnode           state           OS       hardware host            queue        mem     ncpus   nmics   ngpus  comment",
        "--------------- --------------- -------- -------- --------------- ---------- -------- ------- ------- ------- ---------",
        *(
            f"{use.node.name:<15} {_state(use):<15} --       --       {use.node.name:<15} "
            f"--         {_gigabytes(use.mem_bytes):>8} {use.cpus:7} {0:7} {use.node.total_gpus:7} "
            f"{_comment(use) or '--'}"
            for use in uses
        ),
    ]
