"""Querying the nodes for the attempts that they have started, for a site that is being restored.

It changes nothing on the nodes. nodes/agent/state/attempt_history.py gives the answers.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from nodes.models import Node
from nodes.ssh import transport

CONCURRENCY = 64


@dataclass(frozen=True)
class AttemptHistory:
    """What one node has run since a backup."""

    incomplete_reason: str  # Why the node may have started more than is listed, or "".
    # The job id and array index of each start of a job that is not rerunnable.
    started: Sequence[tuple[int, int | None]] = ()
    highest_id: int = 0  # The highest epoch or attempt id that the node has seen.
    job_number: int = 0  # The node has run no job with a higher number.
    has_controller_link: bool = False  # A controller is still linked to the node.


def query_nodes(
    nodes: Sequence[Node], site_key: str, after_attempt: int
) -> dict[Node, AttemptHistory]:
    """Return each node's history after that attempt. The nodes are queried in parallel."""
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        answers = pool.map(
            lambda node: _query_node(node, node.target(site_key), after_attempt), nodes
        )
        return dict(zip(nodes, answers, strict=True))


def _query_node(node: Node, target: transport.Target, after_attempt: int) -> AttemptHistory:
    answer = transport.query_agent(target, "history", str(after_attempt))
    if "error" in answer:
        return AttemptHistory(f"it cannot be reached ({answer['error']})")
    if answer["owner"] not in (None, target.owner):
        return AttemptHistory("its spool is another site's")
    has_new_spool = node.facts and node.facts.get("spool_id") != answer["spool_id"]
    reason = ""
    if answer["is_led"]:
        reason = "it is still at work"
    elif not answer["is_whole"] or has_new_spool:
        reason = "its record does not reach back to the backup"
    return AttemptHistory(
        reason,
        [(job, index) for job, index in answer["started"]],
        answer["highest"],
        answer["job_number"],
        answer["is_led"],
    )
