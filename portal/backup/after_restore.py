"""Adjusts a freshly restored database for all that has happened since the backup was made.

Nodes may have run more jobs, ids and job numbers have been given out, and one-time links may have
been used. The functions here return notes for the admin.
"""

import os
import time
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from django.conf import settings
from django.contrib.auth.models import User
from django.db.models import Max
from django.utils import timezone

from nodes.agent.protocol import RESTORE_ID_GAP
from nodes.agent.state.attempt_history import has_controller_link
from nodes.control import restore_query
from nodes.models import Node
from portal.backup import databases
from portal.backup.file import Header
from portal.config import home
from portal.sign_on.models import LINKS
from scheduling.config import audit
from scheduling.core import units
from scheduling.core.states import WAITING, State
from scheduling.dialects import hostlist
from scheduling.indices import IndexSet
from scheduling.lifecycle import action_runner, control, lookup
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.mail import people
from scheduling.models import Attempt, Inbox, Mail, SchedulerState, Site, Task
from scheduling.models.site import random_key

# Job numbers skip this many for each second since the backup, and then a safety margin.
JOB_NUMBERS_PER_SECOND = 100
JOB_NUMBER_MARGIN = 10_000
_MAY_START = WAITING | {State.ERROR, State.EXITING}
_MAX_JOBS_NAMED = 200


def prepare_for_service(header: Header) -> list[str]:
    """Prepare the restored site to take over the real nodes, and return notes for the admin."""
    notes = _clear_stale_state(header)
    last_attempt = Attempt.objects.aggregate(id=Max("id"))["id"] or 0
    nodes = list(Node.objects.all())
    site_key = Site.objects.get().key
    notes += [note for node in nodes if node.local for note in _adapt_local_node(node, header)]
    histories = restore_query.query_nodes(_nodes_with_old_spools(header), site_key, last_attempt)
    _skip_used_ids(header.made_at, last_attempt, list(histories.values()))
    if controlled := [
        node.name for node, history in histories.items() if history.has_controller_link
    ]:
        notes.append(
            f"The site is still running elsewhere, with {hostlist.fold(controlled)}. "
            "Stop it for good before you start this one."
        )
    return notes + _hold_what_may_have_run(histories, header.made_at)


def prepare_rehearsal(header: Header) -> list[str]:
    """Make the restored site a separate one that cannot reach the real nodes and starts no job."""
    notes = _clear_stale_state(header)
    Site.objects.update(key=random_key(), fence="")
    Node.objects.update(drained=True, comment="This site is a rehearsal", host_key="", spool="")
    Mail.objects.update(due_at=None)
    return [*notes, "This is a rehearsal: its nodes are drained, and it lacks the site's SSH key."]


def _clear_stale_state(header: Header) -> list[str]:
    """Delete or reset what was true only at the moment of the backup."""
    Inbox.objects.all().delete()  # A signal would be sent twice.
    for links in LINKS:  # A one-time link may have been used since.
        links.objects.all().delete()
    SchedulerState.objects.update(listening_at=None)
    Node.objects.update(connected=False)
    # A node that does not know an attempt may have run it and forgotten it. Clearing the
    # incarnation ensures that the attempt is never sent again.
    for pk, placement in list(Attempt.objects.filter(ended_at=None).values_list("pk", "placement")):
        unknown = [{**part, "incarnation": ""} for part in placement]
        Attempt.objects.filter(pk=pk).update(placement=unknown)
    advice = f"The site counted its days in {header.time_zone}: set FAIRWAY_TIME_ZONE to that."
    return [advice] if header.time_zone != settings.TIME_ZONE else []


# Nodes that are reached without SSH


def _old_spool(node: Node, header: Header) -> Path:
    return Path(node.spool or f"{header.home}/spool/{node.pk}")


def _is_ours(spool: Path) -> bool:
    return os.path.isdir(spool) and spool.stat().st_uid == os.getuid()


def _adapt_local_node(node: Node, header: Header) -> list[str]:
    """Drain a local node that cannot run users' jobs now, or keep its spool if that has jobs."""
    row = Node.objects.filter(pk=node.pk)
    spool = _old_spool(node, header)
    if os.getuid() != 0 and (node.facts.get("root") or settings.IS_DEPLOYED):
        audit.update(row, drained=True, comment="It is reached without SSH, and so without root")
        return [
            f"The node {node} is drained: it is reached without SSH, and so could run only this "
            "account's jobs. Give it an SSH login, or remove it."
        ]
    if node.spool or Path(header.home) == home.HOME or not _is_ours(spool):
        return []
    if not any(spool.glob("attempts/*")) or has_controller_link(str(spool)):
        return []
    audit.update(row, spool=str(spool))
    return [
        f"The node {node} keeps its spool, {spool}, which has jobs. "
        "Once they have ended, empty its Spool in the admin, and the old home may go."
    ]


def _nodes_with_old_spools(header: Header) -> list[Node]:
    """Return the compute nodes to query.

    A local node's history is in the site's former home, so its spool is pointed there, without
    being saved.
    """
    nodes = list(Node.objects.exclude(cpus=0))
    for node in nodes:
        spool = _old_spool(node, header)
        if node.local and _is_ours(spool):
            node.spool = str(spool)
    return nodes


