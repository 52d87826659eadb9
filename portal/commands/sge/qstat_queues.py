"""Grid Engine's views by queue: `qstat -f`, `qstat -F` and `qstat -g c`."""

from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from portal.commands.common.call import Call
from portal.commands.common.node_usage import NodeUsage, load_nodes
from portal.commands.common.pending_rows import ListedTask
from portal.commands.common.sorted_lines import SortedLines
from portal.commands.sge import formatting, qstat_rows, xml
from scheduling.core.errors import printable
from scheduling.core.states import ACTIVE
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.sge import arch_name

FULL_FORMAT_OPTIONS = (
    "f",
    "F",
    "explain",
)  # The options that put jobs under their queue instances.
_HEADING = "queuename                      qtype resv/used/tot. load_avg arch          states"
_PENDING = " - PENDING JOBS" * 5
_TOPOLOGY = {"m_socket": "sockets", "m_core": "cores", "m_thread": "cpus"}  # The facts for these.


class QueueInstance(NamedTuple):
    """A queue on one node, which Grid Engine names `queue@node`."""

    queue: str
    usage: NodeUsage
    disabled: bool

    @property
    def name(self) -> str:
        return f"{self.queue}@{self.usage.node.name}"

    @property
    def used(self) -> int:
        """The slots that this queue's jobs use on the node."""
        return self.usage.slots(self.queue)

    @property
    def states(self) -> str:
        """The state letters: d for disabled, and u for unreachable."""
        return ("d" if self.disabled else "") + ("" if self.usage.node.connected else "u")


def instances(call: Call, patterns: list[str]) -> list[QueueInstance]:
    """Return the queue instances that match the patterns of -q, or all if there are none."""
    config = call.config
    full_patterns = []
    for pattern in patterns or ["*"]:
        full_patterns.append(pattern if "@" in pattern else f"{pattern}@*")
        if pattern in config.routes:
            full_patterns += [f"{name}@*" for name in config.destinations(pattern)]
    usages = load_nodes()
    matching = []
    for name, queue in config.cluster.queues.items():
        for host in config.hosts_of(name):
            usage = usages[host.id]
            disabled = not queue.started or bool(usage.node.unavailable_reason(usage.node.facts))
            instance = QueueInstance(name, usage, disabled)
            if any(fnmatchcase(instance.name, pattern) for pattern in full_patterns):
                matching.append(instance)
    return matching


def resources(usage: NodeUsage) -> dict[str, object]:
    """Return a node's resources as `qstat -F` names them.

    The prefix is hl for a load value, hc for what is left of a consumable, and hf for a fixed
    value.
    """
    facts, gpus = usage.node.facts, usage.gpus_by_type
    sizes = {"mem_free": facts.get("mem_free", 0), "swap_free": facts.get("swap_free", 0)}
    sizes["virtual_free"] = sum(sizes.values())
    sizes |= {"mem_total": usage.mem_bytes, "swap_total": facts.get("swap_total", 0)}
    sizes["virtual_total"] = usage.mem_bytes + sizes["swap_total"]
    return {
        "hl:load_avg": f"{usage.load or 0:.6f}",
        "hl:arch": arch_name(facts.get("arch", "")),
        "hl:num_proc": usage.cpus,
        **{f"hl:{name}": formatting.size(value, 3) for name, value in sizes.items()},
        "hc:slots": usage.cpus - usage.used["cpus"],
        "hc:memory": formatting.size(usage.mem_bytes - usage.used["mem"], 3),
        "hc:gpus": usage.node.total_gpus - usage.used["gpus"],
        **{f"hc:gpus_{name}": count - used for name, (count, used) in gpus.items()},
        **({"hf:gpu_type": ",".join(gpus)} if gpus else {}),
        **{f"hl:{name}": facts[fact] for name, fact in _TOPOLOGY.items() if usage.node.topology},
        "hf:hostname": usage.node.name,
        **{f"hf:{name}": value for name, value in usage.node.resources.items()},
    }


def resource_lines(usage: NodeUsage, names: list[str]) -> list[str]:
    """Return a line for each of the node's resources with these names, or for all of them."""
    return [
        f"{key}={value}"
        for key, value in resources(usage).items()
        if not names or key.partition(":")[2] in names
    ]


