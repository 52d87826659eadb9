from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.script_editing.base import SIZE, Writer, share
from scheduling.dialects.script_editing.header import Header

_HOLDS = {"afterany": "-hold_jid", "aftercorr": "-hold_jid_ad"}
_LIMITS = ("h_vmem", "vmem", "h_rss", "rss")


class GridEngineWriter(Writer):
    plain = {"name": "-N", "project": "-P", "reservation": "-ar", "mail_to": "-M", "hold": "-h"}

    @staticmethod
    def dependencies(header: Header) -> str:
        jobs = {kind: header.texts(option[1:]) for kind, option in _HOLDS.items()}
        return ",".join(":".join([k, *v]).replace(",", ":") for k, v in jobs.items() if v)

    def _write(self, changed: set[str]) -> None:
        header, spec, wanted = self.header, self.spec, self.wanted
        if "queue" in changed:
            header.put("-q", wanted.queue)
            self.put_part("-l", "", "q", "qname")
        slots = self._write_slots() if changed & SIZE else spec.total_cpus
        limits = [name for name, _ in self.parts("l", *_LIMITS)]
        if "memory" in changed or (wanted.memory and slots != spec.total_cpus and not limits):
            name, size = [*limits, "memory"][0], share(wanted.memory, slots).removesuffix("B")
            names = ("memory", "mem", "s_vmem", "s_rss", *_LIMITS)
            self.put_part("-l", size and f"{name}={size}", *names)
        if "gpus" in changed:
            self.put_part("-l", f"gpus={wanted.gpus}" * bool(wanted.gpus), "gpus", "gpu", "ngpus")
        if "walltime" in changed:
            limit = f"h_rt={units.clock(wanted.walltime)}" if wanted.walltime else ""
            self.put_part("-l", limit, "h_rt", "rt")
        if "array" in changed:
            indices, _, most = wanted.array.partition("%")
            header.put("-t", indices)
            header.put("-tc", most)
        if "dependencies" in changed:
            self._write_holds()
        if "mail" in changed:
            header.put("-m", wanted.mail + "s" * ("s" in spec.mail_events))
        if "cwd" in changed:
            header.put("-cwd", wanted.cwd, "wd")

    def _write_slots(self) -> int:
        tasks, cores = self.wanted.tasks or 1, self.wanted.cores or 1
        if self.wanted.nodes:
            raise RequestError(
                ErrorCode.VALUE, "in Grid Engine the parallel environment chooses the nodes"
            )
        if tasks > 1 and cores > 1:
            raise RequestError(
                ErrorCode.VALUE, "Grid Engine gives a task one core; give tasks or cores"
            )
        slots, rules = tasks * cores, self.terms.environments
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
        name = old if old in fitting else "".join(fitting[:1])
        self.header.put("-pe", f"{name} {slots}" if name and slots > 1 else "")
        self.put_part("-l", f"slots={slots}" if not name and slots > 1 else "", "slots", "s")
        return slots

    def _write_holds(self) -> None:
        jobs: dict[str, list[str]] = {kind: [] for kind in _HOLDS}
        for item in filter(None, self.wanted.dependencies.split(",")):
            kind, *names = item.split(":")
            if kind.lower() not in jobs or not names:
                message = "Grid Engine waits only for a job's end, good or bad: use afterany:ID"
                raise RequestError(ErrorCode.DEPENDENCY, message)
            jobs[kind.lower()] += names
        for kind, option in _HOLDS.items():
            self.header.put(option, ",".join(jobs[kind]))
