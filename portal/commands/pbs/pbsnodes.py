"""pbsnodes."""
# ruff: noqa: E501  (Table headings are kept whole.)

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.common.listing import NodeUsage
from portal.commands.pbs import ids, long_format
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
    options = call.parse_options(OPTIONS)
    by_name = {usage.node.name: usage for usage in listing.load_nodes(options.operands).values()}
    unknown = [name for name in options.operands if name not in by_name]
    call.print_error(*(f"Node: {name},  Error: Unknown node " for name in unknown))
    chosen = [by_name[name] for name in options.operands or by_name if name in by_name]
    if options.occurrences("o", "r", "C"):
        if not options.operands:
            raise RequestError(ErrorCode.OPTION, "name the nodes")
        drained = "o" in options if options.occurrences("o", "r") else None
        draining.set_state(
            [usage.node.pk for usage in chosen], call.user, drained, options.get("C")
        )
    elif "l" in options:
        troubled = [usage for usage in chosen if usage.node.problem]
        call.print(*(f"{u.node.name:<20} {_state(u):<20} {_comment(u)}" for u in troubled))
    elif "F" in options:
        long_format.print_json(call, "nodes", {u.node.name: _attributes(u, call) for u in chosen})
    elif "S" in options:
        call.print(*(_jobs_table if "j" in options else _table)(chosen))
    else:
        for usage in chosen:
            found = _attributes(usage, call)
            found |= {"jobs": ", ".join(found["jobs"])} if "jobs" in found else {}
            call.print(usage.node.name, *long_format.lines(found, 5, wrap=False), "")
    return int(bool(unknown))


def _state(usage: NodeUsage) -> str:
    node = usage.node
    words = ["down"] * (not node.connected) + ["offline"] * bool(node.objection(node.facts))
    return ",".join(words) or ("job-busy" if usage.used["cpus"] >= usage.cpus else "free")


def _comment(usage: NodeUsage) -> str:
    return usage.node.comment or ("" if usage.node.connected else usage.node.last_error)


def _attributes(usage: NodeUsage, call: Call) -> Attributes:
    node = usage.node
    found = {
        "Mom": node.facts.get("hostname", node.name),
        "ntype": "PBS",
        "state": _state(usage),
        "pcpus": usage.cpus,
        "jobs": [ids.task_id(attempt.task, call) for attempt in usage.attempts],
        "resources_available": {
            "arch": "linux",
            "host": node.name,
            "mem": f"{usage.mem_bytes // 1024}kb",
            "ncpus": usage.cpus,
            "ngpus": node.total_gpus,
            "vnode": node.name,
            **({"feature": ",".join(node.features)} if node.features else {}),
            **node.resources,
        },
        "resources_assigned": {
            "mem": f"{usage.used['mem'] // 1024}kb",
            "ncpus": usage.used["cpus"],
            "ngpus": usage.used["gpus"],
        },
        "comment": _comment(usage),
        "sharing": "default_shared",
    }
    return {name: value for name, value in found.items() if value not in ("", [])}


def _gigabytes(size: int) -> str:
    return f"{round(size / units.GB)}gb"


def _jobs_table(usages: list[NodeUsage]) -> list[str]:
    lines = [
        "                                                        mem       ncpus   nmics   ngpus",
        "vnode           state           njobs   run   susp      f/t        f/t     f/t     f/t   jobs",
        "--------------- --------------- ------ ----- ------ ------------ ------- ------- ------- -------",
    ]
    for usage in usages:
        jobs, gpus = len(usage.attempts), usage.node.total_gpus
        suspended = sum(attempt.task.state == State.SUSPENDED for attempt in usage.attempts)
        memory = f"{_gigabytes(usage.mem_bytes - usage.used['mem'])}/{_gigabytes(usage.mem_bytes)}"
        cores, cards = (
            f"{usage.cpus - usage.used['cpus']}/{usage.cpus}",
            f"{gpus - usage.used['gpus']}/{gpus}",
        )
        numbers = ",".join(dict.fromkeys(str(attempt.job_id) for attempt in usage.attempts)) or "--"
        lines.append(
            f"{usage.node.name:<15} {_state(usage):<15} {jobs:6} {jobs - suspended:5} {suspended:6} "
            f"{memory:>12} {cores:>7} {'0/0':>7} {cards:>7} {numbers}"
        )
    return lines


def _table(usages: list[NodeUsage]) -> list[str]:
    return [
        "vnode           state           OS       hardware host            queue        mem     ncpus   nmics   ngpus  comment",
        "--------------- --------------- -------- -------- --------------- ---------- -------- ------- ------- ------- ---------",
        *(
            f"{usage.node.name:<15} {_state(usage):<15} --       --       {usage.node.name:<15} "
            f"--         {_gigabytes(usage.mem_bytes):>8} {usage.cpus:7} {0:7} {usage.node.total_gpus:7} "
            f"{_comment(usage) or '--'}"
            for usage in usages
        ),
    ]