def show(
    call: Call, options: ParsedOptions, instances: list[QueueInstance], tasks: Iterable[ListedTask]
) -> None:
    """Print the queue instances. In the full format, each is followed by its running jobs."""
    full_format = options.has_any(*FULL_FORMAT_OPTIONS)
    as_xml = "xml" in options

    def text(task: ListedTask, node: str = "") -> str:
        if as_xml:
            return xml.to_text(qstat_rows.element(task, call), 3 if node else 2)
        return qstat_rows.under_queue(task, call, node)

    running: defaultdict[str, list[str]] = defaultdict(list)  # By queue instance.
    with SortedLines() as pending:
        for task in tasks if full_format or as_xml else ():
            if task.state not in ACTIVE:
                pending.add([0], [text(task)])
            elif full_format and task.attempt:
                for node in task.attempt.node_names:
                    running[f"{task.attempt.queue}@{node}"].append(text(task, node))
        if "ne" in options:
            instances = [instance for instance in instances if running[instance.name]]

        if as_xml:
            queue_list = (_element(instance, running[instance.name]) for instance in instances)
            xml.print_info(call, [("queue_info", queue_list), ("job_info", xml.Written(pending))])
            return
        call.print(_HEADING)
        for instance in instances:
            _print_instance(call, options, instance)
            call.print(*running[instance.name])
        if pending:
            call.print("", "#" * 76, _PENDING, "#" * 76)
            call.print_each(pending)


def _print_instance(call: Call, options: ParsedOptions, instance: QueueInstance) -> None:
    usage = instance.usage
    load = "-NA-" if usage.load is None else f"{usage.load:.2f}"
    slots = f"0/{instance.used}/{usage.cpus}"
    arch = arch_name(usage.node.facts.get("arch", ""))
    call.print("-" * 81)
    call.print(f"{instance.name:<30.30} BIP   {slots:<14} {load:<8} {arch:<13} {instance.states}")
    if "explain" in options and instance.states:
        call.print(f"\t{printable(usage.node.problem or 'the queue is stopped')}")
    if "F" in options:
        call.print(*(f"\t{line}" for line in resource_lines(usage, options.get_list("F"))))


def _element(instance: QueueInstance, task_texts: list[str]) -> xml.Element:
    facts: list[xml.Element] = [
        ("name", instance.name),
        ("qtype", "BIP"),
        ("slots_used", instance.used),
        ("slots_resv", 0),
        ("slots_total", instance.usage.cpus),
        ("load_avg", instance.usage.load),
        ("arch", arch_name(instance.usage.node.facts.get("arch", ""))),
        ("state", instance.states or None),
    ]
    texts = [xml.to_text(fact, 3) for fact in facts if fact[1] is not None]
    return "Queue-List", xml.Written(texts + task_texts)


def print_summary(call: Call, instances: list[QueueInstance], *, as_xml: bool) -> None:
    """Print `qstat -g c`: the load and slots of each cluster queue."""
    lines = [
        "CLUSTER QUEUE                   CQLOAD   USED    RES  AVAIL  TOTAL aoACDS  cdsuE  ",
        "-" * 80,
    ]
    elements: list[xml.Element] = []
    for queue in dict.fromkeys(instance.queue for instance in instances):
        members = [instance for instance in instances if instance.queue == queue]
        usable = [instance.usage for instance in members if not instance.states]
        total = sum(instance.usage.cpus for instance in members)
        counts = {
            "used": sum(instance.used for instance in members),
            "resv": 0,
            "available": sum(usage.cpus - usage.used["cpus"] for usage in usable),
            "total": total,
            "temp_disabled": 0,
            "manual_intervention": sum(
                instance.usage.cpus for instance in members if instance.states
            ),
        }
        load = sum(instance.usage.load or 0 for instance in members) / max(total, 1)
        lines.append(f"{queue:<30.30} {load:7.2f} " + "".join(f"{n:6} " for n in counts.values()))
        elements.append(
            ("cluster_queue_summary", [("name", queue), ("load", f"{load:.5f}"), *counts.items()])
        )
    if as_xml:
        xml.print_info(call, elements)
    else:
        call.print(*lines)
