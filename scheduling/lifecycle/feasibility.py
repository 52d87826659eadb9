"""Explaining why a job could not run even on an idle cluster."""

from collections import Counter

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import gpu_types
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.planner import gpu_choice, matching
from scheduling.planner.cluster import CPUS, GPUS, MEM, Host
from scheduling.planner.matching import CandidateQueue, ResolvedRequest


def explain_unsatisfiable(
    spec: JobSpec, resolved: ResolvedRequest, config: ClusterConfig
) -> RequestError:
    """Return the error for a request that the planner cannot place in the job's first queue."""
    cluster = config.cluster
    queue = spec.queues[0]
    request = resolved.request
    if not resolved.candidates:
        message = f"the queue {queue} does not offer {request.parallel_environment}"
        return RequestError(ErrorCode.PARALLEL_ENVIRONMENT, message, request.parallel_environment)
    if reservation := cluster.reservations.get(request.reservation):
        reserved = cluster.describe(sum(map(Counter, reservation.parts.values()), Counter()))
        asked = cluster.describe(request.total())
        message = f"the job asks for {asked}; {reservation.name} has {reserved}"
        return RequestError(ErrorCode.NEVER_FITS, message)
    candidate = resolved.candidates[0]
    if not candidate.hosts:
        return _explain_no_suitable_node(resolved, queue, config)
    if request.same_features and len({each.ids for each in resolved.candidates}) > 1:
        message = f"in the queue {queue}, no one of the features in brackets has room for the job"
        return RequestError(ErrorCode.FEATURE, message)
    if error := _explain_too_large(spec, resolved, candidate, config):
        return error
    node_count = len(candidate.hosts)
    if request.min_nodes > node_count:
        problem = (
            f"needs {request.min_nodes} nodes; the queue {queue} has {node_count} that suit it"
        )
    elif request.chunks_per_socket:
        problem = (
            f"does not fit on the queue {queue} with {spec.tasks_per_socket} tasks to a socket"
        )
    elif candidate.rule.isdigit():  # Its parallel environment has a fixed number of slots per node.
        problem = (
            f"must ask {candidate.parallel_environment} for whole nodes of {candidate.rule} slots"
        )
    else:
        problem = f"does not fit on the nodes of the queue {queue} in the way that it asks"
    return RequestError(ErrorCode.NEVER_FITS, f"the job {problem}")


def _explain_no_suitable_node(
    resolved: ResolvedRequest, queue: str, config: ClusterConfig
) -> RequestError:
    hosts = config.hosts_of(queue.partition("@")[0])
    if requirement := matching.first_mismatch(config.cluster, hosts, resolved.request):
        error_code = ErrorCode.FEATURE if "features" in requirement else ErrorCode.NEVER_FITS
        return RequestError(error_code, f"no node of the queue {queue} has {requirement}")
    return RequestError(ErrorCode.NEVER_FITS, f"the queue {queue} has no nodes")


def _explain_missing_gpu_type(wanted: str, queue: str, candidate: CandidateQueue) -> RequestError:
    types = sorted({name for host in candidate.hosts for name in host.gpu_types})
    known = f"; there are: {', '.join(types)}" if types else ""
    message = f"no node of the queue {queue} that suits the job has GPUs of the type {wanted}"
    return RequestError(ErrorCode.GPUS, message + known, wanted)


def _capacity(host: Host, name: str) -> int:
    if name.startswith(gpu_types.PREFIX):
        return gpu_choice.capacity(host, name.removeprefix(gpu_types.PREFIX))
    return host.cores if name == CPUS else host.capacity.get(name, 0)


def _explain_too_large(
    spec: JobSpec, resolved: ResolvedRequest, candidate: CandidateQueue, config: ClusterConfig
) -> RequestError | None:
    """Name the first resource of which the job needs more than a pool, a node or the queue has."""
    cluster = config.cluster
    queue = spec.queues[0]
    request = resolved.request
    is_single_node = request.max_nodes == 1 or candidate.rule == "single" or spec.chunk_count == 1
    totals = request.total()
    for wanted in gpu_types.by_type(totals):
        if not any(gpu_choice.capacity(host, wanted) for host in candidate.hosts):
            return _explain_missing_gpu_type(wanted, queue, candidate)
    for name, total in totals.items():
        pool_size = cluster.resources[name].total if name in cluster.resources else None
        capacities = [_capacity(host, name) for host in candidate.hosts]
        largest_chunk = max(dict(chunk.amounts).get(name, 0) for chunk in request.chunks)
        per_node = total if is_single_node else largest_chunk + dict(request.each_node).get(name, 0)
        if pool_size is not None:
            needed = total
            available = pool_size
            where = "; the whole cluster has"
        elif per_node > max(capacities):
            needed = per_node
            available = max(capacities)
            where = f" on one node; the most in the queue {queue} is"
        else:
            needed = total
            available = sum(capacities)
            where = f"; all the nodes of the queue {queue} have"
        if needed > available:
            asked = cluster.describe({name: needed})
            if name == MEM and spec.mem_is_default:
                asked += " (the site's default)"
            message = f"the job asks for {asked}{where} {cluster.describe({name: available})}"
            error_code = ErrorCode.GPUS if name == GPUS and not available else ErrorCode.NEVER_FITS
            return RequestError(error_code, message)
    return None
