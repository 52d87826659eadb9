"""salloc submits a job that only holds its nodes, and runs a command on the host of salloc."""

from collections.abc import Callable

from portal.commands.common import in_job, interactive, job_submission
from portal.commands.common.call import Call
from scheduling.dialects import SLURM, hostlist, mpi
from scheduling.dialects.base import JobEnvironment
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.dialects.slurm import components
from scheduling.dialects.slurm.options import ALLOCATION_OPTIONS, FROM_ENVIRONMENT
from scheduling.execution.launch_requests import component_variables, run_context
from scheduling.models import Attempt, Job, Task

OPTIONS = OptionTable(
    "salloc [options] [: options] ... [command [arguments]]",
    *ALLOCATION_OPTIONS,
    Option("--x11", "[WHICH]", "Accepted; give it to srun."),
    Option("--no-shell", help="Only hold the nodes, for srun --jobid, until scancel."),
    Option("--bell --no-bell", help="Accepted; it never rings."),
)
# Variables that describe a process on a node, which the command under salloc is not.
_NODE_VARIABLES = (
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_NODEID",
    "SLURM_GTIDS",
    "SLURM_CPUS_ON_NODE",
)
# The job's own command. It waits for the client to send the exit status of the user's command.
_HOLD_NODES = ["-c", 'read -r status; exit "$status"']
_HOLD_UNTIL_CANCELLED = "#!/bin/sh\nwhile sleep 86400; do :; done\n"
_FROM_ENVIRONMENT = {
    "SALLOC_IMMEDIATE": "--immediate",
    **{
        name.replace("SBATCH_", "SALLOC_"): option
        for name, option in FROM_ENVIRONMENT.items()
        if option in OPTIONS.by_name
    },
}


def report_if_busy(call: Call) -> Callable[[Job, Task], None]:
    """Return an `on_end` hook that reports when a job with --immediate could not start."""

    def on_end(job: Job, task: Task) -> None:
        if task.cause == "immediate":
            problem = "Unable to allocate resources: Requested nodes are busy"
            call.print_error(f"{call.name}: error: {problem}")

    return on_end


def run(call: Call) -> int:
    implied = OPTIONS.scan(call.options_from(_FROM_ENVIRONMENT))
    segments = components.scan(OPTIONS, call.arguments)
    given = [each for segment in (implied, *segments) for each in segment.given]
    options = ParsedOptions(given, segments[-1].operands)  # For what concerns the command itself.
    call.handle_help(options, OPTIONS)

    def report(*lines: str) -> None:
        if "quiet" not in options:
            call.print_error(*(f"salloc: {line}" for line in lines))

    def on_wait(job: Job) -> None:
        report(f"Pending job allocation {job.id}", f"job {job.id} queued and waiting for resources")

    def on_start(job: Job, attempt: Attempt) -> dict[str, object]:
        attempts = in_job.component_attempts(attempt) or [attempt]
        nodes = hostlist.fold(dict.fromkeys(n for each in attempts for n in each.node_names))
        report(f"Granted job allocation {job.id}", f"Nodes {nodes} are ready for job")
        return _local_command_plan(call, options.operands, job, attempt)

    def on_end(job: Job, task: Task) -> None:
        report_if_busy(call)(job, task)
        if task.cause == "exit":
            report(f"Relinquishing job allocation {job.id}")

    if call.resume:
        hooks = interactive.StageHooks(on_wait, on_start, on_end, options.get("immediate", 0))
        return interactive.resume(call, hooks)
    name = options.operands[0] if options.operands else "interactive"
    first, *later = (ParsedOptions([*implied.given, *each.given]) for each in segments)
    submission = interactive.read_submission(call, SLURM, [first], name, later)
    submission.spec.container_is_for_steps = bool(submission.spec.container)
    if "no-shell" in options:
        for component in submission.components if "job-name" not in options else ():
            component.spec.name = "no-shell"
        spec = submission.spec
        spec.stdout = "/dev/null"
        spec.rerunnable = False
        submission.script = _HOLD_UNTIL_CANCELLED
        job = job_submission.submit_job(call, submission)
    else:
        job = interactive.submit(call, submission, ["/bin/sh"], _HOLD_NODES, terminal=False)
    return interactive.start_waiting(call, job)


def _local_command_plan(
    call: Call, command: list[str], job: Job, attempt: Attempt
) -> dict[str, object]:
    """Return the keys of the plan by which the client runs the command on its own host."""
    run = run_context(attempt.task, call.config.site)
    for_slurm = JobEnvironment()
    SLURM.add_environment(job.spec, run, for_slurm)
    variables = {
        name: value
        for name, value in for_slurm.variables.items()
        if name.startswith("SLURM_") and name not in _NODE_VARIABLES
    }
    variables |= component_variables(in_job.component_attempts(attempt), call.config.site)
    hosts = call.config.cluster.hosts
    local_nodes = [host.name for host in hosts if host.is_called(call.origin.host)]
    for_mpi = JobEnvironment()
    mpi.add_environment_outside_job(job.spec, run, for_mpi, local_nodes)
    return {
        "here": command,
        "here_variables": {**variables, **for_mpi.variables, "FAIRWAY_JOB_ID": str(job.id)},
        "here_places": for_mpi.node_variables,
        "here_files": for_mpi.files,
    }
