"""qhost."""

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.common.listing import NodeUse
from portal.commands.sge import layout, queues, rows, xml
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import Option, Table
from scheduling.dialects.sge import arch_name

OPTIONS = Table(
    "qhost [options]",
    Option("-h", "NODE,...", "Only these nodes."),
    Option("-q", help="Add each node's queues."),
    Option("-j", help="Add each node's jobs."),
    Option("-u", "USER,...", "Add these users' jobs."),
    Option("-F", "[RESOURCE,...]", "Add each node's resources."),
    Option("-xml", help="As XML."),
    Option("--help -help", help="Print this text."),
    whole_words=True,
)
_COLUMNS = {
    "num_proc": ("NCPU", 4),
    "m_socket": ("NSOC", 4),
    "m_core": ("NCOR", 4),
    "m_thread": ("NTHR", 4),
    "load_avg": ("LOAD", 5),
    "mem_total": ("MEMTOT", 7),
    "mem_used": ("MEMUSE", 7),
    "swap_total": ("SWAPTO", 7),
    "swap_used": ("SWAPUS", 7),
}


def run(call: Call) -> int:
    settings = call.read(OPTIONS)
    uses = {use.node.name: use for use in listing.nodes(settings.listed("h")).values()}
    for name in settings.listed("h"):
        if name not in uses:
            raise RequestError(ErrorCode.HOST, f'can\'t resolve hostname "{name}"')
    chosen = [uses[name] for name in settings.listed("h") or uses]
    if "xml" in settings:
        xml.print_document(call, ("qhost", [_element(use) for use in chosen]))
        return 0
    heading = _row("HOSTNAME", "ARCH", [title for title, _ in _COLUMNS.values()])
    call.print(heading, "-" * len(heading), _row("global", "-", ["-"] * len(_COLUMNS)))
    instances = queues.instances(call, []) if "q" in settings else []
    for use in chosen:
        call.print(_row(use.node.name, _arch(use), _values(use)))
        if "F" in settings:
            call.print(*(f"   {line}" for line in queues.resource_lines(use, settings.listed("F"))))
        for one in (one for one in instances if one.use.node == use.node):
            call.print(f"   {one.queue:<20} BIP   {f'0/{one.used}/{use.cpus}':<13} {one.states}")
        for attempt in use.attempts if settings.each("j", "u") else ():
            if attempt.job.account in (settings.listed("u") or [attempt.job.account]):
                call.print(f"   {rows.under_queue(attempt.task, call)}")
    return 0


def _arch(use: NodeUse) -> str:
    return arch_name(use.node.facts.get("arch", ""))


def _row(name: str, arch: str, values: list[str]) -> str:
    cells = (f"{v:>{width}}" for v, (_, width) in zip(values, _COLUMNS.values(), strict=True))
    return f"{name:<23} {arch:<12} {' '.join(cells)}"


def _values(use: NodeUse) -> list[str]:
    facts, total = use.node.facts, layout.size(use.mem_bytes)
    cores = [str(use.cpus), "-", str(use.cpus), str(use.cpus)]
    if use.load is None:
        return [*cores, "-", total, "-", "-", "-"]
    swap = facts["swap_total"]
    sizes = (facts["mem_total"] - facts["mem_free"], swap, swap - facts["swap_free"])
    return [*cores, f"{use.load:.2f}", total, *map(layout.size, sizes)]


def _element(use: NodeUse) -> xml.Element:
    values = {"arch_string": _arch(use), **dict(zip(_COLUMNS, _values(use), strict=True))}
    return f"host name='{use.node.name}'", [(f"hostvalue name='{n}'", v) for n, v in values.items()]
