"""sinfo."""

from dataclasses import dataclass

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.common.listing import NodeUsage
from portal.commands.slurm import formatting
from portal.commands.slurm.formatting import Field, duration
from scheduling.core.units import MB
from scheduling.dialects import hostlist
from scheduling.dialects.options import Option, ParsedOptions, Table
from scheduling.models import Queue

OPTIONS = Table(
    "sinfo [options]",
    Option("-p --partition", "QUEUE,...", "Only these queues."),
    Option("-n --nodes", "NODES", "Only these nodes.", hostlist.expand),
    Option("-t --states", "STATE,...", "Only nodes in these states."),
    Option("-N --Node", help="A line for each node."),
    Option("-s --summarize", help="A line for each queue."),
    Option("-l --long", help="More columns."),
    Option("-R --list-reasons", help="Why nodes are down or drained."),
    Option("-o --format", "FORMAT", "Columns by letter, such as `%P %l %D`."),
    Option("-O --Format", "FORMAT", "Columns by name, such as `partition,time,nodes`."),
    Option("-S --sort", "LETTERS", "The order, such as `P,-t`."),
    Option("-h --noheader", help="No heading."),
    Option(
        "-a --all -e --exact --local --noconvert", help="Accepted; nothing is hidden or merged."
    ),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("--usage --help", help="Print this text."),
)
_SHORT = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng"}


def node_state(usage: NodeUsage) -> str:
    node, busy = usage.node, usage.used["cpus"]
    if not node.connected:
        return "down*"
    if node.problem:
        return "draining" if busy else "drained"
    return "idle" if not busy else "allocated" if busy >= usage.cpus else "mixed"


def node_reason(usage: NodeUsage) -> str:
    """A comment explains a node that is drained or down, and no other problem."""
    node = usage.node
    comment = node.comment if node.drained or not node.connected else ""
    return (node.problem and (comment or node.problem)) or "none"


def gres(usage: NodeUsage) -> str:
    return f"gpu:{usage.node.total_gpus}" if usage.node.total_gpus else "(null)"


def max_time(queue: Queue, call: Call) -> int | None:
    """For a routing queue, that of its most generous destination."""
    limits = [
        call.config.queues[n].max_walltime_seconds for n in call.config.destinations(queue.name)
    ]
    return queue.max_walltime_seconds or (
        None if None in limits else max(filter(None, limits), default=None)
    )


@dataclass
class NodeGroup:
    """Nodes of a queue that are alike in all that is shown."""

    call: Call
    queue: Queue
    usages: list[NodeUsage]

    @property
    def usage(self) -> NodeUsage:
        return self.usages[0]

    def counts(self, *, cores: bool) -> list[int]:
        """Allocated, idle, other and total."""
        distinct = {usage.node.pk: usage for usage in self.usages}.values()
        total = sum(usage.cpus if cores else 1 for usage in distinct)
        busy = sum(usage.used["cpus"] if cores else bool(usage.used["cpus"]) for usage in distinct)
        usable = [usage for usage in distinct if not usage.node.problem]
        idle = sum(
            usage.cpus - usage.used["cpus"] if cores else not usage.used["cpus"] for usage in usable
        )
        return [busy, idle, total - busy - idle, total]

    @property
    def limit(self) -> str:
        seconds = max_time(self.queue, self.call)
        return duration(seconds) if seconds else "infinite"

    @property
    def starred(self) -> str:
        return self.queue.name + "*" * (self.queue == self.call.config.default_queue)


def _slashed(counts: list[int]) -> str:
    return "/".join(map(str, counts))


