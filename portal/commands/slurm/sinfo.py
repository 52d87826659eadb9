"""sinfo lists partitions and the state of their nodes. To add a column, add it to `FIELDS`."""

from dataclasses import dataclass
from typing import NamedTuple

from portal.commands.common.call import Call
from portal.commands.common.node_usage import NodeUsage, load_nodes
from portal.commands.slurm import formatting
from portal.commands.slurm.formatting import Field, duration
from scheduling.core.units import MB
from scheduling.dialects import hostlist
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.models import Queue

OPTIONS = OptionTable(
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
    Option("-a --all", help="Hidden queues too."),
    Option("-e --exact --local --noconvert --hide", help="Accepted; nothing is merged."),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("--usage --help", help="Print this text."),
)
_SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng"}


def node_state(usage: NodeUsage) -> str:
    node = usage.node
    busy = usage.used["cpus"]
    if not node.connected:
        return "down*"
    if node.problem:
        return "draining" if busy else "drained"
    if not busy:
        return "idle"
    return "allocated" if busy >= usage.cpus else "mixed"


def _short_node_state(usage: NodeUsage) -> str:
    state = node_state(usage)
    return _SHORT_STATES.get(state, state)


def node_reason(usage: NodeUsage) -> str:
    """Return why the node takes no jobs. Its comment counts only if it is drained or down."""
    node = usage.node
    if not node.problem:
        return "none"
    comment = node.comment if node.drained or not node.connected else ""
    return comment or node.problem


def gres(usage: NodeUsage) -> str:
    typed = ",".join(f"gpu:{name}:{count}" for name, count in usage.node.gpus_by_type.items())
    return typed or (f"gpu:{usage.node.total_gpus}" if usage.node.total_gpus else "(null)")


def gres_used(usage: NodeUsage) -> str:
    typed = ",".join(f"gpu:{name}:{used}" for name, (_, used) in usage.gpus_by_type.items())
    return typed or f"gpu:{usage.used['gpus']}"


def max_time(queue: Queue, call: Call) -> int | None:
    """Return the queue's time limit. A routing queue without one has its destinations' longest."""
    if queue.max_walltime_seconds:
        return queue.max_walltime_seconds
    destinations = call.config.destinations(queue.name)
    limits = [call.config.queues[name].max_walltime_seconds for name in destinations]
    return None if None in limits else max(filter(None, limits), default=None)


def queue_state(queue: Queue) -> str:
    if queue.enabled:
        return "UP" if queue.started else "DOWN"
    return "DRAIN" if queue.started else "INACTIVE"


class Counts(NamedTuple):
    """A number of nodes or cores by state, which prints as A/I/O/T."""

    allocated: int
    idle: int
    total: int

    def __str__(self) -> str:
        other = self.total - self.allocated - self.idle
        return f"{self.allocated}/{self.idle}/{other}/{self.total}"


@dataclass
class NodeGroup:
    """One line of sinfo: the nodes that have the same value in every column that is not summed."""

    call: Call
    queue: Queue
    usages: list[NodeUsage]

    @property
    def usage(self) -> NodeUsage:
        """The first node, which stands for them all."""
        return self.usages[0]

    def _distinct(self) -> list[NodeUsage]:
        """Return each node once. A node is in `usages` once for each of its queues."""
        return list({usage.node.pk: usage for usage in self.usages}.values())

    @property
    def nodes(self) -> Counts:
        usages = self._distinct()
        return Counts(
            allocated=sum(1 for usage in usages if usage.used["cpus"]),
            idle=sum(1 for usage in usages if not usage.used["cpus"] and not usage.node.problem),
            total=len(usages),
        )

    @property
    def cores(self) -> Counts:
        usages = self._distinct()
        return Counts(
            allocated=sum(usage.used["cpus"] for usage in usages),
            idle=sum(usage.cpus - usage.used["cpus"] for usage in usages if not usage.node.problem),
            total=sum(usage.cpus for usage in usages),
        )

    @property
    def node_list(self) -> str:
        return hostlist.fold(sorted({usage.node.name for usage in self.usages}))

    @property
    def default_time(self) -> str:
        seconds = self.queue.default_walltime_seconds
        return duration(seconds) if seconds else "n/a"

    @property
    def features(self) -> str:
        return ",".join(self.usage.node.features) or "(null)"

    @property
    def load(self) -> str:
        return "N/A" if self.usage.load is None else f"{self.usage.load:.2f}"

    @property
    def time_limit(self) -> str:
        seconds = max_time(self.queue, self.call)
        return duration(seconds) if seconds else "infinite"

    @property
    def partition_label(self) -> str:
        is_default = self.queue == self.call.config.default_queue
        return f"{self.queue.name}*" if is_default else self.queue.name


