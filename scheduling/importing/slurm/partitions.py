"""The partitions of slurm.conf, which become queues."""

import re
from collections.abc import Callable
from operator import add
from typing import Any

from scheduling.core.units import format_duration
from scheduling.dialects import hostlist
from scheduling.dialects.options import one_of
from scheduling.dialects.slurm.parsers import time_limit
from scheduling.importing.slurm.reading import Conf
from scheduling.importing.slurm.settings import (
    DROPPED,
    PARTLY,
    Record,
    Tables,
    Value,
    bound,
    count,
    words,
    yes_or_no,
)
from scheduling.models import Qos

_MEMORY = {
    "defmempercpu": "default_mem_per_core",
    "maxmempercpu": "max_mem_per_core",
    "maxmempernode": "max_mem_per_node",
}
_CLOSED = "Fairway cannot say it, so the queue is closed until you open it"
_Queues = dict[str, dict[str, Any]]


def translate(conf: Conf, tables: Tables, site: dict[str, Any]) -> _Queues:
    sets = _node_sets(conf, tables)
    records: dict[str, Record] = {}
    queues: _Queues = {}
    for record in conf.records["partitionname"]:
        name = record.take("partitionname", str) or ""
        if name in queues:
            record.refuse("partitionname", "it is defined twice")
        records[name] = record
        queue = queues[name] = _terms(record, conf.cluster) | _access(record, tables)
        queue |= _nodes(record, sets, tables) | _billing(record, conf.cluster)
        if record.take("default", yes_or_no):
            site["default_queue"] = name
        if nodes := record.take("maxnodes", bound):
            tables["limits"][f"{name}-nodes"] = {"queue": name, "per": "job", "nodes": nodes}
    _add_priorities(conf.cluster, records, queues)
    _add_qos(records, tables)
    return queues


def _node_sets(conf: Conf, tables: Tables) -> dict[str, list[str]]:
    sets = {}
    for record in conf.records["nodeset"]:
        listed = record.take("nodes", lambda text: _expand(text, {}, tables)) or []
        feature = record.take("features", str)
        having = (n for n, node in tables["nodes"].items() if feature in node.get("features", ()))
        sets[record.take("nodeset", str) or ""] = [*listed, *having]
    return sets


def _expand(text: str, sets: dict[str, list[str]], tables: Tables) -> list[str]:
    if text.upper() == "ALL":
        return list(tables["nodes"])
    words = hostlist.expand(text) if text.strip() else []
    names = list(dict.fromkeys(name for word in words for name in sets.get(word, [word])))
    if unknown := [name for name in names if name not in tables["nodes"]]:
        raise ValueError(f"no NodeName defines {hostlist.fold(unknown[:20])}")
    return names


def _nodes(record: Record, sets: dict[str, list[str]], tables: Tables) -> dict[str, Any]:
    if names := record.take("nodes", lambda text: _expand(text, sets, tables)):
        return {"nodes": names}
    reason = "a queue that lists no nodes has them all, so it is closed and stopped"
    record.mark("partitionname", PARTLY, reason)
    return {"enabled": False, "started": False}


def _own_or_clusters(
    record: Record, cluster: Record, key: str, parse: Callable[[str], Value]
) -> Value | None:
    general = cluster.take(key, parse)
    return record.take(key, parse) if key in record else general


def _terms(record: Record, cluster: Record) -> dict[str, Any]:
    state = record.take("state", one_of("up", "down", "drain", "inactive")) or "up"
    queue: dict[str, Any] = {
        "enabled": state in ("up", "down"),
        "started": state in ("up", "drain"),
        "hidden": bool(record.take("hidden", yes_or_no)),
    }
    for key, own_key in (("maxtime", "max_walltime"), ("defaulttime", "default_walltime")):
        if record.peek(key) == "none":
            record.take(key, str)
        elif seconds := record.take(key, time_limit):
            queue[own_key] = format_duration(seconds)
    for key, own_key in _MEMORY.items():
        if megabytes := _own_or_clusters(record, cluster, key, bound):
            queue[own_key] = f"{megabytes}MB"
    selection = f"{cluster.take('selecttype', str)},{cluster.take('selecttypeparameters', str)}"
    if "selecttypeparameters" in cluster and "memory" not in selection.lower():
        cluster.mark("selecttypeparameters", PARTLY, "memory is always counted and enforced")
    sharing = record.take("oversubscribe", str.lower) or "no"
    queue["exclusive"] = sharing == "exclusive" or "linear" in selection.lower()
    if sharing not in ("no", "exclusive", "force:1", "yes:1"):
        record.mark("oversubscribe", DROPPED, "to share cores, set jobs_per_core on nodes")
    is_spread = record.take("lln", yes_or_no) or "cr_lln" in selection.lower()
    return queue | {"placement": "spread" if is_spread else "pack"}


