"""The guide's sections on hardware: groups of like nodes, and what jobs can ask of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from portal.cluster_guide.queues import bounded
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.gpu_types import RESOURCE_NAMES
from scheduling.dialects import hostlist
from scheduling.planner.cluster import CPUS, GPUS, MEM, SCRATCH, Host

_RULE_DESCRIPTIONS = {
    "fill": "Fills one node, then the next",
    "single": "All slots on one node",
    "round_robin": "Deals the slots out over the nodes",
}


@dataclass
class NodeGroup:
    """Nodes with the same hardware and queues. Sizes are per node, and None until it connects."""

    names: str
    count: int
    cores: int | None
    mem_bytes: int | None
    gpus: int
    gpu_models: list[str]
    gpu_types: dict[str, int]
    arch: str
    features: list[str]
    resources: dict[str, str]
    queues: list[str]
    jobs_per_core: int
    workstation: bool
    shared_files: bool


@dataclass
class RequestableResource:
    """Something that a job can ask for, with an example option in each dialect."""

    name: str
    description: str
    pbs: str
    sge: str
    slurm: str


@dataclass
class Environment:
    """A parallel environment, with those of the user's queues that offer it."""

    name: str
    rule: str
    description: str
    queues: list[str]


def _node_resources(host: Host, config: ClusterConfig) -> dict[str, str]:
    rules = config.cluster.resources
    resources = dict(host.attributes)
    for name, amount in host.capacity.items():
        if name in rules and 0 < amount == bounded(amount):
            resources[name] = (
                units.format_exact_size(amount) if rules[name].kind == "size" else str(amount)
            )
    return dict(sorted(resources.items()))


def node_groups(queues: Sequence[str], config: ClusterConfig) -> list[NodeGroup]:
    """Group the nodes of these queues, largest group first.

    Memory is compared in whole gigabytes, since nodes of one make report slightly different sizes.
    """
    groups = defaultdict[str, list[NodeGroup]](list)
    rules = [config.cluster.queues[name] for name in queues]
    for host in config.cluster.hosts:
        node = config.nodes[host.id]
        memory = bounded(host.capacity[MEM])
        single = NodeGroup(
            names=host.name,
            count=1,
            cores=bounded(host.capacity[CPUS]) and host.cores,
            mem_bytes=memory,
            gpus=host.capacity[GPUS],
            gpu_models=sorted(set(node.facts.get("gpu_models", ()))) if node.total_gpus else [],
            gpu_types=dict(host.gpu_types),
            arch=host.arch,
            features=sorted(host.features),
            resources=_node_resources(host, config),
            queues=[rule.name for rule in rules if rule.hosts is None or host.id in rule.hosts],
            jobs_per_core=host.jobs_per_core,
            workstation=host.harvested,
            shared_files=node.shared_files,
        )
        if single.queues:
            gigabytes = memory and round(memory / units.GB)
            groups[repr(vars(single) | {"names": "", "mem_bytes": gigabytes})].append(single)
    for first, *others in groups.values():  # The first node's entry comes to stand for its group.
        first.mem_bytes = first.mem_bytes and min(n.mem_bytes or 0 for n in (first, *others))
        first.count += len(others)
        first.names = hostlist.fold(node.names for node in (first, *others))
    return sorted((alike[0] for alike in groups.values()), key=lambda group: -group.count)


def _by_requirement(name: str, description: str, expression: str) -> RequestableResource:
    """Describe something that is asked for with `--requirements`, which all dialects take."""
    option = f"--requirements '{expression}'"
    return RequestableResource(name, description, pbs=option, sge=option, slurm=option)


def requestable_resources(
    groups: Sequence[NodeGroup], config: ClusterConfig
) -> list[RequestableResource]:
    """Return the GPUs, features and site resources that jobs can ask for on these nodes."""
    requestable = []
    if max_gpus := max((group.gpus for group in groups), default=0):
        text = f"Up to {max_gpus} on a node"
        requestable.append(RequestableResource("GPUs", text, "-l ngpus=1", "-l gpus=1", "--gpus=1"))
    if types := sorted({name for group in groups for name in group.gpu_types}):
        # A resource of the site's own may have taken one of the names.
        names = (name for name in RESOURCE_NAMES if name not in config.cluster.resources)
        option = f"{next(names, RESOURCE_NAMES[0])}={types[0]}"
        examples = f"-l ngpus=1,{option}", f"-l gpus=1,{option}", f"--gpus={types[0]}:1"
        requestable.append(RequestableResource("GPU types", ", ".join(types), *examples))
    if features := [word for group in groups for word in group.features]:
        example = features[0]
        requestable.append(
            _by_requirement("Features", "Any of those above", f'"{example}" in features')
        )
    for name, rule in config.cluster.resources.items():
        values = sorted({group.resources[name] for group in groups if name in group.resources})
        amount = "1GB" if rule.kind == "size" else "1"
        option = f"-l {name}={amount}"
        if rule.total is not None:
            total = units.format_size(rule.total) if rule.kind == "size" else f"{rule.total:,}"
            text = f"{total} in the whole cluster"
            requestable.append(
                RequestableResource(name, text, option, option, f"--licenses={name}:{amount}")
            )
        elif values and rule.is_consumed:
            text = f"Up to {max(values, key=rule.amount)} on a node"
            slurm = f"--tmp={amount}" if name == SCRATCH else f"--gres={name}:{amount}"
            requestable.append(RequestableResource(name, text, option, option, slurm))
        elif rule.kind == "flag" and "True" in values:
            requestable.append(_by_requirement(name, "Some nodes have it", name))
        elif rule.kind == "text" and values:
            requestable.append(
                _by_requirement(name, "One of the values above", f'{name} == "{values[0]}"')
            )
    return requestable


def environments(queues: Sequence[str], config: ClusterConfig) -> list[Environment]:
    """Return the parallel environments that any of these queues offers."""
    described = [
        Environment(
            environment.name,
            environment.rule,
            _RULE_DESCRIPTIONS.get(environment.rule)
            or f"{environment.rule} slots on each node: ask for a multiple",
            [name for name in queues if not environment.queues or name in environment.queues],
        )
        for environment in config.cluster.environments
    ]
    return [environment for environment in described if environment.queues]
