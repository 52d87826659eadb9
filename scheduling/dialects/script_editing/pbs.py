"""Writing the form's fields as #PBS directives."""

import re
from contextlib import suppress

from scheduling.core import gpu_types
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import job_fields
from scheduling.dialects.pbs import resources
from scheduling.dialects.script_editing.base import SIZE_FIELDS, NamedParts, Writer, memory_share
from scheduling.dialects.script_editing.header import Header

_ATTRIBUTES = re.compile(r",(?=\w+=)")
_MEMORY = ("mem", "pmem", "vmem")
_SHAPE = ("ncpus", "ppn", "mpiprocs", "ompthreads")


class PbsWriter(Writer):
    """Writes PBS Professional's syntax, and keeps Torque's where the script has it and it fits."""

    simple_options = {"name": "-N", "mail_to": "-M", "hold": "-h"}

    @staticmethod
    def dependencies(header: Header) -> str:
        parts = (part for text in header.texts("W") for part in _ATTRIBUTES.split(text))
        depends = (part.partition("=")[2] for part in parts if part.lower().startswith("depend="))
        return ",".join(text.strip("\"'") for text in depends)

    def _split_parts(self, key: str, text: str) -> NamedParts:
        if key == "W":
            return [(part.partition("=")[0].lower(), part) for part in _ATTRIBUTES.split(text)]
        with suppress(ValueError):
            return [
                (name, f"{name}={value}")
                for name, value in resources.pairs(text, self.site_names.aliases)
            ]
        return super()._split_parts(key, text)

    def _put(self, option: str, name: str, value: object, *others: str) -> None:
        """Set `name=value` in a list option, and remove the parts named in `others`."""
        self.put_part(option, f"{name}={value}" if value else "", name, *others)

    def _write_other_fields(self, changed: set[str]) -> None:
        header = self.header
        spec = self.spec
        wanted = self.wanted
        if "project" in changed:
            header.put("-P", wanted.project)
            if not wanted.project:  # With -P, group_list stays: it still names the Unix group.
                self._put("-W", "group_list", "")
        if changed & {"queue", "reservation"}:  # A reservation is named as a queue.
            reservation = wanted.reservation if "reservation" in changed or not wanted.queue else ""
            header.put("-q", reservation or wanted.queue)
        if changed & {*SIZE_FIELDS, "memory", "gpus"}:
            self._write_size(changed)
        if "gpu_type" in changed:
            self._remove_gpu_type_from_chunks()
            self._write_gpu_type()
        if "qos" in changed:
            self._put("-l", "qos", wanted.qos)
        if "walltime" in changed:
            self._put("-l", "walltime", job_fields.show("walltime", wanted.walltime))
        if "array" in changed:
            option = "-t" if header.texts("t") or "," in wanted.array else "-J"
            header.put(option, wanted.array, "J", "t")
            self._put("-W", "max_run_subjobs", "")
        if "dependencies" in changed:
            self._put("-W", "depend", wanted.dependencies)
        if "mail" in changed:
            each_task = "j" if spec.mail_each_task else ""
            header.put("-m", wanted.mail + each_task if wanted.mail else "n")
        if "cwd" in changed:
            header.put("-d", "." if wanted.cwd else "", "w")

    def _remove_gpu_type_from_chunks(self) -> None:
        in_chunk = re.compile(rf":({'|'.join(gpu_types.RESOURCE_NAMES)})=[^:+]*", re.I)
        for name, part in self.parts("l", "select", "nodes")[:1]:
            if in_chunk.search(part):
                self.put_part("-l", in_chunk.sub("", part), name)

    def _write_size(self, changed: set[str]) -> None:
        """Write the nodes, tasks, cores, memory and GPUs, which share `-l select`."""
        wanted = self.wanted
        shapes = self.parts("l", "select", "nodes")
        written = [part for _, part in shapes]
        keyword, text = written[0].split("=", 1) if written and "=" in written[0] else ("", "")
        if "+" in text:
            raise RequestError(
                ErrorCode.VALUE, "the job has several kinds of chunk; change them in its text"
            )
        parts = text.split(":") if text else []
        written_count = parts.pop(0) if parts and "=" not in parts[0] else "1"
        if not changed & SIZE_FIELDS and keyword != "select":  # Job-wide resources are enough.
            if "memory" in changed:
                self._put("-l", "mem", job_fields.show("memory", wanted.memory), *_MEMORY)
            if "gpus" in changed:
                kept = [part for part in parts if "gpus=" not in part]
                if len(kept) < len(parts):
                    self._put("-l", keyword, ":".join([written_count, *kept]))
                self._put("-l", "ngpus", wanted.gpus)
            return
        pairs = (part.split("=", 1) for part in parts if "=" in part)
        chunk = {
            self.site_names.aliases.get(key.lower(), key.lower()): value for key, value in pairs
        }
        count = self.spec.chunk_count
        if changed & SIZE_FIELDS:
            count, shape = self._shape(changed)
            chunk = shape | {name: value for name, value in chunk.items() if name not in _SHAPE}
            if host := self.spec.chunks[0].host:
                chunk["host"] = host
            if features := [
                part for part in parts if "=" not in part
            ]:  # As in Torque's nodes=2:fast.
                self._put("-l", "feature", ":".join(features))
        if "memory" in changed or (changed & SIZE_FIELDS and not self.spec.mem_per_cpu_bytes):
            chunk |= {"mem": memory_share(wanted.memory, count), "vmem": ""}
            self._put("-l", "mem", "", *_MEMORY)
        if "gpus" in changed or changed & SIZE_FIELDS:
            per_chunk, remainder = divmod(wanted.gpus or 0, count)
            chunk |= {"ngpus": str(per_chunk) if per_chunk and not remainder else "", "gpus": ""}
            self._put("-l", "ngpus", remainder and wanted.gpus)
        select = ":".join(
            [str(count), *(f"{key}={value}" for key, value in chunk.items() if value)]
        )
        self._put("-l", "select", select, "nodes", "procs", "host", *_SHAPE)

    def _shape(self, changed: set[str]) -> tuple[int, dict[str, str]]:
        """Return the number of chunks, and the resources of each.

        There is a chunk for each node or, if the nodes are not given, for each task.
        """
        nodes = self.wanted.nodes
        cores = self.wanted.cores or 1
        tasks = self.wanted.tasks or nodes or 1
        if nodes and tasks % nodes and "tasks" in changed:
            message = f"in PBS all nodes have the same number of tasks: give a multiple of {nodes}"
            raise RequestError(ErrorCode.VALUE, message)
        tasks_per_chunk = -(-tasks // nodes) if nodes else 1
        if "nodes" in changed or (nodes and tasks_per_chunk == 1):
            places = [part.partition("=")[2].lower() for _, part in self.parts("l", "place")]
            old = [word for place in places for word in place.split(":")]
            kept = [word for word in old if word not in ("free", "pack", "scatter", "vscatter")]
            self._put("-l", "place", ":".join(["scatter", *kept] if nodes else kept))
        shape = {"ncpus": str(tasks_per_chunk * cores)}
        if tasks_per_chunk > 1:
            shape |= {"mpiprocs": str(tasks_per_chunk), "ompthreads": str(cores)}
        return nodes or tasks, shape
