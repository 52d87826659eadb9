"""`qstat -f`, `-F` and `-g c`. A queue instance is a queue on one node."""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import NamedTuple

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.common.listing import NodeUsage
from portal.commands.sge import formatting, qstat_rows, xml
from scheduling.core.errors import printable
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.sge import arch_name
from scheduling.models import Task

FULL_FORMAT_OPTIONS = (
    "f",
    "F",
    "explain",
)  # The options that put jobs under their queue instances.
_PENDING = " - PENDING JOBS" * 5


class QueueInstance(NamedTuple):
    queue: str
    usage: NodeUsage
    disabled: bool

    @property
    def name(self) -> str:
        return f"{self.queue}@{self.usage.node.name}"

    @property
    def used(self) -> int:
        return sum(attempt.ncpus for attempt in self.usage.attempts if attempt.queue == self.queue)

    @property
    def states(self) -> str:
        return "d" * self.disabled + "u" * (not self.usage.node.connected)


def instances(call: Call, patterns: list[str]) -> list[QueueInstance]:
    usages, config = listing.load_nodes(), call.config
    found = [
        QueueInstance(name, usage, not rule.started or bool(usage.node.objection(usage.node.facts)))
        for name, rule in config.cluster.queues.items()
        for usage in (usages[host.id] for host in config.hosts_of(name))
    ]
    wanted = [p if "@" in p else f"{p}@*" for p in patterns] or ["*"]
    wanted += [
        f"{name}@*" for p in patterns if p in config.routes for name in config.destinations(p)
    ]
    return [one for one in found if any(fnmatchcase(one.name, pattern) for pattern in wanted)]


def resources(usage: NodeUsage) -> dict[str, object]:
    """Keyed as `qstat -F` shows them: hl for a host's load value, hc for what it has left."""
    facts = usage.node.facts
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
        "hf:hostname": usage.node.name,
        **{f"hf:{name}": value for name, value in usage.node.resources.items()},
    }


def resource_lines(usage: NodeUsage, only: list[str]) -> list[str]:
    return [
        f"{key}={value}" for key, value in resources(usage).items() if not only or key[3:] in only
    ]


def show(
    call: Call,
    options: ParsedOptions,
    found: list[QueueInstance],
    running: list[Task],
    pending: list[Task],
) -> None:
    on = defaultdict(list)
    for task in running if options.occurrences(*FULL_FORMAT_OPTIONS) else ():
        for node in task.attempt.node_names if task.attempt else ():
            on[f"{task.attempt and task.attempt.queue}@{node}"].append(task)
    found = [one for one in found if on[one.name] or "ne" not in options]
    if "xml" in options:
        queue_list = [
            _element(one, [qstat_rows.element(t, call) for t in on[one.name]]) for one in found
        ]
        waiting = [qstat_rows.element(task, call) for task in pending]
        xml.print_info(call, [("queue_info", queue_list), ("job_info", waiting)])
        return
    call.print("queuename                      qtype resv/used/tot. load_avg arch          states")
    for one in found:
        usage = one.usage
        load, slots = (
            "-NA-" if usage.load is None else f"{usage.load:.2f}",
            f"0/{one.used}/{usage.cpus}",
        )
        arch = arch_name(usage.node.facts.get("arch", ""))
        call.print(
            "-" * 81, f"{one.name:<30.30} BIP   {slots:<14} {load:<8} {arch:<13} {one.states}"
        )
        if "explain" in options and one.states:
            call.print(f"\t{printable(usage.node.problem or 'the queue is stopped')}")
        if "F" in options:
            call.print(*(f"\t{line}" for line in resource_lines(usage, options.get_list("F"))))
        call.print(
            *(
                qstat_rows.under_queue(task, call, one.name.partition("@")[2])
                for task in on[one.name]
            )
        )
    if pending and options.occurrences(*FULL_FORMAT_OPTIONS):
        call.print(
            "", "#" * 76, _PENDING, "#" * 76, *(qstat_rows.under_queue(t, call) for t in pending)
        )


def _element(one: QueueInstance, jobs: list[xml.Element]) -> xml.Element:
    facts: list[xml.Element] = [
        ("name", one.name),
        ("qtype", "BIP"),
        ("slots_used", one.used),
        ("slots_resv", 0),
        ("slots_total", one.usage.cpus),
        ("load_avg", one.usage.load),
        ("arch", arch_name(one.usage.node.facts.get("arch", ""))),
        ("state", one.states or None),
    ]
    return "Queue-List", facts + jobs


def print_summary(call: Call, found: list[QueueInstance], *, as_xml: bool) -> None:
    lines = [
        "CLUSTER QUEUE                   CQLOAD   USED    RES  AVAIL  TOTAL aoACDS  cdsuE  ",
        "-" * 80,
    ]
    elements: list[xml.Element] = []
    for queue in dict.fromkeys(one.queue for one in found):
        own = [one for one in found if one.queue == queue]
        total = sum(one.usage.cpus for one in own)
        counts = {
            "used": sum(one.used for one in own),
            "resv": 0,
            "available": sum(
                one.usage.cpus - one.usage.used["cpus"] for one in own if not one.states
            ),
            "total": total,
            "temp_disabled": 0,
            "manual_intervention": sum(one.usage.cpus for one in own if one.states),
        }
        load = sum(one.usage.load or 0 for one in own) / max(total, 1)
        lines.append(f"{queue:<30.30} {load:7.2f} " + "".join(f"{n:6} " for n in counts.values()))
        elements.append(
            ("cluster_queue_summary", [("name", queue), ("load", f"{load:.5f}"), *counts.items()])
        )
    if as_xml:
        xml.print_info(call, elements)
    else:
        call.print(*lines)
