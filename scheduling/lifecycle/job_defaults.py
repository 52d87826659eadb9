"""The walltime, cores and memory that a job gets when its request leaves them out."""

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.jobspec import UNLIMITED_WALLTIME, JobSpec
from scheduling.models import Queue
from scheduling.planner.cluster import CPUS, MEM, UNLIMITED, Host

FALLBACK_MEM_PER_CORE = 512 * units.MB  # While no node has reported its size.


def default_walltime(queue: Queue, config: ClusterConfig, is_destination: bool) -> int | None:
    """Return the walltime of a job that gives none: the queue's default or maximum, or the site's.

    A routing queue that has neither figure returns None, and leaves the choice to its destination.
    """
    queue_default = queue.default_walltime_seconds or queue.max_walltime_seconds
    if queue_default or not is_destination:
        return queue_default
    if site_default := config.site.default_walltime_seconds:
        return max(site_default, queue.min_walltime_seconds or 0)
    return UNLIMITED_WALLTIME


def fill_defaults(
    spec: JobSpec,
    hosts: list[Host],
    config: ClusterConfig,
    queue: Queue | None = None,
    *,
    for_many_jobs: bool = False,
) -> None:
    """Give the request the cores and memory that it leaves open, to suit these nodes.

    `for_many_jobs` is for an advance reservation, whose cores are of no use to the jobs in it
    without the cores' part of the memory.
    """
    if spec.mem_is_default:
        spec.clear_memory()
    for chunk in spec.chunks:
        chunk.ncpus = chunk.ncpus or config.site.default_ncpus
    spec.cpus_per_core = _cpus_per_core(spec, hosts, config)
    mem_per_unit = (spec.mem_per_cpu_bytes, spec.mem_per_gpu_bytes, spec.mem_per_node_bytes)
    if spec.mem_per_job_bytes or any(amount is not None for amount in mem_per_unit):
        return
    mem_per_core = _min_mem_per_core(hosts)
    spec.mem_is_default = not any(chunk.mem_bytes for chunk in spec.chunks)
    for chunk in spec.chunks:
        proportional = mem_per_core * (chunk.ncpus or 1) // spec.cpus_per_core
        default = config.site.default_mem_bytes or proportional
        if queue:
            default = _default_in_queue(default, chunk.ncpus or 1, queue)
        if for_many_jobs:
            default = max(default, proportional)
        chunk.mem_bytes = chunk.mem_bytes or default
    # Many sites use mem_free as the request itself, so the default limit is never below it.
    mem_free = max(spec.minimums.get(name, 0) for name in ("mem_free", "virtual_free"))
    if spec.mem_is_default and mem_free > spec.total_mem_bytes:
        spec.mem_per_node_bytes = mem_free - spec.total_mem_bytes


def _default_in_queue(usual_bytes: int, cpus: int, queue: Queue) -> int:
    """Return a chunk's default memory, which by itself never costs it more cores."""
    own = (queue.default_mem_per_core_bytes or 0) * cpus or usual_bytes
    return min(own, (queue.max_mem_per_core_bytes or own) * cpus)


def _cpus_per_core(spec: JobSpec, hosts: list[Host], config: ClusterConfig) -> int:
    """Return how many of the job's CPUs to put on a core, if it asks to use several threads.

    That takes nodes that give out whole cores, and a request that comes to whole cores.
    """
    wanted = spec.tasks_per_core or spec.threads_per_core or 1
    wanted = UNLIMITED if spec.hint == "multithread" else wanted
    if wanted == 1 or spec.threads_per_core == 1 or len(spec.chunks) > 1 or spec.slots:
        return 1
    if named := config.cluster.index.called(spec.required_hosts):
        hosts = [config.cluster.index.by_id[node_id] for node_id in named]
    suitable = (h for h in hosts if h.topology and h.topology[-1] >= spec.threads_per_core)
    threads = min(wanted, min((host.threads_per_cpu for host in suitable), default=1))
    [task] = spec.chunks
    if (task.ncpus or 1) > 1:
        is_whole = not spec.tasks_per_core and (task.ncpus or 1) % threads == 0
    else:
        counts = task.count, spec.chunks_per_node or 0, spec.tasks_per_socket
        is_whole = not any(count % threads for count in counts)
        is_whole &= task.count // threads >= spec.node_count
    return threads if is_whole else 1


def _min_mem_per_core(hosts: list[Host]) -> int:
    """Return the bytes per core that each of these nodes has, rounded down to whole megabytes."""
    ratios = [
        host.capacity[MEM] // host.capacity[CPUS]
        for host in hosts
        if UNLIMITED not in (host.capacity[CPUS], host.capacity[MEM])
    ]
    megabytes = min(ratios, default=FALLBACK_MEM_PER_CORE) // units.MB
    return int(max(megabytes, 1) * units.MB)
