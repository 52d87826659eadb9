"""The checkpoint options, and how a job's request combines with its queue's defaults."""

import re
from typing import NamedTuple

from scheduling.core import units
from scheduling.core.jobspec import JobSpec
from scheduling.dialects import values
from scheduling.dialects.options import Option

DEFAULT_SIGNAL = "USR1"
DEFAULT_INTERVAL_SECONDS = 3600
# What Grid Engine sites call their checkpointing environments.
_TRANSPARENT = re.compile(r"criu|blcr|transparent", re.I)


class CheckpointPlan(NamedTuple):
    """How a job is checkpointed. An interval of 0 means that no periodic checkpoints are taken."""

    method: str
    signal: str
    interval_seconds: int


def parse_method(text: str) -> str:
    """Parse the value of --checkpoint into its stored form, such as `signal:USR2`."""
    kind, colon, name = text.strip().lower().partition(":")
    if kind not in ("signal", "criu", "none") or (colon and kind != "signal"):
        raise ValueError("expected signal, signal:NAME, criu or none")
    if not colon:
        return kind
    if not name:
        raise ValueError("name a signal after the colon, as in signal:USR2")
    name = values.signal_name(name)
    if name in ("KILL", "STOP"):
        raise ValueError(f"no program can catch the signal {name}")
    return f"{kind}:{name}"


OPTIONS = (
    Option(
        "--checkpoint",
        "METHOD",
        "Take checkpoints: signal, signal:NAME, criu or none.",
        parse_method,
        sets="checkpoint_method",
        extension=True,
    ),
    Option(
        "--checkpoint-every",
        "HH:MM:SS",
        "The running time between checkpoints.",
        units.parse_full_duration,
        sets="checkpoint_seconds",
        extension=True,
    ),
    Option("--harvest", help="It may run on idle workstations.", sets="harvest", extension=True),
)


def set_enabled(spec: JobSpec, *, on: bool) -> None:
    """Turn checkpoints on or off for qsub's `-c`, which overrides that but names no method."""
    if not on:
        spec.checkpoint_method = "none"
    elif spec.checkpoint_method == "none":
        spec.checkpoint_method = ""


def is_requested(spec: JobSpec) -> bool:
    """Return whether the job itself asks for checkpoints, by any dialect's option."""
    has_option = spec.checkpoint_method or spec.checkpoint or spec.checkpoint_seconds
    return bool(has_option) and spec.checkpoint_method != "none"


def choose(spec: JobSpec, queue_method: str, queue_seconds: int | None) -> CheckpointPlan | None:
    """Return how the job is checkpointed, or None if it is not. The job overrides its queue."""
    chosen = _choose_method(spec, queue_method)
    if spec.interactive or chosen == "none":
        return None
    kind, _, signal = chosen.partition(":")
    return CheckpointPlan(kind, signal or DEFAULT_SIGNAL, _choose_interval(spec, queue_seconds))


def _choose_method(spec: JobSpec, queue_method: str) -> str:
    if spec.checkpoint_method:
        return spec.checkpoint_method
    if _TRANSPARENT.search(spec.checkpoint):
        return "criu"
    default = parse_method(queue_method or "none")
    if default == "criu" and spec.container:  # CRIU cannot save one.
        default = "none"
    return "signal" if default == "none" and is_requested(spec) else default


def _choose_interval(spec: JobSpec, queue_seconds: int | None) -> int:
    if spec.checkpoint_seconds is not None:
        return spec.checkpoint_seconds
    # `spec.checkpoint` has the text of PBS's -c, in which an interval is in minutes.
    if minutes := re.search(r"\b(?:[cw]|interval)=(\d{1,9})", spec.checkpoint):
        return int(minutes[1]) * 60
    is_periodic = re.match(r"[cw]\Z|.*periodic", spec.checkpoint)
    return queue_seconds or (DEFAULT_INTERVAL_SECONDS if is_periodic else 0)
