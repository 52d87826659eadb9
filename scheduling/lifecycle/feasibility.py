"""Naming the limit that a job is over, when it could not run even on an idle cluster."""

from collections import Counter

from scheduling.config.cluster_config import SiteView
from scheduling.core.errors import Fault, Refusal
from scheduling.core.jobspec import JobSpec
from scheduling.planner import matching
from scheduling.planner.cluster import CPUS, GPUS, MEM
from scheduling.planner.matching import Need


def why(spec: JobSpec, need: Need, view: SiteView) -> Refusal:
    cluster, queue, demand = view.cluster, spec.queues[0], need.demand
    if (window := cluster.reservations.get(demand.reservation)) and need.choices:
        held = cluster.describe(sum(map(Counter, window.parts.values()), Counter()))
        wanted_text = cluster.describe(demand.total())
        return Refusal(
            Fault.NEVER_FITS, f"the job asks for {wanted_text}; {window.name} has {held}"
        )
    if not (options := need.choices):
        message = f"the queue {queue} does not offer {demand.parallel_environment}"
        return Refusal(Fault.PARALLEL_ENVIRONMENT, message, demand.parallel_environment)
    if not (hosts := options[0].hosts):
        unmet = (matching.mismatch(h, demand) for h in view.hosts_of(queue.partition("@")[0]))
        if requirement := next(filter(None, unmet), ""):
            fault = Fault.FEATURE if "features" in requirement else Fault.NEVER_FITS
            return Refusal(fault, f"no node of the queue {queue} has {requirement}")
        return Refusal(Fault.NEVER_FITS, f"the queue {queue} has no nodes")
    if demand.same_features and len({option.ids for option in options}) > 1:
        message = f"in the queue {queue}, no one of the features in brackets has room for the job"
        return Refusal(Fault.FEATURE, message)
    one_node = demand.max_nodes == 1 or options[0].rule == "single" or spec.chunk_count == 1
    for name, wanted in demand.total().items():
        pool = cluster.resources[name].total if name in cluster.resources else None
        has = [host.cores if name == CPUS else host.capacity.get(name, 0) for host in hosts]
        largest = max(dict(piece.amounts).get(name, 0) for piece in demand.pieces)
        largest = wanted if one_node else largest + dict(demand.each_node).get(name, 0)
        if pool is not None:
            over, limit, where = wanted, pool, "; the whole cluster has"
        elif largest > max(has):
            over, limit, where = (
                largest,
                max(has),
                f" on one node; the most in the queue {queue} is",
            )
        else:
            over, limit, where = wanted, sum(has), f"; all the nodes of the queue {queue} have"
        if over > limit:
            default = " (the site's default)" if name == MEM and spec.mem_is_default else ""
            asked, most = cluster.describe({name: over}), cluster.describe({name: limit})
            fault = Fault.GPUS if name == GPUS and not limit else Fault.NEVER_FITS
            return Refusal(fault, f"the job asks for {asked}{default}{where} {most}")
    if demand.min_nodes > len(hosts):
        problem = f"needs {demand.min_nodes} nodes; the queue {queue} has {len(hosts)} that suit it"
    elif (rule := options[0].rule).isdigit():
        problem = f"must ask {options[0].parallel_environment} for whole nodes of {rule} slots"
    else:
        problem = f"does not fit on the nodes of the queue {queue} in the way that it asks"
    return Refusal(Fault.NEVER_FITS, f"the job {problem}")
