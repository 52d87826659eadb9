"""srun. In a job, the server describes a step and the client starts its ranks. Outside one, it
makes an interactive job whose command is that step."""

from typing import Any

from portal.client.dealing import deal
from portal.commands import inside, interactive
from portal.commands.call import Call
from scheduling.dialects import SLURM, running, values, variables
from scheduling.dialects.base import Setting
from scheduling.dialects.options import Option, Settings, Table, one_of
from scheduling.dialects.slurm import forms
from scheduling.dialects.slurm.options import FOR_ALLOCATIONS
from scheduling.loop.orders import run_of
from scheduling.models import Attempt, Job
from scheduling.refusals import Fault, Refusal

MAX_OVERCOMMITTED_RANKS = 512  # On a node.
_TOO_MANY = "More processors requested than permitted"

_OF_A_STEP = (
    Option("-l --label", help="Start each line of output with the task's rank."),
    Option("-o --output", "PATH", "The tasks' output file; %t is the rank.", values.path),
    Option("-e --error", "PATH", "The tasks' error file.", values.path),
    Option("-i --input", "PATH", "The tasks' input file. By default rank 0 reads srun's own."),
    Option("--open-mode", "append|truncate", "How to open those.", one_of("append", "truncate")),
    Option("-K --kill-on-bad-exit", "[0|1]", "End the other tasks when one fails."),
    Option("--overlap", help="Do not wait for other steps to free their cores."),
    Option("-O --overcommit", help="Allow more tasks than cores."),
    Option("--mpi", "TYPE", "With none, start even an MPI program as separate copies."),
)
OPTIONS = Table(
    "srun [options] program [arguments]",
    *_OF_A_STEP,
    Option("--pty", help="Run one task, with a terminal."),
    Option("--x11", "[WHICH]", "Show its windows on your DISPLAY."),
    Option("--jobid", "JOB", "Run in that job of yours."),
    Option("--export", "ALL|NAME=VALUE,...", "Variables to add.", variables.parse_list),
    Option("-u --unbuffered --exact", help="Accepted; it is always so."),
    Option("--cpu_bind --cpu-bind", "TYPE", "Accepted; tasks share the job's cores."),
    *(option for option in FOR_ALLOCATIONS if option.key != "overcommit"),
    Option("-W --wait", "SECONDS", ignored="a step lasts until all of its tasks have ended"),
    Option("--multi-prog", refused="let a script choose by $SLURM_PROCID"),
)


def run(call: Call) -> int:
    settings = (
        call.read(OPTIONS, anywhere=False) if not call.resume else OPTIONS.scan(call.arguments)
    )
    if not settings.operands:
        raise Refusal(Fault.SCRIPT, "No command given to execute.")
    call.check_reach()
    number = settings.get("jobid", "")
    if not number and "FAIRWAY_JOB_ATTEMPT" not in call.environment:
        if not (number := call.environment.get("SLURM_JOB_ID", "")):
            return _in_a_new_job(call, settings)
    if not (attempt := inside.own_attempt(call, number)):
        job = number or call.environment.get("FAIRWAY_JOB_ID", "")
        message = f"Unable to confirm allocation for job {job}: it is not a running job of yours"
        raise Refusal(Fault.UNSUPPORTED, message)
    if "time" in settings:
        call.warn("--time has no effect: only the job has a time limit")
    plan = _layout(call, settings, attempt)
    added = {n: value for n, value in settings.get("export", {}).items() if value is not None}
    # Some callers drop the job's variables first, and count on srun to set them again.
    SLURM.describe(attempt.job.spec, run_of(attempt.task, call.view.site), of_job := Setting())
    shared = {n: v for n, v in of_job.variables.items() if n.startswith("SLURM_")}
    shared = {n: value for n, value in shared.items() if n not in running.OF_EACH_NODE} | added
    if "cpus-per-task" in settings:
        shared["SLURM_CPUS_PER_TASK"] = str(settings["cpus-per-task"])
    if "pty" in settings or "x11" in settings:
        first = next(node["name"] for node in plan["nodes"] if node["most"])
        how = {"terminal": "pty" in settings, "x11": "x11" in settings}
        call.run(attempt=attempt.pk, nodes=[(first, shared)], command=settings.operands, **how)
    else:
        call.run(**plan, step=_step(call, settings, attempt) | {"variables": shared})
    call.exit(None)


