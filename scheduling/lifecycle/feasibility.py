"""Naming the limit that a job is over, when it could not run even on an idle cluster."""

from collections import Counter

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.planner import matching
from scheduling.planner.cluster import CPUS, GPUS, MEM
from scheduling.planner.matching import ResolvedRequest


def explain_unsatisfiable(
    spec: JobSpec, resolved: ResolvedRequest, config: ClusterConfig
) -> RequestError:
    cluster, queue, request = config.cluster, spec.queues[0], resolved.request
    if (
        advance_reservation := cluster.reservations.get(request.reservation)
    ) and resolved.candidates:
        held = cluster.describe(sum(map(Counter, advance_reservation.parts.values()), Counter()))
        wanted_text = cluster.describe(request.total())
        return RequestError(
            ErrorCode.NEVER_FITS,
            f"the job asks for {wanted_text}; {advance_reservation.name} has {held}",
        )
    if not (options := resolved.candidates):
        message = f"the queue {queue} does not offer {request.parallel_environment}"
        return RequestError(ErrorCode.PARALLEL_ENVIRONMENT, message, request.parallel_environment)
    if not (hosts := options[0].hosts):
        unmet = (matching.mismatch(h, request) for h in config.hosts_of(queue.partition("@")[0]))
        if requirement := next(filter(None, unmet), ""):
            error_code = ErrorCode.FEATURE if "features" in requirement else ErrorCode.NEVER_FITS
            return RequestError(error_code, f"no node of the queue {queue} has {requirement}")
        return RequestError(ErrorCode.NEVER_FITS, f"the queue {queue} has no nodes")
    if request.same_features and len({option.ids for option in options}) > 1:
        message = f"in the queue {queue}, no one of the features in brackets has room for the job"
        return RequestError(ErrorCode.FEATURE, message)
    one_node = request.max_nodes == 1 or options[0].rule == "single" or spec.chunk_count == 1
    for name, wanted in request.total().items():
        pool = cluster.resources[name].total if name in cluster.resources else None
        has = [host.cores if name == CPUS else host.capacity.get(name, 0) for host in hosts]
        largest = max(dict(chunk.amounts).get(name, 0) for chunk in request.chunks)
        largest = wanted if one_node else largest + dict(request.each_node).get(name, 0)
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
            error_code = ErrorCode.GPUS if name == GPUS and not limit else ErrorCode.NEVER_FITS
            return RequestError(error_code, f"the job asks for {asked}{default}{where} {most}")
    if request.min_nodes > len(hosts):
        problem = (
            f"needs {request.min_nodes} nodes; the queue {queue} has {len(hosts)} that suit it"
        )
    elif (rule := options[0].rule).isdigit():
        problem = f"must ask {options[0].parallel_environment} for whole nodes of {rule} slots"
    else:
        problem = f"does not fit on the nodes of the queue {queue} in the way that it asks"
    return RequestError(ErrorCode.NEVER_FITS, f"the job {problem}")
