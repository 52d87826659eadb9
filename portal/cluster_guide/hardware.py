"""The nodes of some queues, with alike ones together, and what jobs can ask of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from portal.cluster_guide.queues import bounded
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.dialects import hostlist
from scheduling.planner.cluster import CPUS, GPUS, MEM, SCRATCH, Host

_RULES = {
    "fill": "Fills one node, then the next",
    "single": "All slots on one node",
    "round_robin": "Deals the slots out over the nodes",
}


@dataclass
class NodeKind:
    """Sizes are those of one node, and None until it has been reached."""

    names: str
    count: int
    cores: int | None
    mem_bytes: int | None
    gpus: int
    gpu_models: list[str]
    arch: str
    features: list[str]
    resources: dict[str, str]
    queues: list[str]
    jobs_per_core: int
    workstation: bool
    shared_files: bool


@dataclass
class Extra:
    """Something to ask for, with options that would do so."""

    name: str
    description: str
    pbs: str
    sge: str
    slurm: str


@dataclass
class Environment:
    name: str
    rule: str
    description: str
    queues: list[str]


def _resources(host: Host, config: ClusterConfig) -> dict[str, str]:
    rules, found = config.cluster.resources, dict(host.attributes)
    for name, amount in host.capacity.items():
        if name in rules and 0 < amount == bounded(amount):
            found[name] = units.exact_size(amount) if rules[name].kind == "size" else str(amount)
    return dict(sorted(found.items()))


def node_kinds(queues: Sequence[str], config: ClusterConfig) -> list[NodeKind]:
    """The most numerous first. Nodes of one make differ a little in the memory that they report."""
    groups = defaultdict[str, list[NodeKind]](list)
    rules = [config.cluster.queues[name] for name in queues]
    for host in config.cluster.hosts:
        node, memory = config.nodes[host.id], bounded(host.capacity[MEM])
        one = NodeKind(
            *(host.name, 1, bounded(host.capacity[CPUS]) and host.cores, memory),
            gpus=host.capacity[GPUS],
            gpu_models=sorted(set(node.facts.get("gpu_models", ()))) if node.total_gpus else [],
            arch=host.arch,
            features=sorted(host.features),
            resources=_resources(host, config),
            queues=[rule.name for rule in rules if rule.hosts is None or host.id in rule.hosts],
            jobs_per_core=host.jobs_per_core,
            workstation=host.harvested,
            shared_files=node.shared_files,
        )
        if one.queues:
            rough = memory and round(memory / units.GB)
            groups[repr(vars(one) | {"names": "", "mem_bytes": rough})].append(one)
    for first, *others in groups.values():
        first.mem_bytes = first.mem_bytes and min(n.mem_bytes or 0 for n in (first, *others))
        first.count += len(others)
        first.names = hostlist.fold(node.names for node in (first, *others))
    return sorted((alike[0] for alike in groups.values()), key=lambda kind: -kind.count)


def _required(name: str, description: str, test: str) -> Extra:
    return Extra(name, description, *[f"--requirements '{test}'"] * 3)


def extras(kinds: Sequence[NodeKind], config: ClusterConfig) -> list[Extra]:
    found = []
    if most := max((kind.gpus for kind in kinds), default=0):
        text = f"Up to {most} on a node"
        found.append(Extra("GPUs", text, "-l ngpus=1", "-l gpus=1", "--gpus=1"))
    if features := [word for kind in kinds for word in kind.features]:
        one = features[0]
        found.append(_required("Features", "Any of those above", f'"{one}" in features'))
    for name, rule in config.cluster.resources.items():
        values = sorted({kind.resources[name] for kind in kinds if name in kind.resources})
        amount = "1GB" if rule.kind == "size" else "1"
        asked = f"-l {name}={amount}"
        if rule.total is not None:
            total = units.size_text(rule.total) if rule.kind == "size" else f"{rule.total:,}"
            text = f"{total} in the whole cluster"
            found.append(Extra(name, text, asked, asked, f"--licenses={name}:{amount}"))
        elif values and rule.is_consumed:
            text = f"Up to {max(values, key=rule.amount)} on a node"
            slurm = f"--tmp={amount}" if name == SCRATCH else f"--gres={name}:{amount}"
            found.append(Extra(name, text, asked, asked, slurm))
        elif rule.kind == "flag" and "True" in values:
            found.append(_required(name, "Some nodes have it", name))
        elif rule.kind == "text" and values:
            found.append(_required(name, "One of the values above", f'{name} == "{values[0]}"'))
    return found


def environments(queues: Sequence[str], config: ClusterConfig) -> list[Environment]:
    found = [
        Environment(
            each.name,
            each.rule,
            _RULES.get(each.rule) or f"{each.rule} slots on each node: ask for a multiple",
            [name for name in queues if not each.queues or name in each.queues],
        )
        for each in config.cluster.environments
    ]
    return [each for each in found if each.queues]
