"""The nodes of slurm.conf, with their devices from gres.conf and switches from topology.conf."""

import math
import re
from collections.abc import Iterator
from typing import Any

from nodes.models import MAX_TYPED_GPUS, Node
from scheduling.core import units
from scheduling.dialects import hostlist
from scheduling.importing.slurm.cluster import RESOURCE_NAME
from scheduling.importing.slurm.reading import Conf
from scheduling.importing.slurm.settings import (
    DROPPED,
    NEEDLESS,
    PARTLY,
    Record,
    Tables,
    count,
    words,
)

NEW_NODE_COMMENT = "Imported; give it a login with `fairway node add`, and then resume it"
_NodeTables = dict[str, dict[str, Any]]


def translate(conf: Conf, tables: Tables) -> _NodeTables:
    known = set(Node.objects.values_list("name", flat=True))
    scratch = conf.cluster.take("tmpfs", str)
    nodes: _NodeTables = {}
    for record in conf.records["nodename"]:
        table = _node_table(record, tables) | ({"scratch": scratch} if scratch else {})
        for name in record.take("nodename", hostlist.expand) or ():
            if name in nodes or len(nodes) >= hostlist.MAX_HOSTS:
                problem = f"{name} is defined twice" if name in nodes else "there are too many"
                record.refuse("nodename", problem)
                break
            new = {} if name in known else {"drained": True, "comment": NEW_NODE_COMMENT}
            nodes[name] = table | new
    _add_devices(conf, nodes)
    _add_switches(conf, nodes, tables)
    return nodes


def named(record: Record, key: str, nodes: _NodeTables) -> list[str]:
    """Return the nodes of a host list, all of which must have been defined."""
    names = record.take(key, hostlist.expand) or []
    if unknown := [name for name in names if name not in nodes]:
        record.refuse(key, f"no NodeName defines {hostlist.fold(unknown[:20])}")
        return []
    return names


def _node_table(record: Record, tables: Tables) -> dict[str, Any]:
    table: dict[str, Any] = {}
    if cpus := _cpus(record):
        table["cpus"] = cpus
    if megabytes := record.take("realmemory", count):
        table["mem"] = f"{max(megabytes - (record.take('memspeclimit', count) or 0), 1)}MB"
    if (weight := record.take("weight", count)) is not None:
        table["weight"] = min(weight, 2**31 - 1)
    if (features := record.take("features", words)) is not None:
        table["features"] = features
    resources: dict[str, int | str] = {}
    if megabytes := record.take("tmpdisk", count):
        resources["scratch"] = f"{megabytes}MB"
    types: list[str] = []
    for name, kind, amount in record.take("gres", lambda text: [*_generic(text)]) or ():
        if name == "gpu":
            types += [kind] * amount
        elif name in ("mps", "shard") or not RESOURCE_NAME.fullmatch(name):
            record.mark("gres", PARTLY, f"Fairway has no {name}")
        else:
            tables["resources"].setdefault(name, {})
            resources[name] = int(resources.get(name, 0)) + amount
            if kind:
                record.mark("gres", PARTLY, f"{name} is used up by jobs, and has no types")
    if types:
        table["gpus"] = len(types)
    if all(types) and types:
        table["gpu_types"] = types if len(set(types)) > 1 else types[:1]
    state = record.take("state", str.upper) or ""
    if state in ("DOWN", "DRAIN", "FAIL", "FAILING", "FUTURE", "CLOUD"):
        table |= {"drained": True, "comment": record.take("reason", str) or f"{state} in Slurm"}
    if state == "CLOUD":
        record.mark("state", DROPPED, "Fairway makes no nodes in a cloud")
    return table | ({"resources": resources} if resources else {})


def _cpus(record: Record) -> int:
    """Return what Slurm would give out, or 0 if the node is to be asked."""
    keys = ("boards", "socketsperboard", "sockets", "corespersocket", "threadspercore")
    boards, per_board, sockets, cores, threads = (record.take(key, count) for key in keys)
    parts = (sockets or (boards or 1) * (per_board or 1), cores or 1, threads or 1)
    is_stated = any(key in record for key in keys)
    cpus = record.take("cpus", count) or (math.prod(parts) if is_stated else 0)
    per_core = max(cpus // (parts[0] * parts[1]), 1) if is_stated else 1
    return max(cpus - (record.take("corespeccount", count) or 0) * per_core, 0)


def _generic(text: str) -> Iterator[tuple[str, str, int]]:
    """Yield the name, type and count of each item of `Gres=`."""
    for item in words(re.sub(r"\(S:[^)]*\)", "", text).lower()):
        name, *rest = item.split(":")
        amount = 1
        if rest and (number := re.fullmatch(r"(\d+)([kmgtp]?)", rest[-1])):
            amount = units.parse_size(rest.pop()) if number[2] else count(rest.pop())
        if name == "gpu" and amount > MAX_TYPED_GPUS:
            raise ValueError(f"a node may have {MAX_TYPED_GPUS:,} GPUs at most")
        yield name, ":".join(rest), amount


def _add_devices(conf: Conf, nodes: _NodeTables) -> None:
    """Give each node the device files of its GPUs, with their types in the same order."""
    found: dict[str, list[tuple[str, str]]] = {}
    for record in conf.records["gres"]:
        if record.peek("name") != "gpu" or "file" not in record:
            for key in record.settings.keys() & {"nodename", "name", "type", "count"}:
                record.mark(key, NEEDLESS, "the counts in slurm.conf are used")
            continue
        record.take("name", str)
        record.take("count", str)
        kind, files = record.take("type", str.lower) or "", record.take("file", _files) or []
        with_gpus = (name for name, table in nodes.items() if "gpus" in table)
        for name in named(record, "nodename", nodes) if "nodename" in record else with_gpus:
            found.setdefault(name, []).extend((path, kind) for path in files)
    for name, devices in found.items():
        table = nodes[name] = dict(nodes[name])
        paths, types = map(list, zip(*devices[: table.get("gpus", 0)] or [("", "")], strict=True))
        if len(devices) >= table.get("gpus", 0) > 0:
            table |= {"gpu_devices": paths} | ({"gpu_types": types} if all(types) else {})
        else:
            conf.report.add(PARTLY, f"gres.conf: its GPUs of {name} are not those of slurm.conf")


def _files(text: str) -> list[str]:
    items = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text)
    pairs = (item.rpartition("/") for item in items)
    return [f"{folder}/{name}" for folder, _, names in pairs for name in hostlist.expand(names)]


def _add_switches(conf: Conf, nodes: _NodeTables, tables: Tables) -> None:
    for record in conf.records["topology"]:
        key = "switchname" if "switchname" in record else "blockname"
        if "nodes" not in record or not (switch := record.take(key, str)):
            continue
        tables["resources"]["switch"] = {"kind": "text"}
        reason = "it is the nodes' resource `switch`, for PBS's place=group; --switches ignores it"
        record.mark(key, PARTLY, reason)
        for name in named(record, "nodes", nodes):
            resources = nodes[name].get("resources", {}) | {"switch": switch}
            nodes[name] = nodes[name] | {"resources": resources}
