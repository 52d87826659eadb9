"""An attempt's parts, one on each of its nodes, and the one result that their reports make.

Nothing here is stored. No node is told to forget its report before the whole attempt has ended,
so a new leader hears them all again.
"""

from nodes.agent.protocol import Message
from scheduling.accounting.usage_samples import Point, Sampler
from scheduling.models import Attempt

_SUMMED = ("cpu_seconds", "mem_bytes", "peak_mem_bytes", "peak_vmem_bytes")
_FAULTS = ("memory", "lost", "node", "launch")  # On any node, these end the whole job.
_OF_A_LAUNCH = {"lacks", "doubtful", "final"}


class MultinodeResult:
    def __init__(self, attempt: Attempt) -> None:
        self.names = {part["node"]: part["name"] for part in attempt.placement}
        self.first = attempt.node_ids[0]
        self.ready: set[int] = set()
        self.ended: dict[int, Message] = {}
        self._latest: dict[int, Message] = {}
        self._sampler = Sampler(attempt.peak_mem_bytes)
        self._heard: set[int] = set()

    @property
    def unended(self) -> list[int]:
        return [node for node in self.names if node not in self.ended]

    def usage(self, node: int, report: Message) -> Message:
        """Take in one node's figures, and return the job's."""
        self._latest[node] = {**self._latest.get(node, {}), **report}
        known = (name for name in _SUMMED if any(name in r for r in self._latest.values()))
        sums = {name: sum(r.get(name, 0) for r in self._latest.values()) for name in known}
        return {**self._latest.get(self.first, {}), **sums}

    def sample(self, node: int, usage: Message) -> Point | None:
        """A point to store, if one is due. Sums are of one moment once all nodes have reported."""
        self._heard.add(node)
        if not self._heard.issuperset(self.unended):
            return None
        self._heard.clear()
        now = Point(*(usage.get(name, 0) for name in Point._fields))
        return self._sampler.take(now, usage.get("peak_mem_bytes", 0))

    def _fault(self) -> Message:
        for node, report in self.ended.items():
            if node != self.first and report["cause"] in _FAULTS:
                told = {"cause": report["cause"], "message": report.get("message", "")}
                told |= {name: report[name] for name in report.keys() & _OF_A_LAUNCH}
                return {**told, "node": self.names[node]}
        return {}

    def stop_order(self) -> Message:
        """What the nodes that are still at work must be told, if anything."""
        if self.first not in self.ended:
            return self._fault()
        if (report := self.ended[self.first])["cause"] != "lost":
            return {"cause": "done"}
        # That a node was given up is known only here. A new leader learns it from the others' ends.
        return {"cause": "lost", "message": report.get("message", "")}

    def result(self) -> Message:
        for node, report in self.ended.items():
            self.usage(node, report)
        whole, fault = self.usage(self.first, self.ended[self.first]), self._fault()
        for report in self.ended.values():
            whole |= {"unconfirmed": True} if report["cause"] == "lost" else {}
            whole |= {name: report[name] for name in report.keys() & {"process_limit"}}
        if whole["cause"] == "lost" and next(iter(self.ended)) == self.first:
            return whole  # The others ended later, and only repeat what they were told.
        # A script often ends by itself on the death of a rank, before the cause is known.
        if fault and whole["cause"] in ("", fault["cause"]):
            if whole["cause"] or fault["cause"] == "memory" or whole.get("exit_code") != 0:
                return {**whole, **fault}
        return whole
