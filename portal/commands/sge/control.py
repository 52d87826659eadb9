"""Grid Engine's qdel, qhold, qrls and qalter."""

import re
from collections.abc import Iterable

from django.db.models import QuerySet

from portal.commands.common import chunks
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.sge import errors, formatting
from scheduling import privacy
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.name_patterns import NamePatterns
from scheduling.core.states import ACTIVE
from scheduling.dialects import SGE
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.dialects.sge.options import ALTERABLE, task_range
from scheduling.indices import IndexSet
from scheduling.lifecycle import control
from scheduling.lifecycle.action_runner import Result
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Job


def _holds(text: str) -> str:
    if not re.fullmatch(r"n|[uos]{1,3}|[UOS]{1,3}", text):
        raise ValueError("expected letters from uos")
    return text


def _table(usage: str, *options: Option) -> OptionTable:
    return OptionTable(
        usage, *options, Option("--help -help", help="Print this text."), whole_words=True
    )


_USERS = Option(
    "-u", "USER,...", "All jobs of these users; `all` or `*` is everyone's, for admins."
)
_TASKS = Option("-t", "FIRST[-LAST[:STEP]]", "Only these tasks.", task_range)
_HOLDS = Option("-h", "u|o|s", "The owner's hold (u, the default), or an admin's.", _holds)
_FORCE = Option("-f", help="Do not wait for a node that does not answer.")

QDEL = _table("qdel [-f] [-u users] [job[.tasks] | name ...] [-t tasks]", _FORCE, _USERS, _TASKS)
QHOLD = _table("qhold [-h u|o|s] [-u users] [job[.tasks] | name ...]", _HOLDS, _USERS, _TASKS)
QRLS = _table("qrls [-h u|o|s] [-u users] [job[.tasks] | name ...]", _HOLDS, _USERS, _TASKS)
QALTER = _table(
    "qalter options job ...",
    *ALTERABLE,
    Option("-h", "u|o|s|n", "Set these holds; capitals or n release them.", _holds),
    _USERS,
)
# How qalter's confirmation names what an option changed.
_ATTRIBUTES = {"N": "job name", "l": "hard resource list", "q": "hard queue list", "P": "project"}


def find_targets(call: Call, options: ParsedOptions) -> Targets:
    """Return the jobs named by id, by a pattern for their name, or by -u.

    A comma always starts another job. An operand with only commas is kept, and matches no job.
    """
    words = []
    for operand in options.operands:
        words += [word for word in operand.split(",") if word] or [operand]
    users = options.get_list("u")
    if not words and not users:
        raise RequestError(ErrorCode.OPTION, "name a job, or users with -u")
    targets = Targets(call, errors.report).add_ids([word for word in words if word[:1].isdigit()])
    tasks = options.get("t")
    if tasks:
        targets.selections = [Selection(job_id, tasks) for job_id, _ in targets.selections]
    is_everyone = bool({"all", "*"} & set(users))
    if is_everyone and not call.user.is_superuser:
        raise RequestError(
            ErrorCode.PERMISSION, f'"{call.account}" must be manager to modify all jobs'
        )
    patterns = [word for word in words if not word[:1].isdigit()] if words else ["*"]
    if not patterns:
        return targets
    names = NamePatterns("*" if pattern == "all" else pattern for pattern in patterns)

    def select(jobs: QuerySet[Job]) -> list[Selection]:
        if not is_everyone:
            jobs = jobs.filter(account__in=users or [call.account])
        rows = jobs.order_by("id").values_list("id", "name").iterator()
        return [Selection(job_id, tasks) for job_id, name in rows if names.matches(name)]

    targets.add_matches(select)
    for pattern in patterns:
        if names.has_matched("*" if pattern == "all" else pattern):
            continue
        if words:
            targets.refuse(RequestError(ErrorCode.UNKNOWN_JOB, "", pattern))
        else:
            call.print(f"There is no job registered for the following users: {','.join(users)}")
            targets.status = 1
    return targets


def changed_names(result: Result) -> list[str]:
    """Return how Grid Engine's messages name the job, or each changed range of its tasks."""
    job = result.job
    if not job.array:
        return [f"job {job.id}"]
    return [f"job-array task {job.id}.{formatting.task_list(c.indices)}" for c in result.changes]


def qdel(call: Call) -> int:
    options = call.parse_options(QDEL)
    targets = find_targets(call, options)
    for result in targets.perform(control.cancel(force="f" in options)):
        _print_deletion(call, result)
    return targets.status


def _print_deletion(call: Call, result: Result) -> None:
    job = result.job
    running = [change for change in result.changes if change.old_state in ACTIVE]
    waiting = [change for change in result.changes if change.old_state not in ACTIVE]
    if running:
        for name in changed_names(Result(result.selection, job, running)):
            call.print(f"{call.account} has registered the {name} for deletion")
    if waiting:
        is_whole_job = all(
            task.state in ACTIVE and task.attempt and task.attempt.stop_cause
            for task in job.live_tasks
        )
        indices = IndexSet(piece for change in waiting for piece in change.indices.ranges)
        tasks = "" if is_whole_job else f"job-array tasks {formatting.task_list(indices)} of "
        call.print(f"{call.account} has deleted {tasks}job {job.id}")
    if not result.changes:
        call.print(f"job {job.id} is already in deletion")


def _hold_kinds(options: ParsedOptions) -> str:
    """Return the letters of -h in lower case. `n` gives none."""
    kinds: str = options.get("h", "u")
    return kinds.lower().strip("n")


def _print_hold_changes(targets: Targets, results: Iterable[Result]) -> int:
    for result in results:
        whole = sum(len(change.indices) for change in result.changes) in (0, result.job.task_count)
        names = [f"job {result.job.id}"] if whole else changed_names(result)
        targets.call.print(*(f"modified hold of {name}" for name in names))
    return targets.status


def qhold(call: Call) -> int:
    options = call.parse_options(QHOLD)
    targets = find_targets(call, options)
    kinds = _hold_kinds(options)
    return _print_hold_changes(targets, targets.perform(control.hold(kinds)))


def qrls(call: Call) -> int:
    options = call.parse_options(QRLS)
    targets = find_targets(call, options)
    kinds = _hold_kinds(options)
    return _print_hold_changes(targets, targets.release(kinds))


def qalter(call: Call) -> int:
    options = QALTER.scan(call.arguments, anywhere=True)
    call.handle_help(options, QALTER)
    targets = find_targets(call, options)
    if options.get("w") in ("p", "v"):
        named = Job.objects.filter(id__in=[s.job_id for s in targets.selections]).order_by("id")
        for job in chunks.read(named, Job.objects.all()):
            reason = privacy.visible_reason(call.user, job)
            call.print(
                f"Job {job.id}: {reason}" if reason else "verification: found suitable queue(s)"
            )
        return targets.status
    changes = ParsedOptions(given for given in options.given if given.option.key not in ("h", "u"))
    if changes.given:
        for job_id in targets.alter(lambda change: SGE.apply(changes, change, call.config.aliases)):
            for key in dict.fromkeys(given.option.key for given in changes.given):
                call.print(f"modified {_ATTRIBUTES.get(key, f'-{key}')} of job {job_id}")
    if kinds := options.get("h"):
        if kinds == "n" or kinds.isupper():
            _print_hold_changes(targets, targets.release(_hold_kinds(options)))
        else:
            _print_hold_changes(targets, targets.perform(control.hold(kinds)))
    return targets.status
