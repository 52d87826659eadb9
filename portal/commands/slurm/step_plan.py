"""Turns srun's options into the plan that its client carries out: see portal/client/steps.

A plan has the settings of the whole `step`, its `programs`, and the `jobs` that it runs in, each
with the `request` for that job's step manager.
"""

import posixpath
import re
from itertools import islice
from typing import Any

from portal.commands.common import inherited_limits
from portal.commands.common.call import Call
from portal.commands.slurm import multi_prog, srun_options, step_binding, step_request, step_streams
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import UNLIMITED_WALLTIME
from scheduling.core.states import State
from scheduling.dialects import containers, hostlist, job_environment
from scheduling.dialects.options import ParsedOptions
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt

Plan = dict[str, Any]
# Set in a step that keeps others from its cores. A step inside it must not wait for those.
_HOLDS = "FAIRWAY_JOB_STEP_HOLDS"
_SHELL = re.compile(r"(.*/)?((ba|da|k|z|c|tc)?sh|fish)")
_SHELL_SWITCH = re.compile(r"--[a-z-]+|-[a-bd-z]+")
_SCRIPTS = ("prolog", "epilog", "task-prolog", "task-epilog")


def build(call: Call, jobs: list[tuple[Attempt, list[ParsedOptions]]]) -> Plan:
    """Plan a step that runs these programs in each of these jobs, as one MPI world."""
    programs: list[Plan] = []
    options_so_far: list[ParsedOptions] = []
    entries = [_job_entry(call, attempt, own, programs, options_so_far) for attempt, own in jobs]
    first_attempt = jobs[0][0]
    task_count = sum(group["tasks"] for entry in entries for group in entry["request"]["groups"])
    remaining = iter(options_so_far)
    for entry, (attempt, own) in zip(entries, jobs, strict=True):
        options = list(islice(remaining, len(own)))
        entry["outputs"] = step_streams.outputs(call, options, attempt, task_count)
    return {
        "step": _settings(call, options_so_far[0], first_attempt, task_count),
        "programs": programs,
        "jobs": entries,
        "address": _address_of_a_node(call, first_attempt),
    }


def _job_entry(
    call: Call,
    attempt: Attempt,
    own: list[ParsedOptions],
    programs: list[Plan],
    options_so_far: list[ParsedOptions],
) -> Plan:
    """Return one job's entry, and add its programs, and their full options, to the step's."""
    variables = _job_variables(call, attempt)
    nodes = step_request.nodes_of(attempt)
    is_inside = inherited_limits.is_caller_in_job(call, attempt)
    groups = []
    for given in own:
        options = srun_options.with_variables(call, given, variables)
        options = step_request.with_host_files(call, options)
        options, lines = multi_prog.read(call, options)
        groups.append(group := step_request.group_of(options, attempt, nodes, len(own) == 1))
        if lines:
            multi_prog.check_ranks(lines, group["tasks"], options.operands[0])
        first_rank = programs[-1]["first_rank"] + programs[-1]["tasks"] if programs else 0
        asks = options.has_any(*step_request.GPU_OPTIONS) or bool(group["gpus_per_task"])
        program = {"first_rank": first_rank, "tasks": group["tasks"], "asks_for_gpus": asks}
        program["container"] = _container(call, options, attempt, is_inside)
        programs.append(program | _program(call, options, attempt) | {"commands_by_rank": lines})
        options_so_far.append(options)
    step_request.check_fit(attempt, nodes, groups)
    first, mine = options_so_far[0], options_so_far[-len(own) :]
    is_held = is_inside and _HOLDS in call.environment
    overlaps = is_held or first.has_any("overlap", "overcommit", "oversubscribe", "pty")
    return {
        "attempt": attempt.pk,
        "number": attempt.task.number or attempt.job_id,
        "request": {"nodes": nodes, "groups": groups, "overlaps": overlaps},
        "node_list": hostlist.fold(attempt.node_names),
        "has_own_cores": all(map(step_request.has_own_cores, mine)),
        "has_own_gpus": all(program["asks_for_gpus"] for program in programs[-len(own) :]),
        "variables": variables | ({_HOLDS: "1"} if is_held or not overlaps else {}),
        "caller": inherited_limits.from_caller(call, attempt, first.get("propagate")),
    }


def _job_variables(call: Call, attempt: Attempt) -> dict[str, str]:
    """Return the job's variables that are the same on all of its nodes.

    Some callers unset them, and one outside the job never had them. A job of another dialect gets
    Slurm's too, since its tasks look for them.
    """
    run = run_context(attempt.task, call.config.site)
    environment = job_environment.build(attempt.request.spec, run, also="slurm")
    per_node = {*job_environment.PER_NODE_VARIABLES, "FAIRWAY_JOB_NODE"}
    return {name: value for name, value in environment.variables.items() if name not in per_node}


def _address_of_a_node(call: Call, attempt: Attempt) -> str:
    """Return the address of one of the job's nodes, if possible another than the caller's."""
    nodes = [call.config.nodes[pk] for pk in attempt.node_ids[:3] if pk in call.config.nodes]
    nodes.sort(key=lambda node: node.name == call.environment.get("FAIRWAY_JOB_NODE"))
    return next(filter(None, (node.facts.get("address") for node in nodes)), "")


