"""Steps in a heterogeneous job: which component runs each program, and the variables it gets."""

from collections import defaultdict

from portal.commands.common import in_job
from portal.commands.common.call import Call
from portal.commands.slurm import srun_options, step_plan
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import hostlist
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.slurm import components
from scheduling.dialects.slurm.options import STEP_DEFAULTS
from scheduling.execution.launch_requests import component_variables
from scheduling.models import Attempt


def with_propagated(programs: list[ParsedOptions]) -> list[ParsedOptions]:
    """Give each program the options that it takes from those before it, such as --export."""
    complete = programs[:1]
    for own in programs[1:]:
        passed_on = components.propagated([complete[-1], own]).given
        inherited = [given for given in passed_on if given.option.key not in own]
        complete.append(ParsedOptions([*inherited, *own.given], own.operands))
    return complete


def plan(call: Call, attempt: Attempt, programs: list[ParsedOptions]) -> step_plan.Plan:
    """Plan a step in the job of `attempt`, whether or not that is heterogeneous."""
    job = attempt.job
    if not job.het_size:
        if any(options.get("het-group", [0]) != [0] for options in programs):
            message = f"--het-group: job {job.id} is not heterogeneous"
            raise RequestError(ErrorCode.UNSUPPORTED, message)
        return step_plan.build(call, [(attempt, programs)])
    attempts = in_job.component_attempts(attempt)
    by_offset = _by_component(attempt, with_propagated(programs))
    # Every srun reserves in the same order, so no two can wait for each other.
    used = [
        (each, [_with_step_defaults(call, attempt, each, own) for own in by_offset[offset]])
        for offset, each in enumerate(attempts)
        if offset in by_offset
    ]
    built = step_plan.build(call, used)
    if 0 not in by_offset:
        request = {"nodes": [{"name": attempts[0].node_name}], "groups": []}
        leader = {"attempt": attempts[0].pk, "number": job.leader_id, "request": request}
        built["numberer"] = built["jobs"][0] | leader
    shared = component_variables(attempts, call.config.site)
    if len(used) > 1:  # To its tasks, such a step is in one job.
        nodes = list(dict.fromkeys(name for each, _ in used for name in each.node_names))
        shared |= dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), str(job.leader_id))
        shared |= dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), hostlist.fold(nodes))
        shared["SLURM_JOB_NUM_NODES"] = str(len(nodes))
    for entry, (each, _) in zip(built["jobs"], used, strict=True):
        # What describes the caller's component must not reach the tasks of another.
        callers = filter(components.OF_COMPONENT.fullmatch, call.environment)
        unset = dict.fromkeys(callers if each.pk != attempt.pk else ())
        entry["variables"] = unset | entry["variables"] | shared
    return built


def _with_step_defaults(
    call: Call, callers: Attempt, target: Attempt, options: ParsedOptions
) -> ParsedOptions:
    """Add what a component asked for its steps, since the caller has another's variables."""
    inherited, wanted = callers.job.spec.step_defaults, target.job.spec.step_defaults
    words = [
        f"--{key}={wanted[name]}"
        for key, name in STEP_DEFAULTS.items()
        if name in wanted and call.environment.get(name) == inherited.get(name)
    ]
    return ParsedOptions(
        [*srun_options.OPTIONS.scan(words).given, *options.given], options.operands
    )


def _by_component(
    attempt: Attempt, programs: list[ParsedOptions]
) -> dict[int, list[ParsedOptions]]:
    """A program without --het-group goes to the component after that of the program before it."""
    job = attempt.job
    by_offset = defaultdict(list)
    following = job.het_offset if len(programs) == 1 else 0
    for options in programs:
        offsets = options.get("het-group", [following])
        following = offsets[-1] + 1
        if following > job.het_size:
            message = (
                f"Attempt to run a job step with het group value of {offsets[-1]}, "
                f"but the job allocation has maximum value of {job.het_size - 1}"
            )
            raise RequestError(ErrorCode.NEVER_FITS, message)
        for offset in offsets:
            by_offset[offset].append(options)
    return by_offset
