"""Parses Grid Engine's `-l`: node requirements, process limits, and amounts for each slot."""

import re

from scheduling.core import units
from scheduling.core.errors import ErrorCode, excerpt
from scheduling.core.jobspec import UNLIMITED_WALLTIME, Chunk, JobSpec, Submission, WarningSignal
from scheduling.dialects import values
from scheduling.dialects.base import Aliases
from scheduling.dialects.options import GivenOption, yes_or_no

GRACE_SECONDS = 60  # From s_rt's warning to the end, for a job without h_rt.

# The built-in resources, with their descriptions for docs/commands.md.
RESOURCES = {
    "h_rt": "The longest that the job may run: seconds, or `H:M:S`. Also `rt`.",
    "s_rt": "When the job gets USR1. Without `h_rt`, it is killed a minute later.",
    "memory": "Memory for each slot. A number alone is GB. Also `mem`.",
    "scratch": "Scratch space for each slot. A number alone is GB.",
    "gpus": "GPUs for the whole job. Also `gpu`, `ngpus`.",
    "gpu_type": "Their type, such as `a100`, or patterns joined by `|`. Also `gpu_model`.",
    "slots": "That many cores on one node, with no parallel environment.",
    "h_vmem": "Address space for each slot; also its memory, if nothing else says.",
    "h_rss": "Memory for each slot, if `memory` does not say.",
    "h_data": "Data segment for each slot; by default `h_vmem`.",
    "h_stack": "Stack for each slot.",
    "h_core": "Core file size for each slot.",
    "h_fsize": "File size for each slot.",
    "h_cpu": "CPU time for each slot. Also `cput`.",
    "hostname": "Nodes, as patterns joined by `|`; `!` before them excludes. Also `h`.",
    "arch": "The nodes' architecture, such as `lx-amd64` or `x86_64`. Also `a`.",
    "qos": "The quality of service.",
    "qname": "The same as `-q`.",
    "exclusive": "Share no node with other jobs. Also `excl`.",
    "mem_free": "Memory that must be free on the node; likewise `swap_free`, `virtual_free`.",
    "mem_total": "Memory that the node must have; likewise `swap_total`, `virtual_total`.",
    "num_proc": "Cores that the node must have.",
}
_SYNONYMS = {
    "h": "hostname", "a": "arch", "q": "qname", "s": "slots", "excl": "exclusive",
    "mem": "memory", "gpu": "gpus", "ngpus": "gpus", "cput": "h_cpu", "p": "num_proc",
    "mf": "mem_free", "sf": "swap_free", "vf": "virtual_free",
    "mt": "mem_total", "st": "swap_total", "vt": "virtual_total",
}  # fmt: skip
# The rlimit for each resource that has an h_ and an s_ form. Run time (rt) is not an rlimit.
_LIMITS = {
    "vmem": "AS", "rss": "RSS", "data": "DATA", "stack": "STACK",
    "core": "CORE", "fsize": "FSIZE", "cpu": "CPU", "rt": "",
}  # fmt: skip
_MINIMUM = re.compile(r"(mem|swap|virtual)_(free|total)")


def size(text: str, default_unit: int = 1) -> int:
    """Parse a size. As in Grid Engine, `k`, `m` and `g` count in 1000s, and capitals in 1024s."""
    return units.parse_size(text, default_unit=default_unit, decimal_lower_case=True)


def duration(text: str) -> int:
    """Parse seconds or `H:M:S`, in which an empty field is 0, as in `1::`."""
    if text.count(":") == 1:
        raise ValueError("two fields could be hours or minutes; write H:M:S, such as 2:30:00")
    return units.parse_duration(re.sub(r"(?<![^:])(?=:|\Z)", "0", text) if ":" in text else text)


