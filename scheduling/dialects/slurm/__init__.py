"""The Slurm dialect, which follows Slurm 22.05. The options of sbatch are in options.py."""

import re
from itertools import groupby

from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import JobSpec, Origin, Submission
from scheduling.core.units import MB
from scheduling.dialects import hostlist, paths, script, variables
from scheduling.dialects.base import Aliases, Dialect, JobEnvironment, RunContext
from scheduling.dialects.options import GivenOption, ParsedOptions
from scheduling.dialects.slurm import node_lists, parsers, resources, topology
from scheduling.dialects.slurm.options import SBATCH, STEP_DEFAULTS

MAX_LABEL_LENGTH = 1024
_MODULE_COMMAND = re.compile(r"\b(module|ml) ")


class Slurm(Dialect):
    """Parses sbatch's options and #SBATCH directives, and supplies the SLURM_* variables."""

    name = "slurm"
    title = "Slurm"
    options = SBATCH
    header = script.HeaderRules("#SBATCH", separators=("hetjob", "packjob"))
    index_outside_array = 4294967294  # Slurm's NO_VAL.

    def new_submission(self, origin: Origin) -> Submission:
        spec = JobSpec(
            self.name,
            workdir=origin.directory,
            umask=origin.umask,
            submit_limits_only_raise=False,
            tasks_have_numbers=True,
            cancel_if_dependency_fails=False,
        )
        return Submission(spec, origin, export_all=True)

    def _apply(self, options: ParsedOptions, submission: Submission, aliases: Aliases) -> None:
        spec = submission.spec
        resources.apply(options, submission, aliases)
        for given in options.given:
            with given.quoted_in_errors():
                self._apply_option(given, submission)
        if "begin" in options:  # Only the last counts, and a time is slow to parse.
            with options.last("begin").quoted_in_errors():
                moment = parsers.point_in_time(options["begin"], submission.origin.now)
                spec.not_before = moment.timestamp()
        if "mail-type" in options:
            # Scripts often give one line for each type, so they add up; NONE starts afresh.
            letters = ""
            for given in options.occurrences("mail-type"):
                letters = letters + given.value if given.value else ""
            events = set(letters) - {parsers.MAIL_EACH_TASK, parsers.MAIL_UNSUPPORTED}
            spec.mail_events = "".join(sorted(events))
            spec.mail_each_task = parsers.MAIL_EACH_TASK in letters
            if parsers.MAIL_UNSUPPORTED in letters:
                submission.warnings.append("no mail is sent at a percentage of the time limit")

    def _apply_option(self, given: GivenOption, submission: Submission) -> None:
        spec = submission.spec
        origin = submission.origin
        key = given.option.key
        if key in ("output", "error", "input", "chdir"):
            for variable in re.findall(r"\$\{?\w+\}?", given.text)[:1]:
                paths.warn_of_variable(variable, given, submission)
        if key in STEP_DEFAULTS:
            spec.step_defaults = {**spec.step_defaults, STEP_DEFAULTS[key]: given.text}
        match key:
            case "immediate":  # The command itself gives up after a longer time.
                spec.immediate = not given.value
            case "constraint":
                spec.same_features = "[" in given.text and len(given.value) > 1
                if "*" in given.text:
                    submission.warnings.append(
                        f"{given}: counts have no effect: every node gets all that is named"
                    )
            case "array":
                indices, spec.array_limit = given.value
                spec.array = str(indices)
            case "dependency":
                spec.array_in_order = any(condition.kind == "same" for condition in given.value)
                submission.conditions = [
                    condition for condition in given.value if condition.kind != "same"
                ]
            case "chdir":
                spec.workdir = paths.join(origin.directory, given.value)
            case "export":
                _apply_export(given.value, submission)
            case "propagate":
                submission.limit_names = given.value
            case "gid":
                spec.group = given.value
                spec.group_is_required = True
            case "requeue" | "no-requeue":
                spec.rerunnable = key == "requeue"
            case "comment" | "wckey":
                if len(given.value) > MAX_LABEL_LENGTH:
                    raise ValueError(f"it may have {MAX_LABEL_LENGTH} characters at most")
                spec.labels[key] = printable(given.value)
            case "hold" | "wait" | "quiet":
                setattr(submission, key, True)
            case "parsable":
                submission.terse = True
            case "test-only":
                submission.test_only = True

    def finish(self, submission: Submission) -> None:
        spec = submission.spec
        node_lists.make_room_for_layout(submission)
        spec.interpreter = [spec.shell] if spec.shell else script.shebang(submission.script)
        # Slurm hands on the submitter's environment, which has `module` if the submitter had it.
        lacks_modules = "BASH_FUNC_module%%" not in submission.environment
        uses_modules = lacks_modules and bool(_MODULE_COMMAND.search(submission.script))
        spec.login_environment |= uses_modules or not submission.export_all
        if not spec.interpreter and not spec.second_dialect:
            raise RequestError(
                ErrorCode.SCRIPT,
                "the first line must name an interpreter (a shebang), such as #!/bin/bash",
                "shebang",
                line=1,
            )

    def default_output(self, spec: JobSpec, stream: str) -> tuple[str, str]:
        name = "slurm-{job}_{index}" if spec.array else "slurm-{job}"
        if stream == "stdout":
            return f"{name}.out", f"{name}.out"
        return "", f"{name}.err"

    def add_environment(self, spec: JobSpec, run: RunContext, environment: JobEnvironment) -> None:
        nodes = hostlist.fold(share.node for share in run.shares)
        here = run.here
        first_chunk = spec.chunks[0]
        tasks = [sum(share.chunks) for share in run.shares]
        slurm_variables: dict[str, object] = {
            "CLUSTER_NAME": run.server,
            "JOB_ID": run.number,
            "JOBID": run.number,
            "JOB_NAME": spec.name,
            "JOB_USER": run.user,
            "JOB_ACCOUNT": run.project,
            **({"JOB_QOS": spec.qos} if spec.qos else {}),
            "JOB_PARTITION": run.queue,
            "JOB_NODELIST": nodes,
            "NODELIST": nodes,
            "JOB_NUM_NODES": len(run.shares),
            "NNODES": len(run.shares),
            "JOB_CPUS_PER_NODE": _run_length_text(
                [s.ncpus * spec.cpus_per_core for s in run.shares]
            ),
            "CPUS_ON_NODE": here.ncpus * spec.cpus_per_core,
            "TASKS_PER_NODE": _run_length_text(tasks),
            "SUBMIT_HOST": spec.submit_host,
            "NTASKS_PER_NODE": spec.chunks_per_node,
            "CPUS_PER_TASK": first_chunk.ompthreads and first_chunk.ncpus,
            "RESTART_COUNT": run.restarts or None,
            "GPUS": spec.gpus_per_job or None,
            "GPUS_PER_NODE": spec.gpus_per_node or None,
            "GPUS_PER_TASK": first_chunk.ngpus or None,
            "GPUS_ON_NODE": here.ngpus or None,
            "CONTAINER": spec.container or None,
            **topology.variables(spec),
            "NODE_ALIASES": "(null)",
            "NODEID": run.position,
            **dict.fromkeys(("PROCID", "LOCALID", "GTIDS", "PRIO_PROCESS"), 0),
        }
        if spec.count_given or spec.chunks_per_node or topology.implied_tasks_per_node(spec) > 1:
            slurm_variables.update(NTASKS=sum(tasks), NPROCS=sum(tasks))
        if spec.mem_per_cpu_bytes and not spec.mem_is_default:
            slurm_variables["MEM_PER_CPU"] = spec.mem_per_cpu_bytes // MB
        elif not spec.mem_is_default:
            slurm_variables["MEM_PER_NODE"] = here.mem_bytes // MB
        if spec.array:
            indices = spec.indices
            slurm_variables.update(ARRAY_JOB_ID=run.job, ARRAY_TASK_ID=run.index)
            slurm_variables.update(ARRAY_TASK_COUNT=len(indices), ARRAY_TASK_STEP=indices.step)
            slurm_variables.update(ARRAY_TASK_MIN=indices.first, ARRAY_TASK_MAX=indices.last)
        for name, value in slurm_variables.items():
            if value is not None:
                environment.variables[f"SLURM_{name}"] = str(value)
        environment.variables.update(
            SLURMD_NODENAME=here.node, HOSTNAME=here.node, ENVIRONMENT="BATCH"
        )
        environment.variables.update(spec.step_defaults)
        environment.set_path("SLURM_SUBMIT_DIR", spec.submit_dir)
        environment.node_variables.update(
            SLURM_JOB_UID=("uid", ""), SLURM_JOB_GID=("gid", ""), SLURM_TASK_PID=("pid", "")
        )
        if here.ngpus:
            environment.node_variables["SLURM_JOB_GPUS"] = ("gpu_numbers", "")
        stopped = f"slurmstepd: error: *** JOB {run.number} ON {here.node} CANCELLED AT {{now}}"
        environment.notes["cancelled"] = f"{stopped} ***"
        environment.notes["walltime"] = f"{stopped} DUE TO TIME LIMIT ***"
        environment.notes["requeue"] = f"{stopped} DUE TO JOB REQUEUE ***"


def _apply_export(text: str, submission: Submission) -> None:
    requested = variables.parse_list(text)
    bare_words = {name.upper() for name, value in requested.items() if value is None}
    submission.export_all = "ALL" in bare_words
    submission.variables = {} if submission.export_all else {"SLURM_EXPORT_ENV": text}
    modes = ("ALL", "NONE", "NIL")
    named = {
        n: value for n, value in requested.items() if value is not None or n.upper() not in modes
    }
    variables.export(submission, named)


def _run_length_text(counts: list[int]) -> str:
    """Write a count for each node as Slurm does: [4, 4, 1] becomes `4(x2),1`."""
    runs = [(count, len(list(run))) for count, run in groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
