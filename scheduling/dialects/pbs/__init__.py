"""The PBS dialect: OpenPBS and PBS Professional, with the Torque forms that scripts still use."""

from posixpath import basename

from scheduling.core.jobspec import JobSpec, Origin, Submission
from scheduling.dialects import checkpointing, mpi, paths, script, shell_words, values, variables
from scheduling.dialects.base import Aliases, Dialect, JobEnvironment, RunContext
from scheduling.dialects.options import GivenOption, ParsedOptions
from scheduling.dialects.pbs import attributes, resources
from scheduling.dialects.pbs.options import QSUB

_SUBMITTER_VARIABLES = ("HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ")
_PATH_VARIABLES = {
    "PBS_JOBID": "{pbs_id}",
    "PBS_JOBNAME": "{name}",
    "PBS_ARRAY_INDEX": "{index}",
    "PBS_ARRAYID": "{index}",
    "USER": "{user}",
}


class Pbs(Dialect):
    """Parses qsub's options and #PBS directives, and supplies the PBS_* variables."""

    name = "pbs"
    title = "PBS"
    options = QSUB
    header = script.HeaderRules("#PBS", may_be_indented=True, may_continue=True)
    index_outside_array = 0

    def new_submission(self, origin: Origin) -> Submission:
        return Submission(JobSpec(self.name, umask=0o077, mail_events="a"), origin)

    def _apply(self, options: ParsedOptions, submission: Submission, aliases: Aliases) -> None:
        spec = submission.spec
        resources.apply(options.occurrences("l"), submission, aliases)
        attributes.apply(options.occurrences("W"), submission)
        for given in options.given:
            with given.quoted_in_errors():
                self._apply_option(given, submission)
        if "V" in options:
            submission.export_all = True
        if "h" in options:
            submission.hold = True
        if "I" in options:
            spec.interactive = "terminal"
        if "z" in options:
            submission.quiet = True
        if "P" in options:  # It overrides -W group_list, whichever comes first.
            spec.project = options["P"]
            submission.project_before_group = None

    def _apply_option(self, given: GivenOption, submission: Submission) -> None:
        spec = submission.spec
        origin = submission.origin
        match given.option.key:
            case "c":
                checkpointing.set_enabled(spec, on=given.text not in ("n", "none"))
                if given.text == "s":
                    spec.checkpoint_seconds = 0
                elif "=" in given.text or spec.checkpoint_seconds == 0:
                    spec.checkpoint_seconds = None  # The interval comes from the text or the queue.
            case "checkpoint" | "checkpoint-every":  # Set again, to override an earlier -c.
                setattr(spec, given.option.sets, given.value)
            case "A":
                spec.labels["account"] = given.value
            case "q":
                submission.server = given.text.partition("@")[2]
            case "o":
                spec.stdout = _output_template(given, submission)
            case "e":
                spec.stderr = _output_template(given, submission)
            case "m":
                spec.mail_events = "".join(sorted(set(given.value) - set("nj")))
                spec.mail_each_task = "j" in given.value
            case "a":
                spec.not_before = values.resolve_touch_time(given.value, origin.now).timestamp()
            case "S":
                spec.shell = values.path(given.value.split(",")[0].partition("@")[0])
            case "J" | "t":
                indices, spec.array_limit = given.value
                spec.array = str(indices)
            case "v":
                variables.export(submission, given.value)
            case "d" | "w":
                spec.workdir = spec.submit_dir = paths.join(origin.directory, given.value)
            case "F":
                submission.arguments = shell_words.split(given.value)

    def finish(self, submission: Submission) -> None:
        spec = submission.spec
        environment = submission.origin.environment
        spec.login_environment = True
        shebang = script.shebang(submission.script)
        # With -S naming the same shell, the first line's options (`bash -l`) still count.
        if not spec.shell:
            spec.interpreter = shebang
        elif shebang and basename(shebang[0]) == basename(spec.shell):
            spec.interpreter = [spec.shell, *shebang[1:]]
        else:
            spec.interpreter = [spec.shell]
        for name in _SUBMITTER_VARIABLES:
            if name in environment:
                submission.environment[f"PBS_O_{name}"] = environment[name]

    def default_output(self, spec: JobSpec, stream: str) -> tuple[str, str]:
        name = "{name}.o{job}" if stream == "stdout" else "{name}.e{job}"
        if spec.array:
            name += ".{index}"
        in_directory = "{pbs_id}.OU" if stream == "stdout" else "{pbs_id}.ER"
        return paths.join(paths.literal(spec.submit_dir), name), in_directory

    def add_environment(self, spec: JobSpec, run: RunContext, environment: JobEnvironment) -> None:
        first_chunk = spec.chunks[0]
        ranks = mpi.ranks_by_node(spec, run).items()
        environment.files["jobdir/nodefile"] = "".join(f"{node}\n" * count for node, count in ranks)
        environment.node_variables.update(
            PBS_NODEFILE=("jobdir", "/nodefile"), PBS_JOBDIR=("workdir", "")
        )
        environment.set_path("PBS_O_WORKDIR", spec.submit_dir)
        environment.variables.update(
            PBS_JOBID=run.pbs_id,
            PBS_JOBNAME=spec.name,
            PBS_QUEUE=run.queue,
            PBS_O_QUEUE=spec.labels.get("sent_to", run.queue),
            PBS_O_HOST=spec.submit_host,
            PBS_O_SYSTEM="Linux",
            PBS_SERVER=run.server,
            PBS_ENVIRONMENT="PBS_INTERACTIVE" if spec.interactive else "PBS_BATCH",
            PBS_NODENUM=str(run.position),
            PBS_TASKNUM="1",
            PBS_NP=str(sum(share.ncpus for share in run.shares)),
            PBS_NUM_NODES=str(len(run.shares)),
            PBS_NUM_PPN=str(first_chunk.ncpus),
            ENVIRONMENT="BATCH",
            NCPUS=str(first_chunk.ncpus),
            OMP_NUM_THREADS=str(first_chunk.ompthreads or first_chunk.ncpus),
        )
        if "account" in spec.labels:
            environment.variables["PBS_ACCOUNT"] = spec.labels["account"]
        if run.index is not None:
            environment.variables.update(
                PBS_ARRAY_INDEX=str(run.index),
                PBS_ARRAYID=str(run.index),
                PBS_ARRAY_ID=f"{run.job}[].{run.server}",
            )
        limit = spec.walltime_seconds
        environment.notes["walltime"] = (
            f"=>> PBS: job killed: walltime {{ran}} exceeded limit {limit}"
        )


def _output_template(given: GivenOption, submission: Submission) -> str:
    """Return the template for -o or -e. A path after `host:` is relative to the home directory."""
    path, on_host = paths.local_path(given, submission)
    directory = paths.literal(submission.origin.directory)
    template = paths.template_from_variables(
        path, {**_PATH_VARIABLES, "PBS_O_WORKDIR": directory}, given, submission
    )
    return paths.join("~" if on_host else directory, template.replace("^array_index^", "{index}"))
