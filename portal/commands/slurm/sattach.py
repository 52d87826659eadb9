"""sattach joins the streams of a running step. portal/client/steps/sattach.py does the rest."""

from functools import partial

from portal.commands.common import in_job
from portal.commands.common.call import Call
from portal.commands.slurm import step_ids
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import hostlist
from scheduling.dialects.options import Option, OptionTable

_rank = partial(units.parse_count, minimum=0)
OPTIONS = OptionTable(
    "sattach [options] job.step",
    Option("-l --label", help="Start each line of output with the task's rank."),
    Option("--output-filter", "RANK", "Show only that task's output.", _rank),
    Option("--error-filter", "RANK", "Show only that task's errors.", _rank),
    Option("--input-filter", "RANK", refused="input goes to the tasks on the step's first node"),
    Option("--layout", help="Only say how many tasks the step has, and on which nodes."),
    Option("--pty", help="Join the terminal of a step that has one."),
    Option("-Q --quiet -v --verbose", help="Accepted."),
    Option("-V --version", help="Print the version."),
    Option("-h -u --usage --help", help="Print this text."),
)


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    job_id, step_name = step_ids.split("".join(options.operands[:1]))
    if len(options.operands) != 1 or not step_name:
        raise RequestError(ErrorCode.OPTION, "give one step, such as 12.0")
    if not (attempt := in_job.own_attempt(call, job_id)):
        raise RequestError(ErrorCode.UNKNOWN_JOB, f"{job_id} is not a running job of yours")
    step = step_ids.running_step(attempt, step_name)
    nodes = step.node_names
    if "layout" in options:
        size = f"{step.ntasks} tasks, {len(nodes)} nodes ({hostlist.fold(nodes)})"
        call.print("Job step layout:", f"\t{size}")
        return 0
    attach = {
        "number": step.number,
        "task_count": step.ntasks,
        "is_labelled": "label" in options,
        "only_rank": [options.get("output-filter"), options.get("error-filter")],
    }
    call.run_in_job(attempt=attempt.pk, nodes=nodes, attach=attach, has_terminal="pty" in options)
    call.exit(None)
