"""salloc: a job that only holds its nodes, while a command runs where salloc does."""

from collections.abc import Callable

from portal.commands.common import interactive
from portal.commands.common.call import Call
from scheduling.dialects import SLURM, hostlist, mpi
from scheduling.dialects.base import JobEnvironment
from scheduling.dialects.options import Option, Table
from scheduling.dialects.slurm.options import ALLOCATION_OPTIONS
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt, Job, Task

OPTIONS = Table(
    "salloc [options] [command [arguments]]",
    *ALLOCATION_OPTIONS,
    Option("--x11", "[WHICH]", "Accepted; give it to srun."),
    Option("--no-shell", refused="use sbatch --wrap 'sleep infinity', and srun --jobid"),
)
_ON_A_NODE = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_CPUS_ON_NODE")


def report_if_busy(call: Call) -> Callable[[Job, Task], None]:
    def on_end(job: Job, task: Task) -> None:
        if task.cause == "immediate":
            why = "Unable to allocate resources: Requested nodes are busy"
            call.print_error(f"{call.name}: error: {why}")

    return on_end


def run(call: Call) -> int:
    options = OPTIONS.scan(call.arguments)
    call.handle_help(options, OPTIONS)

    def say(*lines: str) -> None:
        call.print_error(*(f"salloc: {line}" for line in lines if "quiet" not in options))

    def on_wait(job: Job) -> None:
        say(f"Pending job allocation {job.id}", f"job {job.id} queued and waiting for resources")

    def on_start(job: Job, attempt: Attempt) -> dict[str, object]:
        nodes = hostlist.fold(share.node for share in attempt.shares)
        say(f"Granted job allocation {job.id}", f"Nodes {nodes} are ready for job")
        run = run_context(attempt.task, call.config.site)
        SLURM.add_environment(job.spec, run, setting := JobEnvironment())
        found = {n: v for n, v in setting.variables.items() if n.startswith("SLURM_")}
        variables = {name: value for name, value in found.items() if name not in _ON_A_NODE}
        local = [
            host.name for host in call.config.cluster.hosts if host.is_called(call.origin.host)
        ]
        mpi.add_environment_outside_job(job.spec, run, for_mpi := JobEnvironment(), local)
        return {
            "here": options.operands,
            "here_variables": {**variables, **for_mpi.variables, "FAIRWAY_JOB_ID": str(job.id)},
            "here_places": for_mpi.places,
            "here_files": for_mpi.files,
        }

    def on_end(job: Job, task: Task) -> None:
        report_if_busy(call)(job, task)
        say(*[f"Relinquishing job allocation {job.id}"] * (task.cause == "exit"))

    if call.resume:
        return interactive.resume(call, interactive.StageHooks(on_wait, on_start, on_end))
    submission = interactive.read_submission(
        call, SLURM, [options], [*options.operands, "interactive"][0]
    )
    holder = ["-c", 'read -r status; exit "$status"']
    return interactive.start_waiting(
        call, interactive.submit(call, submission, ["/bin/sh"], holder, False)
    )