# These fields add up a line's nodes. Nodes that differ in any other field get lines of their own.
_SUMMED_FIELDS: list[Field[NodeGroup]] = [
    Field("D", "nodes", "NODES", lambda g: g.nodes.total),
    Field("A", "nodeai", "NODES(A/I)", lambda g: f"{g.nodes.allocated}/{g.nodes.idle}"),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", lambda g: g.nodes),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", lambda g: g.cores),
    Field("N", "nodelist", "NODELIST", lambda g: g.node_list),
]
FIELDS: list[Field[NodeGroup]] = [
    *_SUMMED_FIELDS,
    Field("P", "partition", "PARTITION", lambda g: g.partition_label),
    Field("R", "partitionname", "PARTITION", lambda g: g.queue.name),
    Field("a", "available", "AVAIL", lambda g: queue_state(g.queue).lower()[:5]),
    Field("l", "time", "TIMELIMIT", lambda g: g.time_limit, overflows=True),
    Field("L", "defaulttime", "DEFAULTTIME", lambda g: g.default_time, overflows=True),
    Field("s", "size", "JOB_SIZE", lambda g: "1-infinite"),
    Field("r", "root", "ROOT", lambda g: "no"),
    Field("h", "oversubscribe", "OVERSUBSCRIBE", lambda g: "NO"),
    Field("g", "groups", "GROUPS", lambda g: ",".join(g.queue.unix_groups) or "all"),
    Field("T", "statelong", "STATE", lambda g: node_state(g.usage)),
    Field("t", "statecompact", "STATE", lambda g: _short_node_state(g.usage)),
    Field("n", "nodehost", "HOSTNAMES", lambda g: g.usage.node.name),
    Field("c", "cpus", "CPUS", lambda g: g.usage.cpus),
    Field("z", "socketcorethread", "S:C:T", lambda g: ":".join(map(str, g.usage.topology))),
    Field("X", "sockets", "SOCKETS", lambda g: g.usage.topology[0]),
    Field("Y", "cores", "CORES", lambda g: g.usage.topology[1]),
    Field("Z", "threads", "THREADS", lambda g: g.usage.topology[2]),
    Field("m", "memory", "MEMORY", lambda g: g.usage.mem_bytes // MB),
    Field("e", "freemem", "FREE_MEM", lambda g: g.usage.node.facts.get("mem_free", 0) // MB),
    Field("O", "cpusload", "CPU_LOAD", lambda g: g.load),
    Field("d", "disk", "TMP_DISK", lambda g: 0),
    Field("w", "weight", "WEIGHT", lambda g: g.usages[0].node.weight),
    Field("f", "features", "AVAIL_FEATURES", lambda g: g.features),
    Field("b", "features_act", "ACTIVE_FEATURES", lambda g: g.features),
    Field("G", "gres", "GRES", lambda g: gres(g.usage)),
    Field("E", "reason", "REASON", lambda g: node_reason(g.usage)),
    Field("V", "cluster", "CLUSTER", lambda g: g.call.config.site.name),
    Field("", "allocmem", "ALLOCMEM", lambda g: g.usage.used["mem"] // MB),
    Field("", "gresused", "GRES_USED", lambda g: gres_used(g.usage)),
]


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    singles = _select_nodes(call, options)
    columns = _columns(call, options, singles)
    by_node = "Node" in options
    distinguishing = [c.field for c in columns if c.field and c.field not in _SUMMED_FIELDS]
    groups: dict[object, NodeGroup] = {}
    for single in singles:
        key = tuple(field.value(single) for field in distinguishing)
        if by_node:
            key += (single.usage.node.pk, single.queue.pk)
        groups.setdefault(key, NodeGroup(call, single.queue, [])).usages.append(single.usage)
    rows = list(groups.values())
    rows.sort(key=formatting.sort_key(options.get("sort", "N" if by_node else ""), FIELDS))
    heading = "noheader" not in options
    if heading and "long" in options:
        call.print(call.origin.now.ctime())
    call.print(*formatting.lines(columns, [], heading=heading))
    formatting.print_rows(call, columns, rows, None)
    return 0


def _select_nodes(call: Call, options: ParsedOptions) -> list[NodeGroup]:
    """Return a group of one for each pair of queue and node that the options select."""
    states = [word.lower() for word in options.get_list("states")]
    queues = options.get_list("partition")
    names = set(options.get("nodes", ()))
    usages = load_nodes()
    singles = []
    for name, queue in call.config.queues.items():
        if name not in queues and (queues or (queue.hidden and "all" not in options)):
            continue
        for host in call.config.hosts_of(name):
            usage = usages[host.id]
            if "nodes" in options and usage.node.name not in names:
                continue
            if states and not _is_in_states(usage, states):
                continue
            if usage.node.problem or "list-reasons" not in options:
                singles.append(NodeGroup(call, queue, [usage]))
    return singles


def _is_in_states(usage: NodeUsage, states: list[str]) -> bool:
    state = node_state(usage).rstrip("*")
    return any(state.startswith(s) or s in ("all", _SHORT_STATES.get(state)) for s in states)


def _columns(
    call: Call, options: ParsedOptions, singles: list[NodeGroup]
) -> list[formatting.Column[NodeGroup]]:
    if "Format" in options:
        return formatting.columns_by_name(options["Format"], FIELDS)
    queue_width = max([9, *(len(each.partition_label) for each in singles)])
    node_width = max([8, *(len(each.usage.node.name) for each in singles)])
    if "list-reasons" in options:
        reason_width = max([40, *(len(node_reason(each.usage)) for each in singles)])
        layout = f"%{reason_width}E %N"
    elif "summarize" in options:
        layout = f"%{queue_width}P %.5a %.10l %.16F %N"
    elif "Node" in options:
        more = "%.11T %4c %.8z %.6m %.8d %.6w %.8f %20E" if "long" in options else "%6t"
        layout = f"%{node_width}N  %.6D %.{queue_width}P {more}"
    elif "long" in options:
        layout = f"%{queue_width}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"
    else:
        layout = call.environment.get("SINFO_FORMAT") or f"%{queue_width}P %.5a %.10l %.6D %.6t %N"
    return formatting.columns_by_letter(options.get("format", layout), FIELDS)
