"""Grid Engine's qdel, qhold, qrls, qalter and qmod."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.sge import errors, formatting
from scheduling import privacy
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import ACTIVE, State
from scheduling.dialects import SGE
from scheduling.dialects.options import Option, ParsedOptions, Table
from scheduling.dialects.sge.options import ALTERABLE, task_range
from scheduling.indices import IndexSet
from scheduling.lifecycle import control, lookup, migration
from scheduling.lifecycle.control import Result
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Job


def _holds(text: str) -> str:
    if not re.fullmatch(r"n|[uos]{1,3}|[UOS]{1,3}", text):
        raise ValueError("expected letters from uos")
    return text


def _table(usage: str, *options: Option) -> Table:
    return Table(usage, *options, Option("--help -help", help="Print this text."), whole_words=True)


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
QMOD = _table(
    "qmod [-f] action job[.tasks] ...",
    Option("-s -sj", help="Suspend. Your own job keeps its cores, and its walltime runs on."),
    Option("-us -usj", help="Resume."),
    Option("-r -rj", help="Stop the job and put it back in the queue."),
    Option("-cj", help="Clear the error state."),
    Option("-c", help="Checkpoint a running job. For a job in error, the same as -cj."),
    Option("-f", help="With -r: even if the job is not rerunnable."),
)


def _targets(call: Call, options: ParsedOptions) -> Targets:
    """Jobs are named by id or by a pattern for their name. A comma always begins another job."""
    words = [w for text in options.operands for w in [*filter(None, text.split(","))] or [text]]
    users = options.get_list("u")
    if not words and not users:
        raise RequestError(ErrorCode.OPTION, "name a job, or users with -u")
    targets = Targets(call, errors.report).add_ids([w for w in words if w[:1].isdigit()])
    everyone = bool({"all", "*"} & set(users))
    if everyone and not call.user.is_superuser:
        raise RequestError(
            ErrorCode.PERMISSION, f'"{call.account}" must be manager to modify all jobs'
        )
    patterns = [word for word in words if not word[:1].isdigit()] if words else ["*"]
    owned = lookup.unfinished().order_by("id")
    owned = owned if everyone else owned.filter(account__in=users or [call.account])
    for pattern in patterns:
        names = owned.values_list("id", "name")
        if found := [
            Selection(i) for i, name in names if pattern == "all" or fnmatchcase(name, pattern)
        ]:
            targets.selections += found
        elif words:
            targets.refuse(RequestError(ErrorCode.UNKNOWN_JOB, "", pattern))
        else:
            call.print(f"There is no job registered for the following users: {','.join(users)}")
            targets.status = 1
    if "t" in options:
        targets.selections = [Selection(s.job_id, options["t"]) for s in targets.selections]
    return targets


def _names(result: Result) -> list[str]:
    job = result.job
    if not job.array:
        return [f"job {job.id}"]
    return [f"job-array task {job.id}.{formatting.task_list(c.indices)}" for c in result.changes]


def qdel(call: Call) -> int:
    options = call.parse_options(QDEL)
    targets, who = _targets(call, options), call.account
    for result in targets.perform(control.cancel(force="f" in options)):
        job = result.job
        running = [change for change in result.changes if change.old_state in ACTIVE]
        for name in _names(Result(job, running)) if running else ():
            call.print(f"{who} has registered the {name} for deletion")
        waiting = IndexSet(p for c in result.changes if c not in running for p in c.indices.pieces)
        if waiting and any(
            task.state not in ACTIVE or not task.attempt or not task.attempt.stop_cause
            for task in job.live_tasks
        ):
            call.print(
                f"{who} has deleted job-array tasks {formatting.task_list(waiting)} of job {job.id}"
            )
        elif waiting:
            call.print(f"{who} has deleted job {job.id}")
        elif not running:
            call.print(f"job {job.id} is already in deletion")
    return targets.status


def _change_holds(targets: Targets, results: Iterable[Result]) -> int:
    for result in results:
        whole = sum(len(change.indices) for change in result.changes) in (0, result.job.task_count)
        names = [f"job {result.job.id}"] if whole else _names(result)
        targets.call.print(*(f"modified hold of {name}" for name in names))
    return targets.status


def qhold(call: Call) -> int:
    options = call.parse_options(QHOLD)
    targets, kinds = _targets(call, options), options.get("h", "u").lower().strip("n")
    return _change_holds(targets, targets.perform(control.hold(kinds)))


def qrls(call: Call) -> int:
    options = call.parse_options(QRLS)
    targets, kinds = _targets(call, options), options.get("h", "u").lower().strip("n")
    return _change_holds(targets, targets.release(kinds))


def qalter(call: Call) -> int:
    options = QALTER.scan(call.arguments, anywhere=True)
    call.handle_help(options, QALTER)
    targets = _targets(call, options)
    if options.get("w") in ("p", "v"):
        for job in Job.objects.filter(id__in=[s.job_id for s in targets.selections]):
            why = privacy.why_for(call.user, job)
            call.print(f"Job {job.id}: {why}" if why else "verification: found suitable queue(s)")
        return targets.status
    changes = ParsedOptions(given for given in options.given if given.option.key not in ("h", "u"))
    what = {"N": "job name", "l": "hard resource list", "q": "hard queue list", "P": "project"}
    if changes.given:
        for job_id in targets.alter(lambda change: SGE.apply(changes, change, call.config.aliases)):
            keys = dict.fromkeys(given.option.key for given in changes.given)
            call.print(*(f"modified {what.get(key, f'-{key}')} of job {job_id}" for key in keys))
    if kinds := options.get("h"):
        if kinds == "n" or kinds.isupper():
            _change_holds(targets, targets.release(kinds.lower().strip("n")))
        else:
            _change_holds(targets, targets.perform(control.hold(kinds)))
    return targets.status


def qmod(call: Call) -> int:
    options = call.parse_options(QMOD)
    who, force = call.account, "f" in options
    actions = {
        "sj": (control.suspend(), f"{who} - suspended {{}}"),
        "usj": (control.resume(), f"{who} - unsuspended {{}}"),
        "rj": (
            control.requeue(force=force),
            f"{'Forced' if force else 'Pushed'} rescheduling of {{}}",
        ),
        "cj": (control.clear_error(), f"{call.actor} cleared error state of {{}}"),
    }
    actions["c"] = (_checkpoint_or_clear(), f"{who} - asked for a checkpoint of {{}}")
    if len(keys := {given.option.key for given in options.occurrences(*actions)}) != 1:
        raise RequestError(ErrorCode.OPTION, "give one of -sj, -usj, -rj, -c and -cj")
    action = actions[key := keys.pop()][0]
    targets = _targets(call, options)
    targets.report = lambda _, refusal: _report_qmod(call, key, refusal)
    for result in targets.perform(action):
        cleared = key == "c" and all(change.old_state == State.ERROR for change in result.changes)
        wording = actions["cj" if cleared else key][1]
        call.print(*(wording.replace("{}", name) for name in _names(result)))
    return targets.status


def _checkpoint_or_clear() -> control.Action:
    checkpoint, clear = migration.checkpoint(), control.clear_error()
    return control.Action(
        checkpoint.states | clear.states,
        lambda changes, task: (checkpoint if task.attempt else clear).run(changes, task),
        "neither running nor in error",
        checkpoint.applies,
    )


def _report_qmod(call: Call, key: str, refusal: RequestError) -> int:
    job_id = refusal.subject
    if refusal.error_code == ErrorCode.UNSUPPORTED and key == "rj":
        call.print(f"The job {job_id} is not rerunable; add -f to requeue it all the same.")
    elif refusal.error_code != ErrorCode.STATE or key in ("rj", "c"):
        return errors.report(call, refusal)
    elif key == "cj":
        call.print(f"Job {job_id} is not in error state")
    elif Job.objects.get(id=job_id).state == ("suspended" if key == "sj" else "running"):
        call.print(f"{call.account} - job {job_id} is already {'un' * (key == 'usj')}suspended")
        return 0
    else:
        return errors.report(call, refusal)
    return 1
