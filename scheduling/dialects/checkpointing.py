"""How a job asks for checkpoints, and what that comes to in its queue."""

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


class Chosen(NamedTuple):
    method: str
    signal: str
    interval_seconds: int


def method(text: str) -> str:
    kind, colon, name = text.strip().lower().partition(":")
    if kind not in ("signal", "criu", "none") or (colon and kind != "signal"):
        raise ValueError("expected signal, signal:NAME, criu or none")
    if colon and not name:
        raise ValueError("name a signal after the colon, as in signal:USR2")
    if colon and (name := values.signal_name(name)) in ("KILL", "STOP"):
        raise ValueError(f"no program can catch the signal {name}")
    return kind + colon + name


OPTIONS = (
    Option(
        "--checkpoint",
        "METHOD",
        "Take checkpoints: signal, signal:NAME, criu or none.",
        method,
        sets="checkpoint_method",
        own=True,
    ),
    Option(
        "--checkpoint-every",
        "HH:MM:SS",
        "The running time between checkpoints.",
        units.full_duration,
        sets="checkpoint_seconds",
        own=True,
    ),
    Option("--harvest", help="It may run on idle workstations.", sets="harvest", own=True),
)


def set_enabled(spec: JobSpec, *, on: bool) -> None:
    """For `-c`, which names no method but overrules an earlier word on whether to have any."""
    if not on or spec.checkpoint_method == "none":
        spec.checkpoint_method = "" if on else "none"


def is_asked_for(spec: JobSpec) -> bool:
    asks = spec.checkpoint_method or spec.checkpoint or spec.checkpoint_seconds
    return bool(asks) and spec.checkpoint_method != "none"


def choose(spec: JobSpec, queues_method: str, queues_seconds: int | None) -> Chosen | None:
    """The job's word beats its queue's."""
    named = "criu" if _TRANSPARENT.search(spec.checkpoint) else ""
    offered = method(queues_method or "none").replace("none", "")
    text = spec.checkpoint_method or named or offered or "signal" * is_asked_for(spec)
    if spec.interactive or text in ("", "none"):
        return None
    seconds = spec.checkpoint_seconds
    if seconds is None:
        minutes = re.search(r"\b(?:[cw]|interval)=(\d{1,9})", spec.checkpoint)
        is_periodic = re.match(r"[cw]\Z|.*periodic", spec.checkpoint)
        usual = queues_seconds or (DEFAULT_INTERVAL_SECONDS if is_periodic else 0)
        seconds = int(minutes[1]) * 60 if minutes else usual
    kind, _, signal = text.partition(":")
    return Chosen(kind, signal or DEFAULT_SIGNAL, seconds)
