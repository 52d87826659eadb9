"""The Grid Engine dialect, which follows Son of Grid Engine 8.1."""

import re

from scheduling.core.jobspec import Condition, JobSpec, Origin, Submission
from scheduling.dialects import checkpointing, paths, script, values, variables
from scheduling.dialects.base import Aliases, Dialect, JobEnvironment, RunContext
from scheduling.dialects.options import GivenOption, ParsedOptions
from scheduling.dialects.sge import resources
from scheduling.dialects.sge.options import QSUB

_SUBMITTER_VARIABLES = ("HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ")
_PATH_VARIABLES = {
    "JOB_ID": "{job}",
    "JOB_NAME": "{name}",
    "TASK_ID": "{index}",
    "SGE_TASK_ID": "{index}",
    "USER": "{user}",
    "HOSTNAME": "{node}",
}
_ARCHITECTURES = {"x86_64": "lx-amd64", "aarch64": "lx-arm64"}


def arch_name(machine: str) -> str:
    """Return Grid Engine's name for an architecture that `uname -m` prints."""
    return _ARCHITECTURES.get(machine, f"lx-{machine}") if machine else "-NA-"


class GridEngine(Dialect):
    """Parses qsub's options and #$ directives, and supplies Grid Engine's variables."""

    name = "sge"
    title = "Grid Engine"
    options = QSUB
    header = script.HeaderRules("#$", may_follow_commands=True)
    index_outside_array = 0

    def new_submission(self, origin: Origin) -> Submission:
        spec = JobSpec(
            self.name,
            append=True,
            rerunnable=False,
            stop_signal="KILL",
            requeue_exit_code=99,
            error_exit_code=100,
            launch_failure_is_error=True,
            mail_each_task=True,
        )
        return Submission(spec, origin)

    def _apply(self, options: ParsedOptions, submission: Submission, aliases: Aliases) -> None:
        requests = []
        soft = False
        for given in options.given:
            key = given.option.key
            if key in ("soft", "hard"):
                soft = key == "soft"
            if soft and key in ("l", "q"):
                submission.warnings.append(f"-soft {given} has no effect: wishes are not weighed")
            elif key == "l":
                requests.append(given)
            else:
                with given.quoted_in_errors():
                    self._apply_option(given, submission)
        resources.apply(requests, submission, aliases)
        if "m" in options:
            letters = "".join(given.value for given in options.occurrences("m"))
            # Each -m adds its letters, and an n discards the letters before it.
            submission.spec.mail_events = "".join(sorted(set(letters.rpartition("n")[2])))
        if holds := options.occurrences("hold_jid", "hold_jid_ad"):
            submission.conditions = [c for given in holds for c in _parse_dependencies(given)]
            named_jobs = [word for given in holds for word in given.value]
            submission.spec.labels["hold_jid"] = ", ".join(named_jobs)

    def _apply_option(self, given: GivenOption, submission: Submission) -> None:
        spec = submission.spec
        origin = submission.origin
        match given.option.key:
            case "q":
                spec.queues = given.value
            case "pe":
                spec.parallel_environment, slots = given.value
                spec.max_nodes = None
                resources.set_slots(spec, slots)
            case "r":
                submission.rerun_is_given = True
            case "c":
                checkpointing.set_enabled(spec, on=given.value != "n")
                if isinstance(given.value, int):
                    spec.checkpoint_seconds = given.value
                elif given.value != "n":  # With m, at the queue's interval.
                    spec.checkpoint_seconds = None if "m" in given.value else 0
            case "checkpoint" | "checkpoint-every":  # Set again, to override an earlier -c.
                setattr(spec, given.option.sets, given.value)
            case "A":
                spec.labels["account"] = given.value
            case "ac" | "sc":
                spec.labels["context"] = given.value
            case "cwd":
                spec.workdir = origin.directory
            case "wd":
                known = {"USER": paths.literal(origin.environment.get("USER", "$USER"))}
                template = paths.template_from_variables(given.value, known, given, submission)
                spec.workdir = paths.join(origin.directory, template.format())
            case "o" | "e" | "i" as letter:
                path, _ = paths.local_path(given, submission)
                stream = {"o": "stdout", "e": "stderr", "i": "stdin"}[letter]
                setattr(
                    spec,
                    stream,
                    paths.template_from_variables(path, _PATH_VARIABLES, given, submission),
                )
            case "a":
                spec.not_before = values.resolve_touch_time(given.value, origin.now).timestamp()
            case "S":
                spec.shell, _ = paths.without_host(given.value)
            case "notify":
                spec.stop_signal = "USR2"
            case "t":
                spec.array = str(given.value)
                stepped = re.fullmatch(r"0*(\d+)[-:]0*(\d+):0*(\d+)", given.text)
                spec.array_as_given = "{}-{}:{}".format(*stepped.groups()) if stepped else ""
            case "v":
                variables.export(submission, given.value)
            case "V":
                submission.export_all = True
            case "h":
                submission.hold = True
            case "sync":
                submission.wait = given.value
            case "terse":
                submission.terse = True
            case "verify" | "w":
                submission.test_only = given.value in (True, "p", "v")

    def finish(self, submission: Submission) -> None:
        spec = submission.spec
        environment = submission.origin.environment
        spec.login_environment = True
        shebang = script.shebang(submission.script)
        if not submission.rerun_is_given:
            # Harvesting and checkpoints are of no use to a job that cannot be run again.
            spec.rerunnable |= spec.harvest or checkpointing.is_requested(spec)
        programs = [word.rpartition("/")[2] for word in shebang]
        shell = spec.shell or "/bin/bash"
        # As in Grid Engine the first line does not choose the shell, but `bash -l` keeps its -l.
        is_same_shell = programs[:1] == [shell.rpartition("/")[2]]
        spec.interpreter = [shell, *shebang[1:]] if is_same_shell else [shell]
        if shebang and not spec.shell and not {"sh", "bash"} & set(programs):
            submission.warnings.append(
                f"Grid Engine scripts are run by {shell}, whatever their first line says; "
                f"add -S {shebang[-1] if programs[0] == 'env' else shebang[0]} to change that"
            )
        for name in _SUBMITTER_VARIABLES:
            if name in environment:
                submission.environment[f"SGE_O_{name}"] = environment[name]

    def default_output(self, spec: JobSpec, stream: str) -> tuple[str, str]:
        name = "{name}.o{job}" if stream == "stdout" else "{name}.e{job}"
        if spec.array:
            name += ".{index}"
        return name, name

    def add_environment(self, spec: JobSpec, run: RunContext, environment: JobEnvironment) -> None:
        slots = {share.node: share.ncpus for share in run.shares}
        if spec.slots:
            slots = {share.node: sum(share.chunks) for share in run.shares}
        indices = spec.indices
        task = {"ID": run.index, "FIRST": indices.first, "LAST": indices.last}
        for name, value in {**task, "STEPSIZE": indices.step}.items():
            environment.variables[f"SGE_TASK_{name}"] = str(value) if spec.array else "undefined"
        environment.set_path("SGE_O_WORKDIR", spec.submit_dir)
        environment.variables.update(
            ARC=arch_name(run.arch),
            SGE_ARCH=arch_name(run.arch),
            ENVIRONMENT="BATCH",
            HOSTNAME=run.here.node,
            JOB_ID=str(run.job),
            JOB_NAME=spec.name,
            REQUEST=spec.name,
            REQNAME=spec.name,
            NHOSTS=str(len(slots)),
            NQUEUES=str(len(slots)),
            NSLOTS=str(sum(slots.values())),
            QUEUE=run.queue,
            RESTARTED=str(min(run.restarts, 1)),
            SGE_ACCOUNT=spec.labels.get("account", "sge"),
            SGE_CELL="default",
            SGE_O_HOST=spec.submit_host,
        )
        if run.parallel_environment:
            environment.variables["PE"] = run.parallel_environment
        environment.node_variables.update(
            TMP=("tmpdir", ""),
            JOB_SCRIPT=("jobdir", "/script"),
            PE_HOSTFILE=("jobdir", "/pe_hostfile"),
            SGE_JOB_SPOOL_DIR=("jobdir", ""),
            SGE_CWD_PATH=("workdir", ""),
            SGE_STDIN_PATH=("stdin", ""),
            SGE_STDOUT_PATH=("stdout", ""),
            SGE_STDERR_PATH=("stderr", ""),
        )
        environment.files["jobdir/pe_hostfile"] = "".join(
            f"{node} {count} {run.queue}@{node} UNDEFINED\n" for node, count in slots.items()
        )
        if spec.slots and not run.position:
            environment.files["tmpdir/machines"] = "".join(f"{n}\n" * c for n, c in slots.items())


def _parse_dependencies(given: GivenOption) -> list[Condition]:
    """Parse -hold_jid or -hold_jid_ad, in which a job is named by its id or by its name."""
    by_task = given.option.key == "hold_jid_ad"
    conditions = []
    with given.quoted_in_errors():
        for word in given.value:
            if word[0].isdigit():
                conditions.append(Condition("afterany", values.job_ref(word), task_by_task=by_task))
            elif word.upper() != "NONE":
                conditions.append(Condition("afterany", name=word, task_by_task=by_task))
    return conditions
