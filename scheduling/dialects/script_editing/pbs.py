import re
from contextlib import suppress

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.pbs import resources
from scheduling.dialects.script_editing import fields
from scheduling.dialects.script_editing.base import SIZE, Pairs, Writer, share
from scheduling.dialects.script_editing.header import Header

_ATTRIBUTES = re.compile(r",(?=\w+=)")
_MEMORY = ("mem", "pmem", "vmem")
_SHAPE = ("ncpus", "ppn", "mpiprocs", "ompthreads")


class PbsWriter(Writer):
    plain = {"name": "-N", "mail_to": "-M", "hold": "-h"}

    @staticmethod
    def dependencies(header: Header) -> str:
        parts = (part for text in header.texts("W") for part in _ATTRIBUTES.split(text))
        return ",".join(p[7:].strip("\"'") for p in parts if p.lower().startswith("depend="))

    def _pairs(self, key: str, text: str) -> Pairs:
        if key == "W":
            return [(part.partition("=")[0].lower(), part) for part in _ATTRIBUTES.split(text)]
        with suppress(ValueError):
            return [(n, f"{n}={value}") for n, value in resources.pairs(text, self.terms.aliases)]
        return super()._pairs(key, text)

    def _put(self, option: str, name: str, value: object, *others: str) -> None:
        self.put_part(option, f"{name}={value}" if value else "", name, *others)

    def _write(self, changed: set[str]) -> None:
        header, spec, wanted = self.header, self.spec, self.wanted
        if "project" in changed:
            header.put("-P", wanted.project)
            if not wanted.project:  # Otherwise -P beats it, and it still names the Unix group.
                self._put("-W", "group_list", "")
        if changed & {"queue", "reservation"}:  # A reservation is named as a queue.
            reservation = wanted.reservation if "reservation" in changed or not wanted.queue else ""
            header.put("-q", reservation or wanted.queue)
        if changed & {*SIZE, "memory", "gpus"}:
            self._write_size(changed)
        if "walltime" in changed:
            self._put("-l", "walltime", fields.show("walltime", wanted.walltime))
        if "array" in changed:
            header.put(
                "-t" if header.texts("t") or "," in wanted.array else "-J", wanted.array, "J", "t"
            )
            self._put("-W", "max_run_subjobs", "")
        if "dependencies" in changed:
            self._put("-W", "depend", wanted.dependencies)
        if "mail" in changed:
            header.put("-m", wanted.mail + "j" * spec.mail_each_task if wanted.mail else "n")
        if "cwd" in changed:
            header.put("-d", "." * wanted.cwd, "w")

    def _write_size(self, changed: set[str]) -> None:
        wanted, shapes = self.wanted, self.parts("l", "select", "nodes")
        form, text = shapes[0][1].split("=", 1) if shapes and "=" in shapes[0][1] else ("", "")
        if "+" in text:
            raise RequestError(
                ErrorCode.VALUE, "the job has several kinds of chunk; change them in its text"
            )
        parts = text.split(":") if text else []
        first = parts.pop(0) if parts and "=" not in parts[0] else "1"
        if not changed & SIZE and form != "select":
            if "memory" in changed:
                self._put("-l", "mem", fields.show("memory", wanted.memory), *_MEMORY)
            if "gpus" in changed:
                if len(kept := [p for p in parts if "gpus=" not in p]) < len(parts):
                    self._put("-l", form, ":".join([first, *kept]))
                self._put("-l", "ngpus", wanted.gpus)
            return
        pairs = (part.split("=", 1) for part in parts if "=" in part)
        chunk = {self.terms.aliases.get(k.lower(), k.lower()): value for k, value in pairs}
        count = self.spec.chunk_count
        if changed & SIZE:
            count, shape = self._shape(changed)
            chunk = shape | {name: value for name, value in chunk.items() if name not in _SHAPE}
            if host := self.spec.chunks[0].host:
                chunk["host"] = host
            if features := [part for part in parts if "=" not in part]:  # Torque's.
                self._put("-l", "feature", ":".join(features))
        if "memory" in changed or (changed & SIZE and not self.spec.mem_per_cpu_bytes):
            chunk |= {"mem": share(wanted.memory, count), "vmem": ""}
            self._put("-l", "mem", "", *_MEMORY)
        if "gpus" in changed or changed & SIZE:
            each, rest = divmod(wanted.gpus or 0, count)
            chunk |= {"ngpus": str(each) if each and not rest else "", "gpus": ""}
            self._put("-l", "ngpus", rest and wanted.gpus)
        select = ":".join([str(count), *(f"{k}={value}" for k, value in chunk.items() if value)])
        self._put("-l", "select", select, "nodes", "procs", "host", *_SHAPE)

    def _shape(self, changed: set[str]) -> tuple[int, dict[str, str]]:
        """A chunk for each node or, if the nodes are not given, for each task."""
        nodes, cores = self.wanted.nodes, self.wanted.cores or 1
        tasks = self.wanted.tasks or nodes or 1
        if nodes and tasks % nodes and "tasks" in changed:
            message = f"in PBS all nodes have the same number of tasks: give a multiple of {nodes}"
            raise RequestError(ErrorCode.VALUE, message)
        each = -(-tasks // nodes) if nodes else 1
        if "nodes" in changed or (nodes and each == 1):
            old = [w for _, p in self.parts("l", "place") for w in p[6:].lower().split(":")]
            kept = [word for word in old if word not in ("free", "pack", "scatter", "vscatter")]
            self._put("-l", "place", ":".join(["scatter"] * bool(nodes) + kept))
        shape = {"ncpus": str(each * cores)}
        if each > 1:
            shape |= {"mpiprocs": str(each), "ompthreads": str(cores)}
        return nodes or tasks, shape
