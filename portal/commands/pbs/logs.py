"""qcat and qtail show a job's output, and tracejob its history."""

import textwrap

from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.pbs import attributes, errors, ids
from scheduling import privacy
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import values
from scheduling.dialects.options import Option, ParsedOptions, Table
from scheduling.execution import output
from scheduling.indices import IndexSet
from scheduling.lifecycle import control, lookup
from scheduling.mail.compose import resources_used
from scheduling.models import Attempt, Event, Job

PIECE_BYTES = 4 * units.MB

_ERRORS = Option("-e", help="Show standard error, not standard output.")
_HELP = Option("-h --help", help="Print this text.")
QCAT = Table("qcat [-e] job", _ERRORS, _HELP)
QTAIL = Table(
    "qtail [-e] [-f] [-n lines] job",
    _ERRORS,
    Option("-n", "LINES", "How many of the last lines (10).", lambda t: units.parse_count(t, 0)),
    Option("-f", help="Go on showing what the job writes, until it ends."),
    _HELP,
)
TRACEJOB = Table(
    "tracejob [options] job ...",
    Option("-l", help="Leave out the scheduler's lines."),
    Option("-s", help="Leave out the server's lines."),
    Option("-w", "WIDTH", "The width of the terminal (80).", lambda t: units.parse_count(t, 40)),
    Option("-n", "DAYS", "Accepted; the whole history is always shown.", units.parse_count),
    Option("-a -m -v -z -q", help="Accepted; there are no other logs."),
    _HELP,
)


def _attempt(call: Call, options: ParsedOptions) -> Attempt:
    if len(options.operands) != 1:
        raise RequestError(ErrorCode.OPTION, "name one job, such as 12 or 12[3]")
    ref = values.job_ref(options.operands[0])
    job_id, indices = lookup.find(ref)
    job = Job.objects.get(id=job_id)
    if job.array and len(indices or job.spec.indices) > 1:
        raise RequestError(
            ErrorCode.OPTION, f"name one subjob, such as {job.id}[{job.spec.indices.first}]"
        )
    if attempt := output.latest_attempt(job, indices.first if indices else None):
        return attempt
    if "f" in options and not job.spec.interactive:
        control.check_owner(job, call.user)
        waiting = job.tasks.filter(ended_at=None).values_list("indices", flat=True)
        if any(not indices or indices & each for each in waiting):
            if not call.resume:
                call.print_error(f"qtail: waiting for job {job.id} to start")
            call.call_again("0", 1)
    why = "is interactive" if job.spec.interactive else "has not run"
    raise RequestError(ErrorCode.STATE, f"job {job.id} {why}, so it has no output", str(job.id))


def _show_from(call: Call, options: ParsedOptions, attempt: Attempt, offset: int) -> int:
    stream = "stderr" if "e" in options else "stdout"
    data, start, size = output.read(attempt, stream, offset, PIECE_BYTES, call.user)
    end = start + len(data)
    if offset < 0:
        lines = data.splitlines(keepends=True)
        data = b"".join(lines[max(0, len(lines) - options.get("n", 10)) :])
    call.send("stdout", data)
    if end < size:
        call.call_again(str(end), 0)
    if "f" in options and not attempt.ended_at:
        call.call_again(str(end), 0.5)
    return 0


def qcat(call: Call) -> int:
    options = call.parse_options(QCAT)
    return _show_from(call, options, _attempt(call, options), int(call.resume or 0))


def qtail(call: Call) -> int:
    options = call.parse_options(QTAIL)
    return _show_from(call, options, _attempt(call, options), int(call.resume or -PIECE_BYTES))


def tracejob(call: Call) -> int:
    options = call.parse_options(TRACEJOB)
    if not options.operands:
        raise RequestError(ErrorCode.OPTION, "name a job, such as 12")
    targets = Targets(call, errors.report).add_ids(options.operands)
    hidden = {given.option.key.upper() for given in options.occurrences("l", "s")}
    for job_id, indices in targets.selections:
        job = Job.objects.get(id=job_id)
        call.print("", f"Job: {ids.job_id(job, call)}", "")
        for event in job.events.select_related("attempt"):
            if indices and event.indices and not IndexSet.parse(event.indices) & indices:
                continue
            stamp = f"{call.local_time(event.at):%m/%d/%Y %H:%M:%S}"
            for source, text in _log_lines(event, job, call):
                subjob = f"[{event.indices}] " if event.indices else ""
                first, *more = textwrap.wrap(
                    subjob + text,
                    options.get("w", 80) - 20,
                    break_long_words=False,
                    break_on_hyphens=False,
                )
                if source not in hidden:
                    call.print(f"{stamp}  {source}    {first}", *(" " * 26 + line for line in more))
    return targets.status


def _log_lines(event: Event, job: Job, call: Call) -> list[tuple[str, str]]:
    """L marks the scheduler's lines, and S the server's."""
    attempt, queue = event.attempt, call.config.queue_names[job.queue_id]
    asked = f" at request of {event.actor}" if event.actor else ""
    text = privacy.text_for(call.user, job, event.text)
    if event.kind == "submitted":
        facts = f"owner = {event.actor}, job name = {job.name}, queue = {queue}"
        return [
            ("S", f"enqueuing into {queue}, state Q hop 1"),
            ("S", f"Job Queued{asked}, {facts}"),
        ]
    if event.kind == "dispatched" and attempt:
        where = f"Scheduler@{call.config.site.name} on exec_vnode {attributes.exec_vnode(attempt)}"
        return [
            ("L", "Considering job to run"),
            ("S", f"Job Run at request of {where}"),
            ("L", "Job run"),
        ]
    if event.kind == "ended" and attempt:
        used = " ".join(f"resources_used.{n}={v}" for n, v in resources_used(attempt).items())
        return [("S", text), ("S", f"Exit_status={attempt.pbs_exit_status} {used}")]
    if event.kind == "cancelled" and event.actor:
        return [("S", f"Job to be deleted{asked}")]
    return [("L" if event.kind in ("unblocked", "doomed") else "S", text + asked)]