# Ids and job numbers


def _skip_used_ids(
    made_at: datetime, last_attempt: int, histories: list[restore_query.AttemptHistory]
) -> None:
    """Advance the epoch, the attempt ids and the job numbers past any that may have been used.

    This site, or another that was restored before it, may have used them since the backup. The
    clock gives a bound even if nodes are unreachable, and the nodes' histories give one even if the
    clock is wrong.
    """
    scheduler_state = SchedulerState.objects.get()
    microseconds = time.time_ns() // 1000
    # The time in microseconds is a safe id, since far fewer than a million attempts or epochs are
    # made in a second.
    highest_seen = max(
        [scheduler_state.epoch, last_attempt, *(history.highest_id for history in histories)]
    )
    safe_id = max(microseconds, highest_seen + RESTORE_ID_GAP)
    SchedulerState.objects.update(epoch=safe_id)
    databases.current().set_last_id(Attempt, safe_id)
    seconds = max((timezone.now() - made_at).total_seconds(), 0)
    by_clock = scheduler_state.next_number + int(JOB_NUMBERS_PER_SECOND * seconds)
    number = max([by_clock, *(history.job_number for history in histories)])
    SchedulerState.objects.update(next_number=number + JOB_NUMBER_MARGIN)


# Jobs that are not rerunnable


def _hold_what_may_have_run(
    histories: dict[Node, restore_query.AttemptHistory], made_at: datetime
) -> list[str]:
    """Hold the waiting jobs that are not rerunnable and may have started since the backup.

    A node's history shows which jobs it started. If any node's history is in doubt, every such job
    is held.
    """
    started_tasks = defaultdict[int, list[int]](list)
    for history in histories.values():
        for job_id, index in history.started:
            indices = started_tasks[job_id]  # It stays empty for a job that is not an array.
            if index is not None:
                indices.append(index)
    doubts = {
        node.name: history.incomplete_reason
        for node, history in histories.items()
        if history.incomplete_reason
    }
    jobs = lookup.unfinished_jobs().filter(tasks__state__in=_MAY_START).distinct().order_by("id")
    owners = {
        job.id: job.owner_id
        for job in jobs.only("owner", "spec_json").iterator()
        if (doubts or job.id in started_tasks)
        and not (job.shape.rerunnable or job.shape.interactive)
    }
    when = f"{timezone.localtime(made_at):%Y-%m-%d %H:%M %Z}"
    since = f"after the backup of {when}, from which the site was restored"
    # While there are doubts, all of an array is held, whichever of its tasks are known to have run.
    certain = {pk for pk in owners if pk in started_tasks and not (doubts and started_tasks[pk])}
    known = [
        lookup.Selection(pk, IndexSet.of(*started_tasks[pk]) or None) for pk in sorted(certain)
    ]
    others = [lookup.Selection(pk) for pk in owners if pk not in certain]
    notes = []
    held = set[int]()
    for selections, verb in ((known, "was"), (others, "may have been")):
        if ids := _hold(selections, f"Held, since it {verb} started {since}"):
            _mail_owners(
                {pk: owners[pk] for pk in ids},
                f"Each of these jobs {verb} started {since}. It is not rerunnable, so it is held.",
            )
            held.update(ids)
            notes.append(f"Held, as not rerunnable; each {verb} started since: {_format_ids(ids)}.")
    for reason in dict.fromkeys(doubts.values() if held else ()):
        names = hostlist.fold(name for name in doubts if doubts[name] == reason)
        notes.append(f"What {names} ran is not known: {reason}.")
    return notes


def _hold(selections: list[lookup.Selection], reason: str) -> list[int]:
    """Hold the selected tasks, and return the jobs that had any to hold.

    It is a user hold, so that the owners can release it.
    """

    def run(changes: JobChangeSet, task: Task) -> None:
        is_free = task.state in WAITING and not task.blocked
        control.hold().run(changes, task)
        changes.add_event(task, "restored", reason)
        if is_free:
            changes.transition(task, State.HELD, "restored", reason)

    action = action_runner.Action(_MAY_START, run, "")
    results = action_runner.results_of(action, selections, Actor())
    return [result.job.id for result in results if result.changes]


def _format_ids(ids: list[int]) -> str:
    more = len(ids) - _MAX_JOBS_NAMED
    text = ", ".join(map(str, ids[:_MAX_JOBS_NAMED]))
    return f"{text} and {more:,} more" if more > 0 else text


def _mail_owners(owners: dict[int, int], reason: str) -> None:
    """Queue one message for each owner of held jobs. `owners` maps job ids to user ids."""
    jobs_by_owner = defaultdict[int, list[int]](list)
    for job_id, owner in owners.items():
        jobs_by_owner[owner].append(job_id)
    for user in User.objects.filter(pk__in=jobs_by_owner).select_related("profile"):
        count = units.format_count(len(jobs_by_owner[user.pk]), "job")
        subject = f"Fairway was restored, and holds {count}"
        advice = "Look at its output, then release it or cancel it."
        for message in people.mails_to(
            [user], subject, reason, _format_ids(jobs_by_owner[user.pk]), advice
        ):
            message.due_at = timezone.now()
            message.save()
