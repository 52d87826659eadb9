"""Grid Engine's `qstat -j`, which shows everything about some jobs, or why jobs are waiting."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import chain

from django.db.models import Q

from portal.commands.common import dependency_lists, listing, task_facts
from portal.commands.common.call import Call
from portal.commands.common.pending_rows import ListedTask, job_model
from portal.commands.sge import formatting, xml
from scheduling import privacy
from scheduling.core import units
from scheduling.core.errors import printable
from scheduling.core.name_patterns import WILDCARD
from scheduling.core.states import ACTIVE, State
from scheduling.dialects import checkpointing
from scheduling.lifecycle import lookup
from scheduling.models import Job


def show(call: Call, words: list[str], *, as_xml: bool) -> int:
    """Print the details of the jobs that the words name, by id or by a pattern for the name."""
    found = _find_jobs(call, words)
    first = next(found, None)
    jobs = chain([first] if first else [], found)
    if not first and as_xml:
        xml.print_document(call, ("unknown_jobs ", [("ST_name", word) for word in words]))
    elif not first:
        call.print_error("Following jobs do not exist: ", ", ".join(words))
        return 1
    elif as_xml:
        elements = (_element(job, call) for job in jobs)
        xml.print_info(call, [("djob_info", elements)], "detailed_job_info")
    else:
        for job in jobs:
            facts = [*_job_facts(job, call), *_usage_and_reasons(job, call)]
            lines = [f"{name + ':':<27} {value}" for name, value in facts if value != ""]
            call.print("=" * 62, *map(printable, lines))
    return 0


def _find_jobs(call: Call, words: list[str]) -> Iterator[Job]:
    names = set(words)
    numbers = {word.partition(".")[0] for word in names}
    patterns = [word for word in names if WILDCARD.search(word)]
    candidates = privacy.visible_jobs(call.user, lookup.unfinished_jobs())
    if not patterns:  # The database can select.
        ids = [number for number in numbers if re.fullmatch(r"[0-9]{1,18}", number)]
        candidates = candidates.filter(Q(id__in=ids) | Q(name__in=[*map(printable, names)]))
    for chunk in listing.job_chunks(candidates):
        selections = [
            lookup.Selection(job_id)
            for job_id, name in chunk.values_list("id", "name")
            if str(job_id) in numbers
            or name in names
            or any(fnmatchcase(name, p) for p in patterns)
        ]
        yield from (job_model(rows.job) for rows in listing.by_job(Job.objects.all(), selections))


def explain(call: Call, pending: Iterable[ListedTask]) -> None:
    """Print each reason to wait, with the ids of the jobs that it applies to."""
    by_reason: defaultdict[str, dict[int, None]] = defaultdict(dict)
    for task in pending:
        by_reason[task_facts.reason(task, call.user).text][task.job_id] = None
    for text, job_ids in by_reason.items():
        call.print(text or "Not yet considered", "\t" + ",\t".join(map(str, job_ids)), "")


def _job_facts(job: Job, call: Call) -> list[tuple[str, object]]:
    spec = privacy.visible_spec(call.user, job)
    group = task_facts.unix_group(job)
    launch = task_facts.launch(job) if job.is_open_to(call.user) else {}
    origin = launch.get("environment", {})
    successors = job.dependents.filter(job__ended_at=None).values_list("job", flat=True)
    checkpoint_object = checkpoint_interval = parallel_environment = ""
    if checkpointing.is_requested(spec):
        checkpoint_object = spec.checkpoint_method or spec.checkpoint
        if spec.checkpoint_seconds:
            checkpoint_interval = f"{spec.checkpoint_seconds} seconds"
    if spec.parallel_environment:
        slots = formatting.slot_ranges(spec.slots)
        parallel_environment = f"{spec.parallel_environment} range: {slots}"
    return [
        ("job_number", job.id),
        ("exec_file", f"job_scripts/{job.id}"),
        ("submission_time", call.local_time(job.submitted_at).ctime()),
        ("owner", job.account),
        ("uid", task_facts.unix_uid(job.account)),
        ("group", group.name),
        ("gid", group.gid),
        *((f"sge_o_{n.lower()}", origin.get(f"SGE_O_{n}", "")) for n in ("HOME", "PATH", "SHELL")),
        ("sge_o_workdir", spec.submit_dir),
        ("sge_o_host", spec.submit_host),
        ("execution_time", call.local_time(job.not_before).ctime() if job.not_before else ""),
        ("account", spec.labels.get("account", "sge")),
        ("checkpoint_object", checkpoint_object),
        ("checkpoint_interval", checkpoint_interval),
        ("cwd", "" if spec.workdir == "~" else spec.workdir),
        ("merge", "y" if spec.join else ""),
        ("hard resource_list", ",".join(f"{n}={v}" for n, v in formatting.requests(job).items())),
        ("mail_options", spec.mail_events),
        ("mail_list", ",".join(spec.mail_to) or f"{job.account}@{spec.submit_host}"),
        ("notify", str(spec.stop_signal == "USR2").upper()),
        ("job_name", job.name),
        ("priority", spec.priority or ""),
        ("jobshare", 0),
        ("hard_queue_list", ",".join(spec.queues)),
        ("restart", "y" if spec.rerunnable else ""),
        ("env_list", ",".join(f"{n}={v}" for n, v in launch.get("named", {}).items())),
        ("job_args", ",".join(launch.get("arguments", ()))),
        ("script_file", spec.command),
        ("parallel environment", parallel_environment),
        ("jid_predecessor_list", dependency_lists.unsettled_target_ids(job.id, call)),
        ("jid_successor_list", ",".join(map(str, successors))),
        ("project", spec.project),
        ("context", spec.labels.get("context", "")),
        ("job-array tasks", formatting.submitted_range(job) if job.array else ""),
        ("maximum concurrency", job.array_limit or ""),
    ]


def _usage_and_reasons(job: Job, call: Call) -> list[tuple[str, object]]:
    """Return the usage of the running tasks, and why the other tasks are not running."""
    facts: list[tuple[str, object]] = []
    for task in job.live_tasks:
        number = task.first_index if job.array else 1
        if attempt := task.attempt:
            peak = formatting.size(attempt.peak_vmem_bytes, 3) if attempt.peak_vmem_bytes else "N/A"
            cpu = units.format_duration(attempt.cpu_seconds)
            sums = f"cpu={cpu}, mem={formatting.gigabyte_seconds(attempt):.5f} GB s, io=0.00000 GB"
            facts.append((f"usage {number:9}", f"{sums}, vmem={peak}, maxvmem={peak}"))
        elif task.state == State.ERROR:
            facts.append((f"error reason {number:10}", task_facts.reason(task, call.user).text))
    waiting = (task for task in job.live_tasks if task.state not in ACTIVE)
    explanations = (task_facts.explanation(task, call.estimator, call.user) for task in waiting)
    if start := call.estimator.estimate(job).start:
        facts.append(("estimated start time", call.local_time(start).ctime()))
    return facts + [("scheduling info", text) for text in dict.fromkeys(explanations)]


def _element(job: Job, call: Call) -> xml.Element:
    spec = privacy.visible_spec(call.user, job)
    requests = [
        ("element", [("CE_name", n), ("CE_stringval", v)])
        for n, v in formatting.requests(job).items()
    ]
    return (
        "element",
        [
            ("JB_job_number", job.id),
            ("JB_submission_time", int(job.submitted_at.timestamp())),
            ("JB_owner", job.account),
            ("JB_project", spec.project),
            ("JB_hard_resource_list", requests),
            ("JB_job_name", job.name),
            ("JB_script_file", spec.command),
            ("JB_cwd", spec.workdir),
            ("JB_pe", spec.parallel_environment or None),
        ],
    )
