"""The QOS of `sacctmgr dump`. Only Slurm 23.11 and later write their definitions."""

from typing import Any

from scheduling.core.units import format_duration
from scheduling.dialects.slurm.parsers import time_limit
from scheduling.importing.slurm.dump import Dump, caps, limit_tables
from scheduling.importing.slurm.settings import DROPPED, PARTLY, Record, Tables, count, words
from scheduling.models import Qos

_LIMITS = {
    "": ("grptres", "grpjobs", "grpsubmitjobs"),
    "user": ("maxtresperuser", "maxjobsperuser", "maxsubmitjobsperuser"),
    "project": ("maxtresperaccount", "maxjobsperaccount", "maxsubmitjobsperaccount"),
    "job": ("maxtresperjob",),
}
_KNOWN_FLAGS = {"partitiontimelimit", "denyonlimit"}


def translate(dump: Dump, tables: Tables) -> None:
    """Add the terms of each QOS that an association may use. Another would be open to all."""
    for name, record in dump.qos.items():
        if name not in tables["qos"]:
            for key in record.settings:
                record.mark(key, DROPPED, "no account or user in the file may use this QOS")
            continue
        tables["qos"][name] |= _terms(record) | _preemption(name, dump)
        kinds = [(per, caps(record, *keys)) for per, keys in _LIMITS.items()]
        tables["limits"] |= limit_tables(f"{name}---qos", {"qos": name}, kinds)
    if undefined := ", ".join(name for name in tables["qos"] if name not in dump.qos):
        dump.report.add(PARTLY, f"the file does not define the QOS {undefined}: give them terms")
    new = tables["qos"].keys() - set(Qos.objects.values_list("name", flat=True))
    if new and Qos.objects.exclude(queues=None).exists():
        advice = "import slurm.conf again, so that AllowQos applies to"
        dump.report.add("Warnings", f"{advice} {', '.join(sorted(new))}")


def _terms(record: Record) -> dict[str, Any]:
    terms = {
        "description": record.take("description", lambda text: text[:300]),
        "priority": record.take("priority", lambda text: min(count(text), 2**31 - 1)),
        "charge_factor": record.take("usagefactor", float),
    }
    if terms["priority"]:
        record.mark("priority", PARTLY, "it is taken as points, without PriorityWeightQOS")
    if seconds := record.take("maxwalldurationperjob", time_limit):
        terms["max_walltime"] = format_duration(seconds)
    flags = set(record.take("flags", lambda text: words(text.lower())) or ())
    if others := flags - _KNOWN_FLAGS:
        record.mark("flags", PARTLY, f"Fairway has no {', '.join(sorted(others))}")
    terms["overrides_queue_walltime"] = "partitiontimelimit" in flags
    return {key: value for key, value in terms.items() if value is not None}


def _preemption(name: str, dump: Dump) -> dict[str, Any]:
    """Slurm lists a QOS's victims. Tiers say the same only if the lists are in one order."""
    record = dump.qos[name]
    victims = {each: set(words(other.peek("preempt"))) for each, other in dump.qos.items()}
    if victims[name]:
        record.mark("preempt", PARTLY, "it becomes a tier, which may preempt any lower one")
    if not any(victims.values()):
        return {}
    tiers = dict.fromkeys(victims, 0)
    for _ in range(min(len(victims), 20)):
        tiers = {n: max([0, *(tiers.get(v, 0) + 1 for v in vs)]) for n, vs in victims.items()}
    terms: dict[str, Any] = {"preemption_tier": tiers[name], "preemption": "never"}
    mode = record.take("preemptmode", str.lower) or "cluster"
    if any(name in each for each in victims.values()):
        terms["preemption"] = next((m for m in ("requeue", "cancel", "suspend") if m in mode), "")
        if not terms["preemption"]:
            record.mark("", PARTLY, "it is preempted only in queues that have a preemption")
    if grace := record.take("gracetime", count):
        terms["preemption_grace"] = format_duration(grace)
    return terms
