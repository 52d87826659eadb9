from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.script_editing.base import Pairs, Writer, share
from scheduling.dialects.script_editing.header import Header

_MAIL = {"b": "BEGIN", "e": "END", "a": "FAIL", "r": "REQUEUE", "t": "TIME_LIMIT"}


class SlurmWriter(Writer):
    plain = {
        "name": "--job-name",
        "project": "--account",
        "queue": "--partition",
        "walltime": "--time",
        "cores": "--cpus-per-task",
        "array": "--array",
        "dependencies": "--dependency",
        "reservation": "--reservation",
        "mail_to": "--mail-user",
        "hold": "--hold",
    }

    @staticmethod
    def dependencies(header: Header) -> str:
        return "".join(header.texts("dependency")[-1:])

    def _pairs(self, key: str, text: str) -> Pairs:
        parts = filter(None, text.split(","))
        names = ((p.removeprefix("gres:").removeprefix("gres/").split(":")[0], p) for p in parts)
        return [(self.terms.aliases.get(name.lower(), name.lower()), p) for name, p in names]

    def _write(self, changed: set[str]) -> None:
        header, spec, wanted = self.header, self.spec, self.wanted
        nodes = wanted.nodes or 1
        if "tasks" in changed:
            if (wanted.tasks or nodes) < nodes:
                raise RequestError(ErrorCode.VALUE, f"{nodes} nodes need {nodes} tasks at least")
            header.put("--ntasks", str(wanted.tasks or ""), "ntasks-per-node")
        elif "nodes" in changed and spec.count_given:
            if spec.chunks_per_node:
                header.put("--ntasks", "")
            elif spec.chunk_count < nodes:
                header.put("--ntasks", str(nodes))
        if "nodes" in changed:
            header.put("--nodes", str(wanted.nodes or ""))
        elif "tasks" not in changed:
            nodes = spec.node_count
        if "memory" in changed or (spec.mem_per_node_bytes and nodes != spec.node_count):
            size = share(wanted.memory, nodes).removesuffix("B")
            header.put("--mem", size, "mem-per-cpu", "mem-per-gpu")
        if "gpus" in changed or (spec.gpus_per_node and nodes != spec.node_count):
            self._write_gpus(nodes)
        if "mail" in changed:
            letters = wanted.mail + "".join(set(spec.mail_events) & set("rt"))
            types = [word for letter, word in _MAIL.items() if letter in letters]
            header.put("--mail-type", ",".join(types + ["ARRAY_TASKS"] * spec.mail_each_task))

    def _write_gpus(self, nodes: int) -> None:
        ways, count = ("gpus", "gpus-per-node", "gpus-per-task"), self.wanted.gpus or 0
        in_gres = [part.partition("gpu")[2][1:] for _, part in self.parts("gres", "gpu", "gpus")]
        old = "".join([*self.header.texts(*ways), *in_gres][-1:]).partition(":")[0]
        kind = f"{old}:" if old[:1].isalpha() else ""
        by_node = bool(count and in_gres and count % nodes == 0)
        self.put_part("--gres", f"gpu:{kind}{count // nodes}" * by_node, "gpu", "gpus")
        self.header.put("--gpus", f"{kind}{count}" if count and not by_node else "", *ways)
