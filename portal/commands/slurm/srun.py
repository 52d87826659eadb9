"""srun inside a job, on its one node. The server describes the ranks; the client starts them."""

from django.db.models import Q

from portal.client import wire
from portal.commands import listing
from portal.commands.call import Answered, Call
from scheduling.dialects import SLURM, running, values, variables
from scheduling.dialects.base import Setting
from scheduling.dialects.options import Option, Settings, Table, one_of
from scheduling.dialects.slurm import forms
from scheduling.dialects.slurm.options import SIZE, WITHOUT_EFFECT
from scheduling.loop.orders import run_of
from scheduling.models import Attempt, Job, Task
from scheduling.refusals import Fault, Refusal

MAX_OVERCOMMITTED_RANKS = 512
_COUNTS = ("ntasks", "cpus-per-task", "nodes", "ntasks-per-node")
_OF_THE_JOB = ("-J --job-name", "-p --partition", "-A --account", "--jobid", "--comment")

OPTIONS = Table(
    "srun [options] program [arguments]",
    *(option for option in SIZE if option.key in _COUNTS),
    Option("-l --label", help="Start each line of output with the task's rank."),
    Option("-o --output", "PATH", "The tasks' output file; %t is the rank.", values.path),
    Option("-e --error", "PATH", "The tasks' error file.", values.path),
    Option("-i --input", "PATH", "The tasks' input file. By default rank 0 reads srun's own."),
    Option("--open-mode", "append|truncate", "How to open those.", one_of("append", "truncate")),
    Option("-D --chdir", "DIRECTORY", "Start the tasks there."),
    Option("--export", "ALL|NAME=VALUE,...", "Variables to add.", variables.parse_list),
    Option("-K --kill-on-bad-exit", "[0|1]", "End the other tasks when one fails."),
    Option("--overlap", help="Do not wait for other steps to free their cores."),
    Option("-u --unbuffered --exact -Q --quiet -v --verbose", help="Accepted; it is always so."),
    Option("--cpu_bind --cpu-bind", "TYPE", "Accepted; tasks share the job's cores."),
    *(
        Option(option.spellings, option.argument, "Accepted; a step has what its job has.")
        for option in SIZE
        if option.key not in _COUNTS
    ),
    *(
        Option(spellings, "TEXT", "Accepted; a step is part of its job.")
        for spellings in _OF_THE_JOB
    ),
    Option("-O --overcommit", help="Allow more tasks than cores."),
    *(option for option in WITHOUT_EFFECT if option.key != "overcommit"),
    Option("--mpi", "TYPE", ignored="there is no MPI plugin; start MPI programs with mpiexec"),
    Option("-t --time", "TIME", ignored="only the job has a time limit"),
    Option("-W --wait", "SECONDS", ignored="a step lasts until all of its tasks have ended"),
    Option("--pty", refused="this release has no interactive jobs"),
    Option("--multi-prog", refused="let a script choose by $SLURM_PROCID"),
    Option("-V --version", help="Print the version."),
    Option("-h --usage --help", help="Print this text."),
)


def run(call: Call) -> int:
    settings = call.read(OPTIONS, anywhere=False)
    if not settings.operands:
        raise Refusal(Fault.SCRIPT, "No command given to execute.")
    task, attempt = _enclosing(call)
    ranks, cores_each = _size(call, settings, task, attempt)
    node = attempt.node_name
    # Some callers drop the job's variables first, and count on srun to set them again.
    SLURM.describe(task.job.spec, run_of(task, call.view.site), of_job := Setting())
    shared = {
        **{n[6:]: value for n, value in of_job.variables.items() if n.startswith("SLURM_")},
        **dict.fromkeys(("NTASKS", "NPROCS", "TASKS_PER_NODE"), ranks),
        **dict.fromkeys(("STEP_NUM_TASKS", "STEP_TASKS_PER_NODE"), ranks),
        "STEP_NODELIST": node,
        "STEP_NUM_NODES": 1,
        "NODEID": 0,
        "GTIDS": ",".join(map(str, range(ranks))),
        **({"CPUS_PER_TASK": cores_each} if "cpus-per-task" in settings else {}),
    }
    added = {n: value for n, value in settings.get("export", {}).items() if value is not None}
    waits = not settings.each("overlap", "overcommit", "oversubscribe")
    waits = waits and "SLURM_STEP_ID" not in call.environment  # A step within a step has its cores.
    step = {
        "command": "\0".join(settings.operands),
        "variables": _variables(shared) + "".join(f"{n}={value}\0" for n, value in added.items()),
        "directory": settings.get("chdir", ""),
        "node": node,
        "cores": min(ranks * cores_each, attempt.shares[0].ncpus) * waits,
        "job_cores": attempt.shares[0].ncpus,
        "label": "1" * ("label" in settings),
        "append": "1"
        * (
            settings.get("open-mode", "append" * (task.job.spec.append or task.runs > 1))
            == "append"
        ),
        "kill_on_bad_exit": "1" * (settings.get("kill-on-bad-exit", "0") != "0"),
    }
    described = [("rank", _pack(_rank(call, settings, task, r, ranks))) for r in range(ranks)]
    call.add("step", _pack(step) + wire.pack(described))
    raise Answered


