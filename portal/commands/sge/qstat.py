"""Grid Engine's qstat: the list of jobs. qstat_details.py and queues.py have its other views."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.sge import errors, formatting, qstat_details, qstat_queues, qstat_rows, xml
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import ACTIVE, State
from scheduling.dialects.options import Option, ParsedOptions, Table, one_of
from scheduling.lifecycle import lookup
from scheduling.models import Task


def _states(text: str) -> list[str]:
    if not re.fullmatch(r"(h[uosdja]?|[prsa])+", text):
        raise ValueError("expected letters from p, r, s, h, hu, hs, hj and a")
    return re.findall(r"h[uosdja]?|.", text)


def _grouping(text: str) -> str:
    if not re.fullmatch(r"[cdt]+", text):
        raise ValueError("expected c, d or t")
    return text


OPTIONS = Table(
    "qstat [options]",
    Option("-u", "USER,...", "These users' jobs, in place of yours; `*` is everyone's."),
    Option("-s", "p|r|s|h", "Only pending, running, suspended or held jobs.", _states),
    Option("-q", "[QUEUE,...]", "Only jobs of these queues; alone, the queues themselves."),
    Option("-j", "[JOB,...]", "All about these jobs; alone, why each of yours waits."),
    Option("-f", help="Jobs under their queue and node; with an id, the same as -j."),
    Option("-F", "[RESOURCE,...]", "As -f, with each node's resources."),
    Option("-explain", "a|c|A|E", "As -f, with why each node takes no jobs.", one_of(*"ace")),
    Option("-ne", help="With -f, leave out nodes that have no jobs."),
    Option("-g", "c|d|t", "c: a summary of queues; d: each array task; t: each slot.", _grouping),
    Option("-t", help="The same as -g t."),
    Option("-r", help="Add what each job asked for."),
    Option("-xml", help="As XML."),
    Option("--help -help", help="Print this text."),
    whole_words=True,
)


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    grouping = "".join(given.value for given in options.occurrences("g")) + "t" * ("t" in options)
    named = options.get_list("j") + (options.operands if options.occurrences("f", "j") else [])
    if named:
        return qstat_details.show(call, named, as_xml="xml" in options)
    by_queue = "c" in grouping or options.occurrences("q", *qstat_queues.FULL_FORMAT_OPTIONS)
    instances = qstat_queues.instances(call, options.get_list("q")) if by_queue else []
    if options.get_list("q") and not instances:
        raise RequestError(ErrorCode.QUEUE, "no queues remaining after -q queue selection")
    if "c" in grouping:
        qstat_queues.print_summary(call, instances, as_xml="xml" in options)
        return 0
    targets = Targets(call, errors.report).add_ids(options.operands)
    tasks = list(_tasks(call, options, targets, {i.queue for i in instances}))
    tasks = listing.expand_arrays(tasks) if "d" in grouping else listing.fold_arrays(tasks)
    running = [task for task in tasks if task.state in ACTIVE]
    pending = [task for task in tasks if task.state not in ACTIVE]
    if "j" in options:
        qstat_details.explain(call, pending)
    elif options.occurrences(*qstat_queues.FULL_FORMAT_OPTIONS) or options.get("q") == "":
        qstat_queues.show(call, options, instances, running, pending)
    elif "xml" in options:
        sections = {"queue_info": running, "job_info": pending}
        xml.print_info(
            call,
            [
                (name, [qstat_rows.element(t, call) for t in found])
                for name, found in sections.items()
            ],
        )
    elif tasks:
        call.print(
            *qstat_rows.table(
                call, running + pending, by_slot="t" in grouping, requests="r" in options
            )
        )
    return targets.status


def _tasks(
    call: Call, options: ParsedOptions, targets: Targets, in_queues: set[str]
) -> Iterator[Task]:
    users = options.get_list("u") or ["*" if options.operands else call.account]
    jobs = lookup.unfinished()
    if not re.search(r"[*?[]", "".join(users)):
        jobs = jobs.filter(account__in=users)
    if options.operands:
        jobs = jobs.filter(id__in=[selection.job_id for selection in targets.selections])
    found, states, by_queue = listing.load_table_rows(jobs), options.get("s"), options.get_list("q")
    is_listed = cache(lambda account: any(fnmatchcase(account, user) for user in users))
    for task in listing.select(found, targets.selections) if options.operands else found:
        if is_listed(task.job.account):
            if not by_queue or in_queues.intersection(listing.queue_names(task, call.config)):
                if not states or any(_is_in(task, state) for state in states):
                    yield task


def _is_in(task: Task, state: str) -> bool:
    tests = {
        "a": True,
        "p": task.state not in ACTIVE,
        "r": task.state in ACTIVE and task.state != State.SUSPENDED,
        "s": task.state == State.SUSPENDED,
        "h": "h" in formatting.state_letters(task),
        "hj": task.blocked,
        "hd": task.blocked,
        "ha": task.state == State.DEFERRED,
    }
    return tests[state] if state in tests else state[1] in task.holds
