"""sinfo."""

from dataclasses import dataclass

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.common.listing import NodeUse
from portal.commands.slurm import layout
from portal.commands.slurm.layout import Field, duration
from scheduling.core.units import MB
from scheduling.dialects import hostlist
from scheduling.dialects.options import Option, Settings, Table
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


def node_state(use: NodeUse) -> str:
    node, busy = use.node, use.used["cpus"]
    if not node.connected:
        return "down*"
    if node.problem:
        return "draining" if busy else "drained"
    return "idle" if not busy else "allocated" if busy >= use.cpus else "mixed"


def node_reason(use: NodeUse) -> str:
    """A comment explains a node that is drained or down, and no other problem."""
    node = use.node
    comment = node.comment if node.drained or not node.connected else ""
    return (node.problem and (comment or node.problem)) or "none"


def gres(use: NodeUse) -> str:
    return f"gpu:{use.node.total_gpus}" if use.node.total_gpus else "(null)"


def max_time(queue: Queue, call: Call) -> int | None:
    """For a routing queue, that of its most generous destination."""
    limits = [
        call.config.queues[n].max_walltime_seconds for n in call.config.destinations(queue.name)
    ]
    return queue.max_walltime_seconds or (
        None if None in limits else max(filter(None, limits), default=None)
    )


@dataclass
class Group:
    """Nodes of a queue that are alike in all that is shown."""

    call: Call
    queue: Queue
    uses: list[NodeUse]

    @property
    def use(self) -> NodeUse:
        return self.uses[0]

    def counts(self, *, cores: bool) -> list[int]:
        """Allocated, idle, other and total."""
        distinct = {use.node.pk: use for use in self.uses}.values()
        total = sum(use.cpus if cores else 1 for use in distinct)
        busy = sum(use.used["cpus"] if cores else bool(use.used["cpus"]) for use in distinct)
        usable = [use for use in distinct if not use.node.problem]
        idle = sum(use.cpus - use.used["cpus"] if cores else not use.used["cpus"] for use in usable)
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


_SUMMED: list[Field[Group]] = [
    Field("D", "nodes", "NODES", lambda g: g.counts(cores=False)[3]),
    Field("A", "nodeai", "NODES(A/I)", lambda g: _slashed(g.counts(cores=False)[:2])),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", lambda g: _slashed(g.counts(cores=False))),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", lambda g: _slashed(g.counts(cores=True))),
    Field(
        "N", "nodelist", "NODELIST", lambda g: hostlist.fold(sorted({u.node.name for u in g.uses}))
    ),
]
FIELDS: list[Field[Group]] = [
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
    Field("T", "statelong", "STATE", lambda g: node_state(g.use)),
    Field("t", "statecompact", "STATE", lambda g: _SHORT.get(s := node_state(g.use), s)),
    Field("n", "nodehost", "HOSTNAMES", lambda g: g.use.node.name),
    Field("c", "cpus", "CPUS", lambda g: g.use.cpus),
    Field("z", "socketcorethread", "S:C:T", lambda g: f"{g.use.cpus}:1:1"),
    Field("m", "memory", "MEMORY", lambda g: g.use.mem_bytes // MB),
    Field("e", "freemem", "FREE_MEM", lambda g: g.use.node.facts.get("mem_free", 0) // MB),
    Field(
        "O", "cpusload", "CPU_LOAD", lambda g: "N/A" if g.use.load is None else f"{g.use.load:.2f}"
    ),
    Field("d", "disk", "TMP_DISK", lambda g: 0),
    Field("w", "weight", "WEIGHT", lambda g: 1),
    Field("f", "features", "AVAIL_FEATURES", lambda g: ",".join(g.use.node.features) or "(null)"),
    Field(
        "b", "features_act", "ACTIVE_FEATURES", lambda g: ",".join(g.use.node.features) or "(null)"
    ),
    Field("G", "gres", "GRES", lambda g: gres(g.use)),
    Field("E", "reason", "REASON", lambda g: node_reason(g.use)),
    Field("V", "cluster", "CLUSTER", lambda g: g.call.config.site.name),
    Field("", "allocmem", "ALLOCMEM", lambda g: g.use.used["mem"] // MB),
    Field("", "gresused", "GRES_USED", lambda g: f"gpu:{g.use.used['gpus']}"),
]


def queue_state(queue: Queue) -> str:
    return [["INACTIVE", "DRAIN"], ["DOWN", "UP"]][queue.enabled][queue.started]


def run(call: Call) -> int:
    settings = call.read(OPTIONS)
    single = _single_nodes(call, settings)
    columns = _columns(call, settings, single)
    groups: dict[object, Group] = {}
    for one in single:
        shown = (c.field.value(one) for c in columns if c.field and c.field not in _SUMMED)
        key = (*shown, (one.use.node.pk, one.queue.pk) if "Node" in settings else None)
        groups.setdefault(key, Group(call, one.queue, [])).uses.append(one.use)
    rows = list(groups.values())
    layout.sort(rows, settings.get("sort", "N" if "Node" in settings else ""), FIELDS)
    heading = "noheader" not in settings
    if heading and "long" in settings:
        call.print(call.origin.now.ctime())
    call.print(*layout.lines(columns, rows, heading=heading))
    return 0


def _single_nodes(call: Call, settings: Settings) -> list[Group]:
    uses, states = listing.nodes(), [word.lower() for word in settings.listed("states")]
    found = []
    for name, queue in call.config.queues.items():
        for use in (uses[host.id] for host in call.config.hosts_of(name)):
            state = node_state(use).rstrip("*")
            if (
                name in (settings.listed("partition") or [name])
                and use.node.name in settings.get("nodes", [use.node.name])
                and (
                    not states
                    or any(state.startswith(s) or s in ("all", _SHORT.get(state)) for s in states)
                )
                and (use.node.problem or "list-reasons" not in settings)
            ):
                found.append(Group(call, queue, [use]))
    return found


def _columns(call: Call, settings: Settings, single: list[Group]) -> list[layout.Column[Group]]:
    if "Format" in settings:
        return layout.by_names(settings["Format"], FIELDS)
    queue = max([9, *(len(one.starred) for one in single)])
    node = max([8, *(len(one.use.node.name) for one in single)])
    usual = call.environment.get("SINFO_FORMAT") or f"%{queue}P %.5a %.10l %.6D %.6t %N"
    if "list-reasons" in settings:
        usual = f"%{max([40, *(len(node_reason(one.use)) for one in single)])}E %N"
    elif "summarize" in settings:
        usual = f"%{queue}P %.5a %.10l %.16F %N"
    elif "Node" in settings:
        more = "%.11T %4c %.8z %.6m %.8d %.6w %.8f %20E" if "long" in settings else "%6t"
        usual = f"%{node}N  %.6D %.{queue}P {more}"
    elif "long" in settings:
        usual = f"%{queue}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"
    return layout.by_letters(settings.get("format", usual), FIELDS)
