"""`qstat -j`."""

import re
from fnmatch import fnmatchcase

from django.db.models import Q

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.sge import formatting, qstat_rows, xml
from scheduling import privacy
from scheduling.core import units
from scheduling.core.errors import printable
from scheduling.core.states import ACTIVE, State
from scheduling.dialects import checkpointing
from scheduling.lifecycle import lookup
from scheduling.models import Job, Task


def show(call: Call, words: list[str], *, as_xml: bool) -> int:
    candidates = lookup.unfinished()
    if not re.search(r"[*?[]", "".join(words)):
        numbers = [found[0] for word in words if (found := re.match(r"[0-9]{1,18}", word))]
        candidates = candidates.filter(Q(id__in=numbers) | Q(name__in=[*map(printable, words)]))
    names = list(candidates.values_list("id", "name"))
    matches = {
        word: [
            i for i, name in names if word.partition(".")[0] == str(i) or fnmatchcase(name, word)
        ]
        for word in words
    }
    chosen = Job.objects.filter(id__in={i for found in matches.values() for i in found})
    jobs = list({task.job_id: task.job for task in listing.load_tasks(chosen)}.values())
    if not jobs and as_xml:
        xml.print_document(call, ("unknown_jobs ", [("ST_name", word) for word in words]))
    elif not jobs:
        call.print_error("Following jobs do not exist: ", ", ".join(words))
        return 1
    elif as_xml:
        xml.print_info(
            call, [("djob_info", [_element(job, call) for job in jobs])], "detailed_job_info"
        )
    for job in () if as_xml else jobs:
        call.print(
            "=" * 62,
            *(printable(f"{name + ':':<27} {v}") for name, v in _facts(job, call) if v != ""),
        )
    return 0


def explain(call: Call, pending: list[Task]) -> None:
    by_reason: dict[str, list[str]] = {}
    for task in pending:
        by_reason.setdefault(listing.reason(task, call.user).text, []).append(str(task.job_id))
    for text, job_ids in by_reason.items():
        call.print(text or "Not yet considered", "\t" + ",\t".join(dict.fromkeys(job_ids)), "")


def _facts(job: Job, call: Call) -> list[tuple[str, object]]:
    spec = privacy.spec_for(call.user, job)
    uid, (group, gid) = listing.unix_uid(job.account), listing.unix_group(job)
    launch = job.payload.launch if job.is_open_to(call.user) else {}
    origin = launch.get("environment", {})
    successors = job.dependents.filter(job__ended_at=None).values_list("job", flat=True)
    saves, every = checkpointing.is_asked_for(spec), spec.checkpoint_seconds
    facts: list[tuple[str, object]] = [
        ("job_number", job.id),
        ("exec_file", f"job_scripts/{job.id}"),
        ("submission_time", call.local_time(job.submitted_at).ctime()),
        ("owner", job.account),
        ("uid", uid),
        ("group", group),
        ("gid", gid),
        *((f"sge_o_{n.lower()}", origin.get(f"SGE_O_{n}", "")) for n in ("HOME", "PATH", "SHELL")),
        ("sge_o_workdir", spec.submit_dir),
        ("sge_o_host", spec.submit_host),
        ("execution_time", call.local_time(job.not_before).ctime() if job.not_before else ""),
        ("account", spec.labels.get("account", "sge")),
        ("checkpoint_object", (spec.checkpoint_method or spec.checkpoint) * saves),
        ("checkpoint_interval", f"{every} seconds" if saves and every else ""),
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
        (
            "parallel environment",
            spec.parallel_environment
            and f"{spec.parallel_environment} range: {qstat_rows.slot_ranges(spec.slots)}",
        ),
        (
            "jid_predecessor_list",
            ",".join(
                str(d.target_id) for d in job.dependencies.all() if d.target_id and d.unsettled
            ),
        ),
        ("jid_successor_list", ",".join(map(str, successors))),
        ("project", spec.project),
        ("context", spec.labels.get("context", "")),
        ("job-array tasks", formatting.submitted_range(job) if job.array else ""),
        ("maximum concurrency", job.array_limit or ""),
    ]
    for task in job.live_tasks:
        number = task.first_index if job.array else 1
        if attempt := task.attempt:
            peak = formatting.size(attempt.peak_vmem_bytes, 3) if attempt.peak_vmem_bytes else "N/A"
            cpu = units.clock(attempt.cpu_seconds)
            sums = f"cpu={cpu}, mem={formatting.gigabyte_seconds(attempt):.5f} GB s, io=0.00000 GB"
            facts.append((f"usage {number:9}", f"{sums}, vmem={peak}, maxvmem={peak}"))
        elif task.state == State.ERROR:
            facts.append((f"error reason {number:10}", listing.reason(task, call.user).text))
    waiting = (task for task in job.live_tasks if task.state not in ACTIVE)
    waits = (listing.explanation(task, call.estimator, call.user) for task in waiting)
    if start := call.estimator.of(job).start:
        facts.append(("estimated start time", call.local_time(start).ctime()))
    return facts + [("scheduling info", text) for text in dict.fromkeys(waits)]


def _element(job: Job, call: Call) -> xml.Element:
    spec = privacy.spec_for(call.user, job)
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
