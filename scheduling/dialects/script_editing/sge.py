"""Writing the form's fields as Grid Engine's #$ directives."""

from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.script_editing.base import SIZE_FIELDS, Writer, memory_share
from scheduling.dialects.script_editing.header import Header

_DEPENDENCY_OPTIONS = {"afterany": "-hold_jid", "aftercorr": "-hold_jid_ad"}
_MEMORY_LIMITS = ("h_vmem", "vmem", "h_rss", "rss")


class GridEngineWriter(Writer):
    """Writes Grid Engine's syntax, in which size is a number of slots and memory is per slot."""

    simple_options = {
        "name": "-N",
        "project": "-P",
        "reservation": "-ar",
        "mail_to": "-M",
        "hold": "-h",
    }

    @staticmethod
    def dependencies(header: Header) -> str:
        jobs = {kind: header.texts(option[1:]) for kind, option in _DEPENDENCY_OPTIONS.items()}
        return ",".join(
            ":".join([kind, *ids]).replace(",", ":") for kind, ids in jobs.items() if ids
        )

    def _write_other_fields(self, changed: set[str]) -> None:
        header = self.header
        spec = self.spec
        wanted = self.wanted
        if "queue" in changed:
            header.put("-q", wanted.queue)
            self.put_part("-l", "", "q", "qname")
        slots = self._write_slots() if changed & SIZE_FIELDS else spec.total_cpus
        limits = [name for name, _ in self.parts("l", *_MEMORY_LIMITS)]
        if "memory" in changed or (wanted.memory and slots != spec.total_cpus and not limits):
            name = limits[0] if limits else "memory"
            size = memory_share(wanted.memory, slots).removesuffix("B")
            names = ("memory", "mem", "s_vmem", "s_rss", *_MEMORY_LIMITS)
            self.put_part("-l", f"{name}={size}" if size else "", *names)
        if "gpus" in changed:
            gpus = f"gpus={wanted.gpus}" if wanted.gpus else ""
            self.put_part("-l", gpus, "gpus", "gpu", "ngpus")
        if "gpu_type" in changed:
            self._write_gpu_type()
        if "qos" in changed:
            self.put_part("-l", f"qos={wanted.qos}" if wanted.qos else "", "qos")
        if "walltime" in changed:
            limit = f"h_rt={units.format_duration(wanted.walltime)}" if wanted.walltime else ""
            self.put_part("-l", limit, "h_rt", "rt")
        if "array" in changed:
            indices, _, max_running = wanted.array.partition("%")
            header.put("-t", indices)
            header.put("-tc", max_running)
        if "dependencies" in changed:
            self._write_dependencies()
        if "mail" in changed:
            on_suspend = "s" if "s" in spec.mail_events else ""  # The form has no box for it.
            header.put("-m", wanted.mail + on_suspend)
        if "cwd" in changed:
            header.put("-cwd", wanted.cwd, "wd")

    def _write_slots(self) -> int:
        """Ask for the slots, in a parallel environment that fits, and return their number."""
        tasks = self.wanted.tasks or 1
        cores = self.wanted.cores or 1
        if self.wanted.nodes:
            raise RequestError(
                ErrorCode.VALUE, "in Grid Engine the parallel environment chooses the nodes"
            )
        if tasks > 1 and cores > 1:
            raise RequestError(
                ErrorCode.VALUE, "Grid Engine gives a task one core; give tasks or cores"
            )
        slots = tasks * cores
        rules = self.site_names.environments
        if tasks > 1:
            spread = [name for name, rule in rules.items() if rule != "single"]
            fitting = sorted(spread, key=lambda name: rules[name].isdigit())
            if not fitting:
                raise RequestError(
                    ErrorCode.VALUE, "this site has no parallel environment for tasks"
                )
        else:
            fitting = [name for name, rule in rules.items() if rule == "single"]
        old = self.spec.parallel_environment
        name = old if old in fitting else next(iter(fitting), "")
        self.header.put("-pe", f"{name} {slots}" if name and slots > 1 else "")
        self.put_part("-l", f"slots={slots}" if not name and slots > 1 else "", "slots", "s")
        return slots

    def _write_dependencies(self) -> None:
        jobs: dict[str, list[str]] = {kind: [] for kind in _DEPENDENCY_OPTIONS}
        for item in filter(None, self.wanted.dependencies.split(",")):
            kind, *names = item.split(":")
            if kind.lower() not in jobs or not names:
                message = "Grid Engine waits only for a job's end, good or bad: use afterany:ID"
                raise RequestError(ErrorCode.DEPENDENCY, message)
            jobs[kind.lower()] += names
        for kind, option in _DEPENDENCY_OPTIONS.items():
            self.header.put(option, ",".join(jobs[kind]))
