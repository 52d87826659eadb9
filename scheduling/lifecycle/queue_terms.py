"""What a queue does to the size of its jobs: whole nodes, and limits on their memory."""

from collections.abc import Iterator

from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.models import Queue, Site


def apply(spec: JobSpec, queue: Queue) -> None:
    """Fit a request that has its defaults to the queue, or raise `RequestError`."""
    if spec.exclusive_by_queue or not spec.exclusive:
        spec.exclusive = spec.exclusive_by_queue = queue.exclusive
    if spec.mem_per_node_bytes == 0 and not spec.exclusive:  # All of it, as far as is allowed.
        if queue.max_mem_per_core_bytes:
            spec.mem_per_node_bytes, spec.mem_per_cpu_bytes = None, queue.max_mem_per_core_bytes
        elif queue.max_mem_per_node_bytes:
            spec.mem_per_node_bytes = queue.max_mem_per_node_bytes
    if queue.max_mem_per_core_bytes and not spec.exclusive:
        _add_cores_for_memory(spec, queue.max_mem_per_core_bytes)
    if most := queue.max_mem_per_node_bytes:
        _keep_within_node_memory(spec, most, queue.name)


def _add_cores_for_memory(spec: JobSpec, most: int) -> None:
    """Give each task more cores, and the same memory, as Slurm's MaxMemPerCPU does."""
    cpus = spec.total_cpus * spec.cpus_per_core
    if spec.total_mem_bytes <= most * cpus:
        return
    if per_cpu := spec.mem_per_cpu_bytes:
        factor = -(-per_cpu // most)
        spec.mem_per_cpu_bytes = -(-per_cpu // (factor * units.MB)) * units.MB
        for chunk in spec.chunks:
            chunk.ncpus = (chunk.ncpus or 1) * factor
        return
    in_chunks = sum(chunk.count * (chunk.mem_bytes or 0) for chunk in spec.chunks)
    share = -(-(spec.total_mem_bytes - in_chunks) // spec.chunk_count)
    for chunk in spec.chunks:
        needed = -(-((chunk.mem_bytes or 0) + share) // (most * spec.cpus_per_core))
        chunk.ncpus = max(chunk.ncpus or 1, needed * spec.cpus_per_core)


def _keep_within_node_memory(spec: JobSpec, most: int, queue: str) -> None:
    """Refuse a job whose least on a node is too much, and spread one whose tasks would add up."""
    nodes = 1 if spec.place == "pack" else spec.max_nodes or spec.chunk_count
    tasks = max(-(-spec.chunk_count // nodes), min(spec.chunks_per_node or 0, spec.chunk_count))
    for chunk in spec.chunks if spec.mem_is_default else ():
        chunk.mem_bytes = min(chunk.mem_bytes or 0, max(most // tasks // units.MB, 1) * units.MB)
    per_cpu, per_gpu = spec.mem_per_cpu_bytes or 0, spec.mem_per_gpu_bytes or 0
    per_task = max(
        (chunk.mem_bytes or 0) + per_cpu * (chunk.ncpus or 1) + per_gpu * chunk.ngpus
        for chunk in spec.chunks
    )
    per_task += (spec.mem_per_job_bytes or 0) // spec.chunk_count
    fixed = (spec.mem_per_node_bytes or 0) + per_gpu * (spec.gpus_per_node + spec.gpus_per_job)
    if (least := fixed + per_task * tasks) > most:
        message = (
            f"the job needs {units.format_size(least)} of memory on a node; "
            f"the limit in the queue {queue} is {units.format_size(most)}"
        )
        raise RequestError(ErrorCode.NEVER_FITS, message)
    if not spec.chunks_per_node and fixed + per_task * spec.chunk_count > most:
        spec.chunks_per_node = max((most - fixed) // per_task, spec.tasks_placed_together)


def warnings(asked: JobSpec, admitted: JobSpec, queue: Queue, site: Site) -> Iterator[str]:
    """Tell the owner of cores that were added, since those are charged."""
    cpus = sum(chunk.count * (chunk.ncpus or site.default_ncpus) for chunk in asked.chunks)
    most = queue.max_mem_per_core_bytes
    if most and admitted.total_cpus * admitted.cpus_per_core > cpus:
        yield (
            f"the job gets {admitted.total_cpus:,} cores, because the queue {queue} allows "
            f"{units.format_size(most)} of memory for each"
        )
