"""tracejob prints a job's events, worded as the lines of PBS's server and scheduler logs."""

import textwrap

from portal.commands.common import chunks
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.pbs import attributes, errors, ids
from portal.server import served_request
from scheduling import privacy
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import Option, OptionTable
from scheduling.dialects.pbs import exit_status
from scheduling.indices import IndexSet
from scheduling.mail.compose import resources_used
from scheduling.models import Event, Job

OPTIONS = OptionTable(
    "tracejob [options] job ...",
    Option("-l", help="Leave out the scheduler's lines."),
    Option("-s", help="Leave out the server's lines."),
    Option("-w", "WIDTH", "The width of the terminal (80).", lambda t: units.parse_count(t, 40)),
    Option("-n", "DAYS", "Accepted; the whole history is always shown.", units.parse_count),
    Option("-a -m -v -z -q", help="Accepted; there are no other logs."),
    Option("-h --help", help="Print this text."),
)
_SCHEDULER_LOG = "L"
_SERVER_LOG = "S"


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    if not options.operands:
        raise RequestError(ErrorCode.OPTION, "name a job, such as 12")
    targets = Targets(call, errors.report).add_ids(options.operands)
    hidden = {log for key, log in (("l", _SCHEDULER_LOG), ("s", _SERVER_LOG)) if key in options}
    for job_id, indices in targets.selections:
        served_request.between_chunks()
        job = Job.objects.get(id=job_id)
        call.print("", f"Job: {ids.job_id(job, call)}", "")
        for event in chunks.read(job.events.all(), Event.objects.select_related("attempt")):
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
    """Return the lines that PBS would log for an event, each with the letter of its log."""
    attempt = event.attempt
    queue = call.config.queue_names[job.queue_id]
    requester = f" at request of {event.actor}" if event.actor else ""
    text = privacy.visible_text(call.user, job, event.text)
    if event.kind == "submitted":
        facts = f"owner = {event.actor}, job name = {job.name}, queue = {queue}"
        return [
            (_SERVER_LOG, f"enqueuing into {queue}, state Q hop 1"),
            (_SERVER_LOG, f"Job Queued{requester}, {facts}"),
        ]
    if event.kind == "dispatched" and attempt:
        where = f"Scheduler@{call.config.site.name} on exec_vnode {attributes.exec_vnode(attempt)}"
        return [
            (_SCHEDULER_LOG, "Considering job to run"),
            (_SERVER_LOG, f"Job Run at request of {where}"),
            (_SCHEDULER_LOG, "Job run"),
        ]
    if event.kind == "ended" and attempt:
        used = " ".join(f"resources_used.{n}={v}" for n, v in resources_used(attempt).items())
        status = exit_status.attempt_status(attempt.cause, attempt.exit_code, attempt.signal)
        return [(_SERVER_LOG, text), (_SERVER_LOG, f"Exit_status={status} {used}")]
    if event.kind == "cancelled" and event.actor:
        return [(_SERVER_LOG, f"Job to be deleted{requester}")]
    log = _SCHEDULER_LOG if event.kind in ("unblocked", "doomed") else _SERVER_LOG
    return [(log, text + requester)]
