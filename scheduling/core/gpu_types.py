"""The names of types of GPU, and how a job's spec says which it wants.

A node's types are plain names, such as a100. What a job wants may also be a pattern, such as
`a100|h*`. planner/gpu_choice.py decides which of a node's GPUs a job gets.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from scheduling.core.jobspec import Chunk, JobSpec

# The resources by which PBS and Grid Engine jobs name a type. A site may define them too.
RESOURCE_NAMES = ("gpu_type", "gpu_model", "gputype")
PREFIX = "gpu:"  # Among amounts, `gpu:a100` is how many of the `gpus` are of that type.
ANY = ""
MAX_TYPES = 16  # In one request.


def parse(text: str) -> str:
    """Check a type that a job asks for, and return it in lower case. Raises ValueError."""
    if not re.fullmatch(r"[\w.+*?|-]{1,200}", text, re.A):
        raise ValueError("expected a type of GPU, such as a100")
    return text.lower()


def by_type(amounts: Mapping[str, int]) -> dict[str, int]:
    """Return the amounts that are GPUs of some type, by that type."""
    return {n.removeprefix(PREFIX): count for n, count in amounts.items() if n.startswith(PREFIX)}


def wanted_type(spec: JobSpec, chunk: Chunk, ignored: Collection[str] = ()) -> str:
    """Return the type of a chunk's GPUs as it was written, or `ANY`. `ignored` are resources."""
    names = [name for name in RESOURCE_NAMES if name not in ignored]
    given = (each.get(name) for each in (chunk.resources, spec.job_resources) for name in names)
    return spec.gpu_type or next(filter(None, given), ANY)


def split(spec: JobSpec, chunk: Chunk, count: int, ignored: Collection[str] = ()) -> Counter[str]:
    """Divide so many GPUs of a chunk, a node or the job by type. Those of any type are left out."""
    if spec.gpu_mix:
        times = count // sum(spec.gpu_mix.values())
        return +Counter({name: each * times for name, each in spec.gpu_mix.items() if name})
    name = wanted_type(spec, chunk, ignored)
    return +Counter({name.lower(): count} if name else {})


def totals(spec: JobSpec) -> Counter[str]:
    """Return how many GPUs of each type the whole job asks for."""
    total = Counter[str]()
    for chunk in spec.chunks:
        total += split(spec, chunk, chunk.count * chunk.ngpus)
    others = spec.gpus_per_node * spec.node_count + spec.gpus_per_job
    return total + split(spec, spec.chunks[0], others)