def apply(requests: list[GivenOption], submission: Submission, aliases: Aliases) -> None:
    """Apply each `-l`. A resource's last value wins."""
    spec = submission.spec
    requested: dict[str, tuple[str, GivenOption]] = {}
    for given in requests:
        with given.quoted_in_errors(ErrorCode.RESOURCE_VALUE):
            for item in given.text.removesuffix(",").split(","):
                name, equals, text = item.strip().partition("=")
                if not re.fullmatch(r"[A-Za-z_][\w.-]{0,63}", name, re.A):
                    raise ValueError(f"expected resource=value at '{excerpt(item)}'")
                name = aliases.get(name.lower(), name.lower())
                name = _SYNONYMS.get(name, f"h_{name}" if name in _LIMITS else name)
                requested[name] = (text if equals else "true", given)
    # Of the resources that state memory, the later in this order wins.
    order = ("s_vmem", "h_vmem", "s_rss", "h_rss", "memory")
    for name in sorted(requested, key=lambda name: order.index(name) if name in order else -1):
        text, given = requested[name]
        with given.quoted_in_errors(ErrorCode.RESOURCE_VALUE):
            try:
                _set_resource(spec, name, text)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
    if "s_rt" in requested and spec.walltime_seconds is None and spec.warning_signals:
        spec.walltime_seconds = spec.warning_signals[-1].seconds + GRACE_SECONDS


def set_slots(spec: JobSpec, slots: list[tuple[int, int]]) -> None:
    """Size the job by its smallest number of slots.

    A slot is a chunk of one core. It keeps the memory and resources that were requested before.
    """
    old = spec.chunks[0]
    min_slots, _ = slots[0]
    spec.chunks = [Chunk(min_slots, 1, old.mem_bytes, resources=old.resources)]
    spec.slots = slots
    spec.count_given = True


def _set_resource(spec: JobSpec, name: str, text: str) -> None:
    prefix, _, limit = name.partition("_")
    if prefix in ("h", "s") and limit in _LIMITS:
        _set_limit(spec, limit, text, hard=prefix == "h")
    elif name == "memory":
        _set_memory(spec, size(text, default_unit=units.GB))
    elif name == "scratch":
        spec.chunks[0].resources["scratch"] = units.format_exact_size(
            size(text, default_unit=units.GB)
        )
    elif name == "gpus":
        spec.clear_gpus()
        spec.gpus_per_job = 1 if text.lower() == "true" else units.parse_count(text, 0)
    elif name == "slots":
        count = units.parse_count(text)
        set_slots(spec, [(count, count)])
        spec.max_nodes = 1
    elif name == "hostname":
        patterns = values.word(text.lstrip("!").strip("()")).split("|")
        setattr(spec, "excluded_hosts" if text.startswith("!") else "hosts", patterns)
    elif name == "arch":
        spec.arch = values.word(text)
    elif name == "qos":
        spec.qos = values.word(text)
    elif name == "qname":
        spec.queues = values.word(text).split("|")
    elif name == "exclusive":
        spec.exclusive = yes_or_no(text)
    elif name == "num_proc":
        spec.minimums[name] = units.parse_count(text)
    elif _MINIMUM.fullmatch(name):
        spec.minimums[name] = size(text)
    else:
        spec.chunks[0].resources[name] = values.word(text)


def _set_memory(spec: JobSpec, per_slot: int) -> None:
    if per_slot < units.MB:
        raise ValueError("a slot needs 1M at least; a size without a unit is in bytes")
    spec.clear_memory()
    spec.mem_per_cpu_bytes = per_slot


def _set_limit(spec: JobSpec, name: str, text: str, *, hard: bool) -> None:
    value = None
    if text.lower() != "infinity":
        value = duration(text) if name in ("rt", "cpu") else size(text)
    if name == "rt":
        if value == 0:
            raise ValueError("it must be a second at least")
        if hard:
            spec.walltime_seconds = value or UNLIMITED_WALLTIME
        elif value:
            spec.warning_signals = [WarningSignal("USR1", value, "all", from_start=True)]
        return
    old_soft, old_hard = spec.process_limits.get(_LIMITS[name], (None, None))
    spec.process_limits[_LIMITS[name]] = (old_soft, value) if hard else (value, old_hard)
    spec.limits_per_slot = True
    if name in ("vmem", "rss") and value is not None:
        _set_memory(spec, value)
