"""The nodes that a Slurm job or step names: in its options, in files, or one for each task."""

import re
from collections import Counter

from scheduling.core import host_ranges, units
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import Origin, Submission
from scheduling.dialects import hostlist
from scheduling.dialects.options import ParsedOptions

HOST_FILE_VARIABLE = "SLURM_HOSTFILE"


def names_or_path(text: str) -> list[str] | str:
    """Parse --nodelist or --exclude. As in Slurm, a value with a slash is the path of a file."""
    return text if "/" in text else hostlist.parse(text) if text else []


def named(options: ParsedOptions, origin: Origin, *keys: str) -> list[str]:
    """Return the nodes of the last of these options, as `hostlist.parse` gives them."""
    for given in options.occurrences(*keys)[-1:]:
        with given.quoted_in_errors():
            return read_file(given.value, origin) if isinstance(given.value, str) else given.value
    return []


def read_file(path: str, origin: Origin) -> list[str]:
    """Return the nodes in a host file, in order. `n1*2` stands for n1 twice."""
    if not origin.read_file:
        message = "a file of nodes can be read only by sbatch, salloc and srun; name the nodes"
        raise RequestError(ErrorCode.UNSUPPORTED, message)
    names: list[str] = []
    for number, line in enumerate(origin.read_file(path).splitlines(), 1):
        try:
            for item in re.findall(r"(?:[^\s,\[]|\[[^\]\s]{0,9999}\]?)+", line.partition("#")[0]):
                text, star, count = item.partition("*")
                copies = units.parse_count(count, 1, hostlist.MAX_HOSTS) if star else 1
                hosts = hostlist.expand(text)
                if len(names) + len(hosts) * copies > hostlist.MAX_HOSTS:
                    raise ValueError(f"a file may name {hostlist.MAX_HOSTS:,} nodes at most")
                names += (host for host in hosts for _ in range(copies))
        except ValueError as error:
            raise RequestError(ErrorCode.HOST, f"{excerpt(path)}, line {number}: {error}") from None
    if not names:
        raise RequestError(ErrorCode.HOST, f"{excerpt(path)} names no node")
    return names


def apply(options: ParsedOptions, submission: Submission) -> None:
    spec, origin = submission.spec, submission.origin
    if "exclude" in options:
        spec.excluded_hosts = list(dict.fromkeys(named(options, origin, "exclude")))
    if options.has_any("nodelist", "nodefile"):
        submission.node_of_task = named(options, origin, "nodelist", "nodefile")
        spec.required_hosts = list(dict.fromkeys(submission.node_of_task))


def make_room_for_layout(submission: Submission) -> None:
    """Size a job whose tasks each have a node named. Every node gets as many as the fullest."""
    spec, origin = submission.spec, submission.origin
    names, distribution = submission.node_of_task, spec.step_defaults.get("SLURM_DISTRIBUTION")
    if not names and (path := origin.environment.get(HOST_FILE_VARIABLE)) and origin.read_file:
        names, distribution = read_file(path, origin), distribution or "arbitrary"
    if not (names and distribution and distribution.lower().startswith("arbitrary")):
        return
    tasks = spec.chunk_count if spec.count_given else None
    counts = Counter(host_ranges.written_out(names)[:tasks])
    spec.required_hosts, spec.hosts = list(counts), []
    spec.min_nodes = spec.max_nodes = len(counts)
    spec.chunks_per_node = max(counts.values())
    spec.chunks = spec.chunks[:1]
    spec.chunks[0].count = spec.chunks_per_node * len(counts)
