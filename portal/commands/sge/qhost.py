"""qhost lists the nodes with their load and memory, and optionally their queues and jobs."""

from collections import defaultdict

from portal.commands.common.call import Call
from portal.commands.common.node_usage import NodeUsage, load_nodes
from portal.commands.sge import formatting, qstat_queues, qstat_rows, xml
from scheduling import privacy
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import Option, OptionTable
from scheduling.dialects.sge import arch_name

OPTIONS = OptionTable(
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
# The title and width of each column after ARCH, by its name in the XML.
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
    options = call.parse_options(OPTIONS)
    usages = {usage.node.name: usage for usage in load_nodes(options.get_list("h")).values()}
    for name in options.get_list("h"):
        if name not in usages:
            raise RequestError(ErrorCode.HOST, f'can\'t resolve hostname "{name}"')
    chosen = [usages[name] for name in options.get_list("h") or usages]
    if "xml" in options:
        xml.print_document(call, ("qhost", map(_element, chosen)))
        return 0
    heading = _row("HOSTNAME", "ARCH", [title for title, _ in _COLUMNS.values()])
    call.print(heading, "-" * len(heading), _row("global", "-", ["-"] * len(_COLUMNS)))
    instances_on = defaultdict(list)
    for instance in qstat_queues.instances(call, []) if "q" in options else []:
        instances_on[instance.usage.node.pk].append(instance)
    users = set(options.get_list("u"))
    for usage in chosen:
        call.print(_row(usage.node.name, _arch(usage), _values(usage)))
        if "F" in options:
            call.print(
                *(
                    f"   {line}"
                    for line in qstat_queues.resource_lines(usage, options.get_list("F"))
                )
            )
        for instance in instances_on[usage.node.pk]:
            slots = f"0/{instance.used}/{usage.cpus}"
            call.print(f"   {instance.queue:<20} BIP   {slots:<13} {instance.states}")
        if options.has_any("j", "u"):
            hidden = privacy.hidden_among(call.user, (each.job_id for each in usage.attempts))
            for attempt in usage.attempts:
                if attempt.job_id not in hidden and (not users or attempt.job.account in users):
                    call.print(f"   {qstat_rows.under_queue(attempt.task, call)}")
    return 0


def _arch(usage: NodeUsage) -> str:
    return arch_name(usage.node.facts.get("arch", ""))


def _row(name: str, arch: str, values: list[str]) -> str:
    cells = (f"{v:>{width}}" for v, (_, width) in zip(values, _COLUMNS.values(), strict=True))
    return f"{name:<23} {arch:<12} {' '.join(cells)}"


def _values(usage: NodeUsage) -> list[str]:
    """Return the node's value for each of `_COLUMNS`."""
    facts = usage.node.facts
    total = formatting.size(usage.mem_bytes)
    cores = [str(usage.cpus), "-", str(usage.cpus), str(usage.cpus)]
    if usage.node.topology:
        cores[1:] = (str(facts[name]) for name in ("sockets", "cores", "cpus"))
    if usage.load is None:
        return [*cores, "-", total, "-", "-", "-"]
    swap = facts["swap_total"]
    sizes = (facts["mem_total"] - facts["mem_free"], swap, swap - facts["swap_free"])
    return [*cores, f"{usage.load:.2f}", total, *map(formatting.size, sizes)]


def _element(usage: NodeUsage) -> xml.Element:
    values = {"arch_string": _arch(usage), **dict(zip(_COLUMNS, _values(usage), strict=True))}
    return f"host name='{usage.node.name}'", [
        (f"hostvalue name='{n}'", v) for n, v in values.items()
    ]