def _container(call: Call, options: ParsedOptions, attempt: Attempt, is_inside: bool) -> str | None:
    """Return the tasks' image, or "" for none. None means that of the container srun is in."""
    if "container" in options:
        return containers.locate(options["container"], call.origin.directory)
    if is_inside and "FAIRWAY_JOB_CONTAINER" in call.environment:
        return None
    return containers.image_of(attempt.job.spec)


def _program(call: Call, options: ParsedOptions, attempt: Attempt) -> Plan:
    requested = options.get("export", {"ALL": None})
    exports_all = any(name.upper() == "ALL" and requested[name] is None for name in requested)
    variables = {name: value for name, value in requested.items() if value is not None}
    for key, name in (("cpus-per-task", "CPUS_PER_TASK"), ("distribution", "DISTRIBUTION")):
        if key in options:
            variables[f"SLURM_{name}"] = options.last(key).text
    if "distribution" in options and (plane_size := options["distribution"].plane_size):
        variables["SLURM_DIST_PLANESIZE"] = str(plane_size)
    if "job-name" in options:
        variables["SLURM_JOB_NAME"] = options["job-name"]
    if "overcommit" in options:
        variables["SLURM_OVERCOMMIT"] = "1"
    return {
        "command": options.operands,
        "directory": step_streams.directory(call, options),
        "exported_names": None if exports_all else list(requested),
        "variables": variables,
        "cpu_binding": step_binding.cpu_binding(options, attempt.request.spec),
        "gpu_binding": step_binding.gpu_binding(options),
    }


def _settings(call: Call, options: ParsedOptions, attempt: Attempt, task_count: int) -> Plan:
    spec = attempt.job.spec
    has_terminal = "pty" in options

    def script(key: str) -> str:
        return "" if options.get(key, "none").lower() == "none" else str(options[key])

    name = posixpath.basename(options.operands[0])
    limit = options.get("time", UNLIMITED_WALLTIME)
    warning = options["signal"][0] if "signal" in options else None
    if warning and limit in (0, UNLIMITED_WALLTIME):
        call.warn("--signal has no effect on a step without a --time of its own")
    if options.get("nodes", [0])[0] > (tasks := options.get("ntasks", task_count)):
        nodes = options["nodes"][0]
        call.warn(f"can't run {tasks} processes on {nodes} nodes, setting nnodes to {tasks}")
    if attempt.task.state == State.SUSPENDED:
        call.warn(f"job {attempt.job_id} is suspended; the step starts when it is resumed")
    if "gid" in options:
        call.warn("--gid has no effect in a job: start srun with sg")
    default_mode = "append" if spec.append or attempt.task.runs > 1 else "truncate"
    on_interrupt = "quit" if "quit-on-interrupt" in options else "report"
    return {
        "name": options.get("job-name", name)[:64],
        "stdin": step_streams.stream(call, options, "input", attempt, task_count),
        "appends": options.get("open-mode", default_mode) == "append",
        "is_labelled": "label" in options,
        "is_unbuffered": "unbuffered" in options or (call.at_terminal and task_count == 1),
        "has_terminal": has_terminal,
        "forwards_x11": "x11" in options,
        "is_quiet": "quiet" in options,
        "immediate_seconds": options.get("immediate"),
        "time_limit_seconds": None if limit in (0, UNLIMITED_WALLTIME) else limit,
        "warning": warning and {"signal": warning.signal, "seconds": warning.seconds},
        "kill_delay_seconds": call.config.site.kill_delay_seconds,
        "kills_on_bad_exit": options.get("kill-on-bad-exit", "0") != "0",
        "wait_seconds": options.get("wait", 0),
        "on_interrupt": "forward" if "disable-status" in options else on_interrupt,
        "mpi": _mpi_offer(options, task_count),
        "preserves_environment": "preserve-env" in options,
        "broadcast_to": _broadcast_path(call, options, attempt, name),
        **{key.replace("-", "_"): script(key) for key in _SCRIPTS},
    }


def _mpi_offer(options: ParsedOptions, task_count: int) -> str:
    """Return whether the tasks are offered one "world", "none", or one for each program "alone".

    Of several shells on a terminal, only the first gets input, so the others would never join.
    """
    if "mpi" in options:
        return "none" if options["mpi"] == "none" else "world"
    if task_count == 1:
        return "alone"
    program, *arguments = options.operands
    is_prompt = _SHELL.fullmatch(program) and all(map(_SHELL_SWITCH.fullmatch, arguments))
    return "none" if "pty" in options and is_prompt else "world"


def _broadcast_path(call: Call, options: ParsedOptions, attempt: Attempt, name: str) -> str:
    """Return where --bcast puts the program, with the fields of a step's path in it."""
    if "bcast" not in options:
        return ""
    if "multi-prog" in options or ":" in call.arguments:
        raise RequestError(ErrorCode.UNSUPPORTED, "--bcast copies one program: use sbcast for more")
    path = options["bcast"]
    if not path or path.endswith("/"):
        number = attempt.task.number or attempt.job_id
        path += name if path else f"slurm_bcast_{number}.\0s\0_\0N\0"
    return posixpath.join(step_streams.directory(call, options) or call.origin.directory, path)