def _in_a_new_job(call: Call, settings: Settings) -> int:
    def say(job: Job, what: str) -> None:
        call.complain(*[f"srun: job {job.id} {what}"] * ("quiet" not in settings))

    def on_start(job: Job, attempt: Attempt) -> None:
        if call.resume.endswith("waiting"):
            say(job, "has been allocated resources")

    if call.resume:
        manner = interactive.Manner(
            lambda job: say(job, "queued and waiting for resources"), on_start
        )
        return interactive.go_on(call, manner)
    of_job = Settings(
        g for g in settings.given if g.option in FOR_ALLOCATIONS and not g.option.ignored
    )
    submission = interactive.read(call, SLURM, [of_job], settings.operands[0])
    variables.export(submission, {n: v for n, v in settings.get("export", {}).items() if v})
    submission.spec.x11, words = "x11" in settings, settings.operands
    if "pty" not in settings:
        own = [given for given in settings.given if given.option in _OF_A_STEP]
        options = [g.option.names[-1] + f"={g.text}" * bool(g.text) for g in own]
        words = ["srun", *options, "--", *words]
    job = interactive.submit(call, submission, words[:1], words[1:], "pty" in settings)
    return interactive.wait(call, job)


def _layout(call: Call, settings: Settings, attempt: Attempt) -> dict[str, Any]:
    """How many ranks, and how many of them each node may have."""
    shares, wanted = attempt.shares, settings.get("nodelist", [])
    names = [share.node for share in shares]
    usable = [n for n in wanted or names if n in names and n not in settings.get("exclude", [])]
    least, most = settings.get("nodes", (1, None))
    most = min(most or (least if "nodes" in settings else len(names)), len(usable))
    per_node = settings.get("ntasks-per-node")
    tasks = {share.node: per_node or sum(share.chunks) for share in shares}
    ranks = settings.get("ntasks", sum(tasks[name] for name in usable[:most]))
    cores = sum(
        sorted((share.ncpus for share in shares if share.node in usable), reverse=True)[:most]
    )
    usual = min(attempt.job.spec.chunks[0].ncpus or 1, max(cores // max(ranks, 1), 1))
    each = settings.get("cpus-per-task", usual)
    nodes = []
    for share in shares:
        size = MAX_OVERCOMMITTED_RANKS * each if "overcommit" in settings else share.ncpus
        cap = tasks[share.node] if per_node or "ntasks" not in settings else ranks
        nodes.append({"name": share.node, "cores": size, "most": min(cap, size // each)})
        nodes[-1]["most"] *= share.node in usable
    room = [node["most"] for node in nodes]
    if not settings.each("ntasks", "ntasks-per-node"):
        ranks = max(min(ranks, sum(sorted(room, reverse=True)[:most])), 1)
    least = min(max(least, len(wanted)), ranks)
    if not set(wanted) <= set(names) or least > len(usable) or not deal(ranks, room, least, most):
        too_wide = not set(wanted) <= set(names) or least > len(usable)
        problem = "Requested node configuration is not available" if too_wide else _TOO_MANY
        number = attempt.task.number or attempt.job_id
        raise Refusal(Fault.NEVER_FITS, f"Unable to create step for job {number}: {problem}")
    is_inside = call.environment.get("FAIRWAY_JOB_ATTEMPT") == str(attempt.pk)
    waits = not settings.each("overlap", "overcommit", "oversubscribe")
    return {
        "attempt": attempt.pk,
        "nodes": nodes,
        "ranks": ranks,
        "cores_each": each,
        "least_nodes": least,
        "most_nodes": most,
        "own_node": call.environment.get("FAIRWAY_JOB_NODE") if is_inside else None,
        "is_own_job": is_inside or "jobid" not in settings,
        # A step within a step has its cores.
        "waits": waits and "SLURM_STEP_ID" not in call.environment,
    }


def _step(call: Call, settings: Settings, attempt: Attempt) -> dict[str, Any]:
    task, spec = attempt.task, attempt.job.spec

    def path(text: str) -> str:
        if text.lower() in ("", "all", "none"):
            return "/dev/null" * (text.lower() == "none")
        template = forms.path_template(text, in_step=True)
        return running.fill(template, spec, run_of(task, call.view.site))

    usual_mode = "append" * (spec.append or task.runs > 1)
    return {
        "command": settings.operands,
        "directory": settings.get("chdir", ""),
        "stdin": path(settings.get("input", "")),
        "stdout": path(settings.get("output", "")),
        "stderr": path(settings.get("error", settings.get("output", ""))),
        "label": "label" in settings,
        "append": settings.get("open-mode", usual_mode) == "append",
        "kill_on_bad_exit": settings.get("kill-on-bad-exit", "0") != "0",
        "guards_mpi": settings.get("mpi") != "none",
    }
