"""scancel."""

import re

from portal.commands.common import listing, task_facts
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.slurm import records
from portal.commands.slurm.records import JobRecord
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import hostlist, values
from scheduling.dialects.options import Option, ParsedOptions, Table
from scheduling.lifecycle import control, lookup
from scheduling.lifecycle.lookup import Selection

OPTIONS = Table(
    "scancel [options] [job[_tasks] ...]",
    Option("-u --user", "USER", "This user's jobs."),
    Option("--me", help="Your jobs."),
    Option("-n --jobname --name", "NAME", "Jobs with this name."),
    Option("-t --state", "STATE", "Jobs that are PENDING, RUNNING or SUSPENDED."),
    Option("-p --partition", "QUEUE", "Jobs in this queue."),
    Option("-A --account", "PROJECT", "Jobs of this project."),
    Option("-w --nodelist", "NODES", "Jobs on these nodes.", hostlist.expand),
    Option("-s --signal", "SIGNAL", "Signal srun's tasks, and do not cancel.", values.signal_name),
    Option("-b --batch", help="Send the signal to the script alone."),
    Option("-f --full", help="Send the signal to every process."),
    Option("-v --verbose", help="Say what is done, and which jobs are unknown."),
    Option("-Q --quiet", help="Say nothing of jobs that have ended (the default)."),
    Option(
        "-i --interactive", refused="it cannot ask; check first with squeue and the same filters"
    ),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("--usage --help", help="Print this text."),
)
_FILTERS = ("user", "me", "name", "state", "partition", "account", "nodelist")


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    if not options.operands and not options.occurrences(*_FILTERS):
        raise RequestError(ErrorCode.VALUE, "No job identification provided")
    options.refuse_empty(*_FILTERS)

    def report(call: Call, refusal: RequestError) -> int:
        if refusal.error_code == ErrorCode.BAD_ID:
            call.print_error(f"scancel: error: Invalid job id {refusal.subject}")
            return 1
        gone = {
            ErrorCode.UNKNOWN_JOB: "Invalid job id specified",
            ErrorCode.FINISHED: "Job/step already completing or completed",
        }.get(refusal.error_code)
        if refusal.error_code == ErrorCode.UNKNOWN_JOB and "verbose" in options:
            call.print_error(f"scancel: Terminating job {refusal.subject}")
        if not gone or "verbose" in options:
            why = gone or (
                "Access/permission denied"
                if refusal.error_code == ErrorCode.PERMISSION
                else refusal
            )
            call.print_error(f"scancel: error: Kill job error on job id {refusal.subject}: {why}")
        return 0 if gone else 1

    words = records.split_ids(*options.operands)
    if steps := [word for word in words if re.fullmatch(r"[\d_]+\.(\d+|extern)", word)]:
        raise RequestError(
            ErrorCode.UNSUPPORTED, f"{steps[0]} names a step; cancel the job, or use --signal"
        )
    targets = Targets(call, report).add_ids([word.removesuffix(".batch") for word in words])
    if options.occurrences(*_FILTERS):
        targets.selections = _filtered(call, options, targets.selections if words else None)
    if "verbose" in options:
        call.print_error(*(f"scancel: Terminating job {s.job_id}" for s in targets.selections))
    if (name := options.get("signal", "KILL")) == "KILL":
        return targets.perform_quietly(control.cancel())
    scope = "all" if "full" in options else "script" if "batch" in options else "steps"
    return targets.perform_quietly(control.send_signal(name, scope))


def _filtered(call: Call, options: ParsedOptions, named: list[Selection] | None) -> list[Selection]:
    jobs = lookup.unfinished()
    if "me" in options or not (call.user.is_superuser or "user" in options or named):
        jobs = jobs.filter(owner=call.user)
    states = records.parse_states(options.get_list("state"))
    wanted = {
        "user": records.require_accounts(options.get_list("user")),
        "account": options.get_list("account"),
    }
    queues, tasks = options.get_list("partition"), listing.load_tasks(jobs)
    chosen = []
    for task in tasks if named is None else listing.select(tasks, named):
        row, job = JobRecord(task, call), task.job
        facts = {"user": job.account, "account": job.spec.project}
        nodes = set(row.attempt.node_names if row.attempt else [""])
        if (
            all(value in wanted[key] for key, value in facts.items() if key in options)
            and task_facts.is_in_queues(task, queues, call.config)
            and job.name == options.get("name", job.name)
            and nodes.intersection(options.get("nodelist", nodes))
            and (not states or row.state in states)
        ):
            chosen.append(Selection(job.id, task.indices if job.array else None))
    return chosen