def _enclosing(call: Call) -> tuple[Task, Attempt]:
    number = call.environment.get("SLURM_JOB_ID") or call.environment.get("FAIRWAY_JOB_ID", "")
    if number.isdecimal() and len(number) < 19 and "FAIRWAY_JOB_DIR" in call.environment:
        own = Task.objects.filter(Q(number=number) | Q(job=number), ended_at=None)
        jobs = Job.objects.filter(id__in=own.values("job"), account=call.account)
        tasks = [task for task in listing.tasks(jobs) if task.attempt]
        for task in sorted(tasks, key=lambda task: task.number != int(number)):
            if task.attempt:
                return task, task.attempt
    message = "in this release srun works only inside a job; try sbatch --wait --wrap 'srun ...'"
    raise Refusal(Fault.UNSUPPORTED, message)


def _size(call: Call, settings: Settings, task: Task, attempt: Attempt) -> tuple[int, int]:
    ranks = settings.get("ntasks", settings.get("ntasks-per-node", sum(attempt.shares[0].chunks)))
    usual = min(task.job.spec.chunks[0].ncpus or 1, max(attempt.shares[0].ncpus // ranks, 1))
    cores_each = settings.get("cpus-per-task", usual)
    if not settings.each("ntasks", "ntasks-per-node"):
        ranks = max(min(ranks, attempt.shares[0].ncpus // cores_each), 1)
    problem = ""
    if settings.get("nodes", (len(attempt.placement),))[0] > 1 and settings.get("ntasks") != 1:
        problem = "Requested node configuration is not available"
        if len(attempt.placement) > 1:
            problem = "this release starts tasks only on the job's first node; add -N 1"
    elif ranks * cores_each > (
        MAX_OVERCOMMITTED_RANKS if "overcommit" in settings else attempt.shares[0].ncpus
    ):
        problem = "More processors requested than permitted"
    if problem:
        number = task.number or task.job_id
        raise Refusal(Fault.NEVER_FITS, f"Unable to create step for job {number}: {problem}")
    return ranks, cores_each


def _rank(call: Call, settings: Settings, task: Task, rank: int, ranks: int) -> dict[str, object]:
    def path(text: str) -> str:
        if text.lower() in ("", "all", "none"):
            return "/dev/null" * (text.lower() == "none")
        template = forms.path_template(text, rank, "\0step\0")  # Only the client knows the step.
        return running.fill(template, task.job.spec, run_of(task, call.view.site))

    return {
        "stdout": path(settings.get("output", "")),
        "stderr": path(settings.get("error", settings.get("output", ""))),
        "stdin": path(settings.get("input", "")) or "/dev/null" * (rank > 0),
        "label": f"{rank:{len(str(ranks - 1))}}: ",
        "variables": _variables({"PROCID": rank, "LOCALID": rank}),
    }


def _variables(found: dict[str, object]) -> str:
    return "".join(f"SLURM_{name}={value}\0" for name, value in found.items())


def _pack(fields: dict[str, object]) -> bytes:
    return wire.pack([(n, str(v).encode("utf-8", "surrogateescape")) for n, v in fields.items()])