def _billing(record: Record, cluster: Record) -> dict[str, Any]:
    """Without weights Slurm bills cores alone. With any, what they leave out is free."""
    flags = set(cluster.take("priorityflags", lambda text: words(text.lower())) or ())
    if others := flags - {"max_tres", "fair_tree"}:
        cluster.mark("priorityflags", PARTLY, f"Fairway has no {', '.join(sorted(others)).upper()}")
    given = record.take("tresbillingweights", _weights)
    if not given:
        return {"billing": "sum", "billing_weights": {}}
    combine = max if "max_tres" in flags else add
    gpus = given.pop("gres/gpu", 0)
    weights = {"cores": given.pop("cpu", 0), "mem_gb": given.pop("mem", 0), "gpus": gpus}
    for name, weight in given.items():
        if name.startswith("gres/gpu:"):  # Slurm bills such a GPU under both names.
            weights[name.removeprefix("gres/")] = combine(weight, gpus)
        elif weight:
            record.mark("tresbillingweights", PARTLY, "only cores, memory and GPUs are billed")
    return {"billing": "max" if combine is max else "sum", "billing_weights": weights}


def _weights(text: str) -> dict[str, float]:
    """Parse TRESBillingWeights. Memory's is for a megabyte or its unit, and is given for a GB."""
    weights = {}
    for name, _, value in (item.partition("=") for item in words(text.lower())):
        if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+)([kmgtp]?)", value, re.A)):
            raise ValueError("expected weights such as CPU=1.0,Mem=0.25G")
        power = 2 - "kmgtp".index(match[2] or "m") if name == "mem" else 0
        weights[name] = float(match[1]) * 1024.0**power
    return weights


def _names(text: str) -> list[str]:
    return [] if text.upper() == "ALL" else words(text)


def _access(record: Record, tables: Tables) -> dict[str, Any]:
    """A restriction that cannot be said closes the queue, so that none is lifted unnoticed."""
    groups = record.take("allowgroups", _names) or []
    projects = [name.lower() for name in record.take("allowaccounts", _names) or ()]
    for name in projects:
        tables["projects"].setdefault(name, {})
    lacking = [key for key in ("rootonly", "reqresv") if record.take(key, yes_or_no)]
    lacking += (key for key in ("denyaccounts", "allocnodes") if record.take(key, _names))
    for key in lacking:
        record.mark(key, DROPPED, _CLOSED)
    if groups and projects:
        record.mark("allowgroups", DROPPED, f"with AllowAccounts, a job needs both. {_CLOSED}")
        groups, lacking = [], ["allowgroups"]
    return {"unix_groups": groups, "projects": projects} | ({"enabled": False} if lacking else {})


def _preemption(text: str) -> str:
    modes = set(words(text.lower())) - {"gang", "within", "priority", "off"}
    return one_of("suspend", "requeue", "cancel")(",".join(modes)) if modes else ""


def _add_priorities(cluster: Record, records: dict[str, Record], queues: _Queues) -> None:
    def own(record: Record, key: str) -> int:
        older = record.take("priority", count)  # It stands for both keys.
        return next(n for n in (record.take(key, count), older, 1) if n is not None)

    factors = {name: own(record, "priorityjobfactor") for name, record in records.items()}
    tiers = {name: own(record, "prioritytier") for name, record in records.items()}
    levels, largest = sorted(set(tiers.values())), max([1, *factors.values()])
    weight = cluster.take("priorityweightpartition", count) or 0
    kind = cluster.take("preempttype", str.lower) or "none"
    if kind.endswith("qos"):
        cluster.mark("preempttype", DROPPED, "give each QOS a preemption_tier and a preemption")
    for name, record in records.items():
        queues[name] |= {"priority": weight * factors[name] // largest, "urgent": False}
        queues[name]["preemption_tier"] = levels.index(tiers[name])
        if kind.endswith("partition_prio"):
            mode = _own_or_clusters(record, cluster, "preemptmode", _preemption) or ""
            grace = format_duration(record.take("gracetime", count) or 0)
            queues[name] |= {"preemption": mode, "preemption_grace": grace}
            for each in (record, cluster):
                if re.search("gang", each.peek("preemptmode")):
                    each.mark("preemptmode", PARTLY, "jobs of one queue do not take turns")


def _add_qos(records: dict[str, Record], tables: Tables) -> None:
    """Slurm lists a partition's QOS, and Fairway a QOS's queues."""
    allowed = {name: record.take("allowqos", _names) for name, record in records.items()}
    denied = {name: record.take("denyqos", _names) for name, record in records.items()}
    named = [qos.lower() for each in (*allowed.values(), *denied.values()) for qos in each or ()]
    known = Qos.objects.values_list("name", flat=True) if named else []

    def admits(queue: str, qos: str) -> bool:
        if listed := allowed[queue]:
            return qos.lower() in map(str.lower, listed)
        return qos.lower() not in map(str.lower, denied[queue] or ())

    for qos in dict.fromkeys([*known, *named]):
        if queues := [queue for queue in records if admits(queue, qos)]:
            tables["qos"][qos] = {"queues": queues}
    reason = "a new QOS has no limits and is open to all, and a job with no QOS may use any queue"
    for name, record in records.items():
        for key in ("allowqos", "denyqos") if allowed[name] or denied[name] else ():
            record.mark(key, PARTLY, reason)
