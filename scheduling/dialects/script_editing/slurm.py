"""Writing the form's fields as #SBATCH directives."""

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.script_editing.base import NamedParts, Writer, memory_share
from scheduling.dialects.script_editing.header import Header

_MAIL_TYPES = {"b": "BEGIN", "e": "END", "a": "FAIL", "r": "REQUEUE", "t": "TIME_LIMIT"}


class SlurmWriter(Writer):
    """Writes sbatch's syntax, in which memory and generic resources are per node."""

    simple_options = {
        "name": "--job-name",
        "project": "--account",
        "queue": "--partition",
        "qos": "--qos",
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

    def _split_parts(self, key: str, text: str) -> NamedParts:
        pairs = []
        for part in filter(None, text.split(",")):
            name = part.removeprefix("gres:").removeprefix("gres/").partition(":")[0].lower()
            pairs.append((self.site_names.aliases.get(name, name), part))
        return pairs

    def _write_other_fields(self, changed: set[str]) -> None:
        header = self.header
        spec = self.spec
        wanted = self.wanted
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
            size = memory_share(wanted.memory, nodes).removesuffix("B")
            header.put("--mem", size, "mem-per-cpu", "mem-per-gpu")
        if changed & {"gpus", "gpu_type"} or (spec.gpus_per_node and nodes != spec.node_count):
            self._write_gpus(nodes)
        if "mail" in changed:
            # The form has no boxes for REQUEUE and TIME_LIMIT, so the script's choice stays.
            letters = wanted.mail + "".join(set(spec.mail_events) & set("rt"))
            types = [word for letter, word in _MAIL_TYPES.items() if letter in letters]
            if spec.mail_each_task:
                types.append("ARRAY_TASKS")
            header.put("--mail-type", ",".join(types))

    def _write_gpus(self, nodes: int) -> None:
        """Write the number of GPUs and their type, in --gres if the number divides evenly."""
        gpu_options = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
        count = self.wanted.gpus or 0
        if self.wanted.gpu_type and not count:
            raise RequestError(ErrorCode.VALUE, "give the number of GPUs first")
        if self.spec.gpu_mix and count and not self.wanted.gpu_type:
            message = "the job has several types of GPU; change them in its text"
            raise RequestError(ErrorCode.VALUE, message)
        in_gres = self.parts("gres", "gpu", "gpus")
        gpu_type = self.wanted.gpu_type and f"{self.wanted.gpu_type}:"
        by_node = bool(count and in_gres and count % nodes == 0)
        gres = f"gpu:{gpu_type}{count // nodes}" if by_node else ""
        self.put_part("--gres", gres, "gpu", "gpus")
        self.header.put(
            "--gpus", f"{gpu_type}{count}" if count and not by_node else "", *gpu_options
        )
