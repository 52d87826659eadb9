"""Combines the reports from an attempt's nodes into one usage figure and one result.

Nothing here is stored. No node may forget its report before the whole attempt has ended, so a new
leader receives them all again.
"""

from nodes.agent.protocol import Message
from scheduling.accounting.usage_samples import Point, Sampler
from scheduling.models import Attempt

# These figures are summed over the nodes. Any other is taken from the first node.
_SUMMED_FIGURES = ("cpu_seconds", "mem_bytes", "peak_mem_bytes", "peak_vmem_bytes")
_FATAL_CAUSES = ("memory", "lost", "node", "launch")  # On any node, these end the whole attempt.
_LAUNCH_FAILURE_KEYS = {"lacks", "doubtful", "final"}


class MultinodeResult:
    """What each node of one attempt has reported so far. Nodes are identified by their ids."""

    def __init__(self, attempt: Attempt) -> None:
        self.node_names = {part["node"]: part["name"] for part in attempt.placement}
        self.first_node = attempt.node_ids[0]  # It runs the script.
        self.ready: set[int] = set()
        self.ended: dict[int, Message] = {}  # The end reports, in the order of their arrival.
        self._latest_usage: dict[int, Message] = {}
        self._sums: dict[str, float] = {}  # Of the latest figures.
        self._first_failure: Message = {}  # The earliest fatal end on a node other than the first.
        self._sampler = Sampler(attempt.peak_mem_bytes)
        self._unreported_since_sample = set(self.node_names)  # Of the unfinished nodes.

    @property
    def unfinished_nodes(self) -> list[int]:
        """The nodes that have not reported an end."""
        return [node_id for node_id in self.node_names if node_id not in self.ended]

    def add_usage(self, node_id: int, report: Message) -> Message:
        """Record one node's figures, and return those of the whole attempt."""
        latest = self._latest_usage.setdefault(node_id, {})
        for name in report.keys() & _SUMMED_FIGURES:
            others = self._sums.get(name, 0) - latest.get(name, 0)
            self._sums[name] = round(others + report[name], 3)
        latest.update(report)
        return {**self._latest_usage.get(self.first_node, {}), **self._sums}

    def add_end(self, node_id: int, report: Message) -> None:
        """Record a node's end. A repeated report changes nothing."""
        if node_id in self.ended:
            return
        self.ended[node_id] = report
        self._unreported_since_sample.discard(node_id)
        is_fatal = node_id != self.first_node and report["cause"] in _FATAL_CAUSES
        if is_fatal and not self._first_failure:
            failure = {"cause": report["cause"], "message": report.get("message", "")}
            failure |= {key: report[key] for key in report.keys() & _LAUNCH_FAILURE_KEYS}
            self._first_failure = failure | {"node": self.node_names[node_id]}

    def sample(self, node_id: int, usage: Message) -> Point | None:
        """Return a point for the job's charts, if one is due.

        The sums describe a single moment only once every node has reported since the last point.
        """
        self._unreported_since_sample.discard(node_id)
        if self._unreported_since_sample:
            return None
        self._unreported_since_sample.update(self.unfinished_nodes)
        point = Point(*(usage.get(name, 0) for name in Point._fields))
        return self._sampler.take(point, usage.get("peak_mem_bytes", 0))

    def stop_reason(self) -> Message:
        """Return the fields of a `stop` for the unfinished nodes, or {} if they may run on."""
        if self.first_node not in self.ended:
            return self._first_failure
        report = self.ended[self.first_node]
        if report["cause"] != "lost":
            return {"cause": "done"}
        # Only this scheduler knows that the first node was lost. The other nodes repeat the cause
        # in their own reports, from which a new leader can learn it.
        return {"cause": "lost", "message": report.get("message", "")}

    def result(self) -> Message:
        """Return the end report of the whole attempt. Call it once every node has ended."""
        for node_id, report in self.ended.items():
            self.add_usage(node_id, report)
        result = self.add_usage(self.first_node, self.ended[self.first_node])
        for report in self.ended.values():
            if report["cause"] == "lost":
                result["unconfirmed"] = True
            if "process_limit" in report:
                result["process_limit"] = report["process_limit"]
        first_to_end = next(iter(self.ended))
        if result["cause"] == "lost" and first_to_end == self.first_node:
            return result  # The other nodes only repeat the cause from their `stop` messages.
        failure = self._first_failure
        if failure and _explains_end(failure, result):
            return result | failure
        return result


def _explains_end(failure: Message, first_node_result: Message) -> bool:
    """Return whether another node's failure, and not the first node's report, is the cause."""
    if cause := first_node_result["cause"]:
        return bool(cause == failure["cause"])
    # A script often ends by itself when a rank dies, before the scheduler knows the cause.
    return bool(failure["cause"] == "memory" or first_node_result.get("exit_code") != 0)
