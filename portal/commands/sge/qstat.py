"""Grid Engine's qstat, which selects the jobs and the view to show.

The columns of its table are in qstat_rows.py, `-j` is in qstat_details.py, and the views by queue
are in qstat_queues.py.
"""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from itertools import chain

from portal.commands.common import listing, task_facts
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.common.job_rows import JobRows
from portal.commands.common.pending_rows import ListedTask
from portal.commands.common.sorted_lines import SortedLines
from portal.commands.sge import errors, formatting, qstat_details, qstat_queues, qstat_rows, xml
from scheduling import privacy
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.name_patterns import WILDCARD
from scheduling.core.states import ACTIVE, State
from scheduling.dialects.options import Option, OptionTable, ParsedOptions, one_of
from scheduling.lifecycle import lookup


def _states(text: str) -> list[str]:
    if not re.fullmatch(r"(h[uosdja]?|[prsa])+", text):
        raise ValueError("expected letters from p, r, s, h, hu, hs, hj and a")
    return re.findall(r"h[uosdja]?|.", text)


def _grouping(text: str) -> str:
    if not re.fullmatch(r"[cdt]+", text):
        raise ValueError("expected c, d or t")
    return text


OPTIONS = OptionTable(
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
    grouping = "".join(given.value for given in options.occurrences("g"))
    named = options.get_list("j")
    if options.has_any("f", "j"):
        named += options.operands
    if named:
        return qstat_details.show(call, named, as_xml="xml" in options)
    full_format = options.has_any(*qstat_queues.FULL_FORMAT_OPTIONS)
    by_queue = full_format or "q" in options or "c" in grouping
    instances = qstat_queues.instances(call, options.get_list("q")) if by_queue else []
    if options.get_list("q") and not instances:
        raise RequestError(ErrorCode.QUEUE, "no queues remaining after -q queue selection")
    if "c" in grouping:
        qstat_queues.print_summary(call, instances, as_xml="xml" in options)
        return 0
    targets = Targets(call, errors.report).add_ids(options.operands)
    queues = {instance.queue for instance in instances}
    tasks = _load_tasks(call, options, targets, queues, each_index="d" in grouping)
    if "j" in options:
        qstat_details.explain(call, (task for task in tasks if task.state not in ACTIVE))
    elif full_format or options.get("q") == "":
        qstat_queues.show(call, options, instances, tasks)
    elif "xml" in options:
        _print_xml(call, tasks)
    else:
        _print_table(
            call, tasks, by_slot="t" in grouping or "t" in options, requests="r" in options
        )
    return targets.status


def _print_xml(call: Call, tasks: Iterable[ListedTask]) -> None:
    with SortedLines() as running, SortedLines() as pending:
        for task in tasks:
            text = xml.to_text(qstat_rows.element(task, call), 2)
            (running if task.state in ACTIVE else pending).add([0], [text])
        lists = [("queue_info", xml.Written(running)), ("job_info", xml.Written(pending))]
        xml.print_info(call, lists)


def _print_table(call: Call, tasks: Iterable[ListedTask], *, by_slot: bool, requests: bool) -> None:
    """Print the running tasks, and then the others."""
    with SortedLines() as lines:
        for task in tasks:
            text = qstat_rows.in_table(task, call, by_slot=by_slot, requests=requests)
            lines.add([task.state not in ACTIVE], [text])
        if lines:
            call.print_each(chain(qstat_rows.heading(by_slot=by_slot), lines))


def _load_tasks(
    call: Call, options: ParsedOptions, targets: Targets, queues: set[str], *, each_index: bool
) -> Iterator[ListedTask]:
    """Yield the tasks that the operands, -u, -q and -s select. `queues` are those of -q."""
    users = options.get_list("u") or ["*" if options.operands else call.account]
    jobs = privacy.visible_jobs(call.user, lookup.unfinished_jobs())
    if not WILDCARD.search("".join(users)):  # With no wildcards, the database can select.
        jobs = jobs.filter(account__in=users)
    is_listed = cache(lambda account: any(fnmatchcase(account, user) for user in users))
    by_queue = bool(options.get_list("q"))
    states = set(options.get("s", ()))
    for rows in listing.by_job(jobs, targets.selections if options.operands else None, light=True):
        tasks = rows.loaded if is_listed(rows.job.account) else []
        if by_queue:
            tasks = [
                t for t in tasks if queues.intersection(task_facts.queue_names(t, call.config))
            ]
        if states:
            tasks = [task for task in tasks if any(_is_in_state(task, state) for state in states)]
        shown = JobRows(rows.job, tasks)
        yield from shown.expanded() if each_index else shown.folded()


def _is_in_state(task: ListedTask, state: str) -> bool:
    """Return whether the task matches one state of -s. `hu`, `ho` and `hs` name a kind of hold."""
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
