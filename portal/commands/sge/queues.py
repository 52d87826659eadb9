"""`qstat -f`, `-F` and `-g c`. A queue instance is a queue on one node."""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import NamedTuple

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.common.listing import NodeUse
from portal.commands.sge import layout, rows, xml
from scheduling.core.errors import printable
from scheduling.dialects.options import Settings
from scheduling.dialects.sge import arch_name
from scheduling.models import Task

FULL = ("f", "F", "explain")  # The options that put jobs under their queue instances.
_PENDING = " - PENDING JOBS" * 5


class Instance(NamedTuple):
    queue: str
    use: NodeUse
    disabled: bool

    @property
    def name(self) -> str:
        return f"{self.queue}@{self.use.node.name}"

    @property
    def used(self) -> int:
        return sum(attempt.ncpus for attempt in self.use.attempts if attempt.queue == self.queue)

    @property
    def states(self) -> str:
        return "d" * self.disabled + "u" * (not self.use.node.connected)


def instances(call: Call, patterns: list[str]) -> list[Instance]:
    uses, config = listing.nodes(), call.config
    found = [
        Instance(name, use, not rule.started or bool(use.node.objection(use.node.facts)))
        for name, rule in config.cluster.queues.items()
        for use in (uses[host.id] for host in config.hosts_of(name))
    ]
    wanted = [p if "@" in p else f"{p}@*" for p in patterns] or ["*"]
    wanted += [
        f"{name}@*" for p in patterns if p in config.routes for name in config.destinations(p)
    ]
    return [one for one in found if any(fnmatchcase(one.name, pattern) for pattern in wanted)]


def resources(use: NodeUse) -> dict[str, object]:
    """Keyed as `qstat -F` shows them: hl for a host's load value, hc for what it has left."""
    facts = use.node.facts
    sizes = {"mem_free": facts.get("mem_free", 0), "swap_free": facts.get("swap_free", 0)}
    sizes["virtual_free"] = sum(sizes.values())
    sizes |= {"mem_total": use.mem_bytes, "swap_total": facts.get("swap_total", 0)}
    sizes["virtual_total"] = use.mem_bytes + sizes["swap_total"]
    return {
        "hl:load_avg": f"{use.load or 0:.6f}",
        "hl:arch": arch_name(facts.get("arch", "")),
        "hl:num_proc": use.cpus,
        **{f"hl:{name}": layout.size(value, 3) for name, value in sizes.items()},
        "hc:slots": use.cpus - use.used["cpus"],
        "hc:memory": layout.size(use.mem_bytes - use.used["mem"], 3),
        "hc:gpus": use.node.total_gpus - use.used["gpus"],
        "hf:hostname": use.node.name,
        **{f"hf:{name}": value for name, value in use.node.resources.items()},
    }


def resource_lines(use: NodeUse, only: list[str]) -> list[str]:
    return [
        f"{key}={value}" for key, value in resources(use).items() if not only or key[3:] in only
    ]


def show(
    call: Call, settings: Settings, found: list[Instance], running: list[Task], pending: list[Task]
) -> None:
    on = defaultdict(list)
    for task in running if settings.each(*FULL) else ():
        for node in task.attempt.node_names if task.attempt else ():
            on[f"{task.attempt and task.attempt.queue}@{node}"].append(task)
    found = [one for one in found if on[one.name] or "ne" not in settings]
    if "xml" in settings:
        queue_list = [_element(one, [rows.element(t, call) for t in on[one.name]]) for one in found]
        waiting = [rows.element(task, call) for task in pending]
        xml.print_info(call, [("queue_info", queue_list), ("job_info", waiting)])
        return
    call.print("queuename                      qtype resv/used/tot. load_avg arch          states")
    for one in found:
        use = one.use
        load, slots = "-NA-" if use.load is None else f"{use.load:.2f}", f"0/{one.used}/{use.cpus}"
        arch = arch_name(use.node.facts.get("arch", ""))
        call.print(
            "-" * 81, f"{one.name:<30.30} BIP   {slots:<14} {load:<8} {arch:<13} {one.states}"
        )
        if "explain" in settings and one.states:
            call.print(f"\t{printable(use.node.problem or 'the queue is stopped')}")
        if "F" in settings:
            call.print(*(f"\t{line}" for line in resource_lines(use, settings.listed("F"))))
        call.print(
            *(rows.under_queue(task, call, one.name.partition("@")[2]) for task in on[one.name])
        )
    if pending and settings.each(*FULL):
        call.print("", "#" * 76, _PENDING, "#" * 76, *(rows.under_queue(t, call) for t in pending))


def _element(one: Instance, jobs: list[xml.Element]) -> xml.Element:
    facts: list[xml.Element] = [
        ("name", one.name),
        ("qtype", "BIP"),
        ("slots_used", one.used),
        ("slots_resv", 0),
        ("slots_total", one.use.cpus),
        ("load_avg", one.use.load),
        ("arch", arch_name(one.use.node.facts.get("arch", ""))),
        ("state", one.states or None),
    ]
    return "Queue-List", facts + jobs


def summarise(call: Call, found: list[Instance], *, as_xml: bool) -> None:
    lines = [
        "CLUSTER QUEUE                   CQLOAD   USED    RES  AVAIL  TOTAL aoACDS  cdsuE  ",
        "-" * 80,
    ]
    elements: list[xml.Element] = []
    for queue in dict.fromkeys(one.queue for one in found):
        own = [one for one in found if one.queue == queue]
        total = sum(one.use.cpus for one in own)
        counts = {
            "used": sum(one.used for one in own),
            "resv": 0,
            "available": sum(one.use.cpus - one.use.used["cpus"] for one in own if not one.states),
            "total": total,
            "temp_disabled": 0,
            "manual_intervention": sum(one.use.cpus for one in own if one.states),
        }
        load = sum(one.use.load or 0 for one in own) / max(total, 1)
        lines.append(f"{queue:<30.30} {load:7.2f} " + "".join(f"{n:6} " for n in counts.values()))
        elements.append(
            ("cluster_queue_summary", [("name", queue), ("load", f"{load:.5f}"), *counts.items()])
        )
    if as_xml:
        xml.print_info(call, elements)
    else:
        call.print(*lines)
