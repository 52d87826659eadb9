"""Asking nodes what they remember, for a site that is being restored. It changes nothing there."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from nodes.models import Node
from nodes.ssh import transport

CONCURRENCY = 64


@dataclass(frozen=True)
class AttemptHistory:
    doubt: str  # Why it may have started more than it tells, or nothing.
    started: Sequence[tuple[int, int | None]] = ()  # Jobs that are not rerunnable, with the index.
    highest: int = 0  # Of the epochs and attempts that it has seen.
    job_number: int = 0  # It has run none above this.
    is_led: bool = False


def ask(nodes: Sequence[Node], site_key: str, after_attempt: int) -> dict[Node, AttemptHistory]:
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        answers = pool.map(lambda node: _ask(node, node.target(site_key), after_attempt), nodes)
        return dict(zip(nodes, answers, strict=True))


def _ask(node: Node, target: transport.Target, after_attempt: int) -> AttemptHistory:
    answer = transport.ask(target, "memory", str(after_attempt))
    if "error" in answer:
        return AttemptHistory(f"it cannot be reached ({answer['error']})")
    if answer["owner"] not in (None, target.owner):
        return AttemptHistory("its spool is another site's")
    doubts = {
        "it is still at work": answer["is_led"],
        "its record does not reach back to the backup": not answer["is_whole"]
        or (node.facts and node.facts.get("spool_id") != answer["spool_id"]),
    }
    return AttemptHistory(
        next((why for why, applies in doubts.items() if applies), ""),
        [(job, index) for job, index in answer["started"]],
        answer["highest"],
        answer["job_number"],
        answer["is_led"],
    )
