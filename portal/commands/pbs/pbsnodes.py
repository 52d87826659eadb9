"""pbsnodes lists nodes, and lets admins take them offline and bring them back."""
# ruff: noqa: E501  (Table headings are kept whole.)

from portal.commands.common.call import Call
from portal.commands.common.node_usage import NodeUsage, load_nodes
from portal.commands.pbs import ids, long_format
from portal.commands.pbs.attributes import Attributes
from scheduling.cluster import draining
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import State
from scheduling.dialects.options import Option, OptionTable, one_of
from scheduling.sitefile import node_tables

OPTIONS = OptionTable(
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
_TOPOLOGY = ("sockets", "cores_per_socket", "threads_per_core")


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    try:
        names = node_tables.expand(options.operands)
    except ValueError as error:
        raise RequestError(ErrorCode.VALUE, str(error)) from None
    by_name = {usage.node.name: usage for usage in load_nodes(names).values()}
    unknown = [name for name in names if name not in by_name]
    call.print_error(*(f"Node: {name},  Error: Unknown node " for name in unknown))
    usages = [by_name[name] for name in names or by_name if name in by_name]
    if options.has_any("o", "r", "C"):
        if not options.operands:
            raise RequestError(ErrorCode.OPTION, "name the nodes")
        drained = "o" in options if options.has_any("o", "r") else None
        node_ids = [usage.node.pk for usage in usages]
        draining.set_state_as_user(node_ids, call.user, drained, options.get("C"))
    elif "l" in options:
        for usage in usages:
            if usage.node.problem:
                call.print(f"{usage.node.name:<20} {_state(usage):<20} {_comment(usage)}")
    elif "F" in options:
        described = ((usage.node.name, _attributes(usage, call)) for usage in usages)
        long_format.print_json(call, "nodes", described)
    elif "S" in options:
        lines = _jobs_table(usages) if "j" in options else _table(usages)
        call.print_each(lines)
    else:
        for usage in usages:
            attributes = _attributes(usage, call)
            if "jobs" in attributes:
                attributes["jobs"] = ", ".join(attributes["jobs"])
            call.print(usage.node.name, *long_format.lines(attributes, 5, wrap=False), "")
    return 1 if unknown else 0


def _state(usage: NodeUsage) -> str:
    node = usage.node
    words = []
    if not node.connected:
        words.append("down")
    if node.unavailable_reason(node.facts):
        words.append("offline")
    return ",".join(words) or ("job-busy" if usage.used["cpus"] >= usage.cpus else "free")


def _comment(usage: NodeUsage) -> str:
    return usage.node.comment or ("" if usage.node.connected else usage.node.last_error)


def _attributes(usage: NodeUsage, call: Call) -> Attributes:
    node, gpus = usage.node, usage.gpus_by_type
    attributes = {
        "Mom": node.facts.get("hostname", node.name),
        "ntype": "PBS",
        "state": _state(usage),
        "pcpus": max(node.facts.get("cpus", 0) if node.topology else 0, usage.cpus),
        "jobs": [ids.task_id(attempt.task, call) for attempt in usage.attempts],
        "resources_available": {
            "arch": "linux",
            "host": node.name,
            "mem": f"{usage.mem_bytes // 1024}kb",
            "ncpus": usage.cpus,
            "ngpus": node.total_gpus,
            **{f"ngpus_{name}": count for name, (count, _) in gpus.items()},
            **({"gpu_type": ",".join(gpus)} if gpus else {}),
            **dict(zip(_TOPOLOGY, node.topology or (), strict=False)),
            "vnode": node.name,
            **({"feature": ",".join(node.features)} if node.features else {}),
            **node.resources,
        },
        "resources_assigned": {
            "mem": f"{usage.used['mem'] // 1024}kb",
            "ncpus": usage.used["cpus"],
            "ngpus": usage.used["gpus"],
            **{f"ngpus_{name}": used for name, (_, used) in gpus.items()},
        },
        "comment": _comment(usage),
        "sharing": "default_shared",
    }
    return {name: value for name, value in attributes.items() if value not in ("", [])}


def _gigabytes(size: int) -> str:
    return f"{round(size / units.GB)}gb"


def _jobs_table(usages: list[NodeUsage]) -> list[str]:
    lines = [
        "                                                        mem       ncpus   nmics   ngpus",
        "vnode           state           njobs   run   susp      f/t        f/t     f/t     f/t   jobs",
        "--------------- --------------- ------ ----- ------ ------------ ------- ------- ------- -------",
    ]
    for usage in usages:
        jobs = len(usage.attempts)
        suspended = sum(attempt.task.state == State.SUSPENDED for attempt in usage.attempts)
        memory = f"{_gigabytes(usage.mem_bytes - usage.used['mem'])}/{_gigabytes(usage.mem_bytes)}"
        cores = f"{usage.cpus - usage.used['cpus']}/{usage.cpus}"
        gpus = f"{usage.node.total_gpus - usage.used['gpus']}/{usage.node.total_gpus}"
        job_ids = ",".join(dict.fromkeys(str(attempt.job_id) for attempt in usage.attempts)) or "--"
        lines.append(
            f"{usage.node.name:<15} {_state(usage):<15} {jobs:6} {jobs - suspended:5} {suspended:6} "
            f"{memory:>12} {cores:>7} {'0/0':>7} {gpus:>7} {job_ids}"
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