_SUMMED: list[Field[NodeGroup]] = [
    Field("D", "nodes", "NODES", lambda g: g.counts(cores=False)[3]),
    Field("A", "nodeai", "NODES(A/I)", lambda g: _slashed(g.counts(cores=False)[:2])),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", lambda g: _slashed(g.counts(cores=False))),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", lambda g: _slashed(g.counts(cores=True))),
    Field(
        "N",
        "nodelist",
        "NODELIST",
        lambda g: hostlist.fold(sorted({u.node.name for u in g.usages})),
    ),
]
FIELDS: list[Field[NodeGroup]] = [
    *_SUMMED,
    Field("P", "partition", "PARTITION", lambda g: g.starred),
    Field("R", "partitionname", "PARTITION", lambda g: g.queue.name),
    Field("a", "available", "AVAIL", lambda g: queue_state(g.queue).lower()[:5]),
    Field("l", "time", "TIMELIMIT", lambda g: g.limit, overflows=True),
    Field(
        "L",
        "defaulttime",
        "DEFAULTTIME",
        lambda g: duration(t) if (t := g.queue.default_walltime_seconds) else "n/a",
        overflows=True,
    ),
    Field("s", "size", "JOB_SIZE", lambda g: "1-infinite"),
    Field("r", "root", "ROOT", lambda g: "no"),
    Field("h", "oversubscribe", "OVERSUBSCRIBE", lambda g: "NO"),
    Field("g", "groups", "GROUPS", lambda g: "all"),
    Field("T", "statelong", "STATE", lambda g: node_state(g.usage)),
    Field("t", "statecompact", "STATE", lambda g: _SHORT.get(s := node_state(g.usage), s)),
    Field("n", "nodehost", "HOSTNAMES", lambda g: g.usage.node.name),
    Field("c", "cpus", "CPUS", lambda g: g.usage.cpus),
    Field("z", "socketcorethread", "S:C:T", lambda g: f"{g.usage.cpus}:1:1"),
    Field("m", "memory", "MEMORY", lambda g: g.usage.mem_bytes // MB),
    Field("e", "freemem", "FREE_MEM", lambda g: g.usage.node.facts.get("mem_free", 0) // MB),
    Field(
        "O",
        "cpusload",
        "CPU_LOAD",
        lambda g: "N/A" if g.usage.load is None else f"{g.usage.load:.2f}",
    ),
    Field("d", "disk", "TMP_DISK", lambda g: 0),
    Field("w", "weight", "WEIGHT", lambda g: 1),
    Field("f", "features", "AVAIL_FEATURES", lambda g: ",".join(g.usage.node.features) or "(null)"),
    Field(
        "b",
        "features_act",
        "ACTIVE_FEATURES",
        lambda g: ",".join(g.usage.node.features) or "(null)",
    ),
    Field("G", "gres", "GRES", lambda g: gres(g.usage)),
    Field("E", "reason", "REASON", lambda g: node_reason(g.usage)),
    Field("V", "cluster", "CLUSTER", lambda g: g.call.config.site.name),
    Field("", "allocmem", "ALLOCMEM", lambda g: g.usage.used["mem"] // MB),
    Field("", "gresused", "GRES_USED", lambda g: f"gpu:{g.usage.used['gpus']}"),
]


def queue_state(queue: Queue) -> str:
    return [["INACTIVE", "DRAIN"], ["DOWN", "UP"]][queue.enabled][queue.started]


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    single = _single_nodes(call, options)
    columns = _columns(call, options, single)
    groups: dict[object, NodeGroup] = {}
    for one in single:
        shown = (c.field.value(one) for c in columns if c.field and c.field not in _SUMMED)
        key = (*shown, (one.usage.node.pk, one.queue.pk) if "Node" in options else None)
        groups.setdefault(key, NodeGroup(call, one.queue, [])).usages.append(one.usage)
    rows = list(groups.values())
    formatting.sort(rows, options.get("sort", "N" if "Node" in options else ""), FIELDS)
    heading = "noheader" not in options
    if heading and "long" in options:
        call.print(call.origin.now.ctime())
    call.print(*formatting.lines(columns, rows, heading=heading))
    return 0


def _single_nodes(call: Call, options: ParsedOptions) -> list[NodeGroup]:
    usages, states = listing.load_nodes(), [word.lower() for word in options.get_list("states")]
    found = []
    for name, queue in call.config.queues.items():
        for usage in (usages[host.id] for host in call.config.hosts_of(name)):
            state = node_state(usage).rstrip("*")
            if (
                name in (options.get_list("partition") or [name])
                and usage.node.name in options.get("nodes", [usage.node.name])
                and (
                    not states
                    or any(state.startswith(s) or s in ("all", _SHORT.get(state)) for s in states)
                )
                and (usage.node.problem or "list-reasons" not in options)
            ):
                found.append(NodeGroup(call, queue, [usage]))
    return found


def _columns(
    call: Call, options: ParsedOptions, single: list[NodeGroup]
) -> list[formatting.Column[NodeGroup]]:
    if "Format" in options:
        return formatting.columns_by_name(options["Format"], FIELDS)
    queue = max([9, *(len(one.starred) for one in single)])
    node = max([8, *(len(one.usage.node.name) for one in single)])
    usual = call.environment.get("SINFO_FORMAT") or f"%{queue}P %.5a %.10l %.6D %.6t %N"
    if "list-reasons" in options:
        usual = f"%{max([40, *(len(node_reason(one.usage)) for one in single)])}E %N"
    elif "summarize" in options:
        usual = f"%{queue}P %.5a %.10l %.16F %N"
    elif "Node" in options:
        more = "%.11T %4c %.8z %.6m %.8d %.6w %.8f %20E" if "long" in options else "%6t"
        usual = f"%{node}N  %.6D %.{queue}P {more}"
    elif "long" in options:
        usual = f"%{queue}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"
    return formatting.columns_by_letter(options.get("format", usual), FIELDS)
