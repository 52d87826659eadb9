"""The world has gone on since a backup. These are the changes that let its site rejoin it."""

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
from nodes.agent.state.attempt_history import is_led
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
from scheduling.lifecycle import control, lookup
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.mail import people
from scheduling.models import Attempt, Inbox, Mail, SchedulerState, Site, Task
from scheduling.models.site import random_key

NUMBERS_A_SECOND, SPARE_NUMBERS = 100, 10_000
_MAY_START = WAITING | {State.ERROR, State.EXITING}
_JOBS_AT_ONCE, _JOBS_NAMED = 2000, 200


def for_service(header: Header) -> list[str]:
    """Returns what the admin should know."""
    notes = _tidy(header)
    last_attempt = Attempt.objects.aggregate(id=Max("id"))["id"] or 0
    nodes, site_key = list(Node.objects.all()), Site.objects.get().key
    notes += [note for node in nodes if node.local for note in _settle(node, header)]
    memories = restore_query.ask(_as_they_were(header), site_key, last_attempt)
    _leap(header.made_at, last_attempt, list(memories.values()))
    if led := [node.name for node, memory in memories.items() if memory.is_led]:
        notes.append(
            f"The site is still running elsewhere, with {hostlist.fold(led)}. "
            "Stop it for good before you start this one."
        )
    return notes + _hold_what_may_have_run(memories, header.made_at)


def for_rehearsal(header: Header) -> list[str]:
    """A site of its own, which cannot reach the real one's nodes, and starts no job."""
    notes = _tidy(header)
    Site.objects.update(key=random_key(), fence="")
    Node.objects.update(drained=True, comment="This site is a rehearsal", host_key="", spool="")
    Mail.objects.update(due_at=None)
    return [*notes, "This is a rehearsal: its nodes are drained, and it lacks the site's SSH key."]


def _tidy(header: Header) -> list[str]:
    Inbox.objects.all().delete()  # A signal would be sent twice.
    for links in LINKS:  # One may have been used since.
        links.objects.all().delete()
    SchedulerState.objects.update(listening_at=None)
    Node.objects.update(connected=False)
    # A node that does not know an attempt may have run it and forgotten: it is never sent again.
    for pk, placement in list(Attempt.objects.filter(ended_at=None).values_list("pk", "placement")):
        unknown = [{**part, "incarnation": ""} for part in placement]
        Attempt.objects.filter(pk=pk).update(placement=unknown)
    advice = f"The site counted its days in {header.time_zone}: set FAIRWAY_TIME_ZONE to that."
    return [advice] * (header.time_zone != settings.TIME_ZONE)


# Nodes that are reached without SSH


def _old_spool(node: Node, header: Header) -> Path:
    return Path(node.spool or f"{header.home}/spool/{node.pk}")


def _is_ours(spool: Path) -> bool:
    return os.path.isdir(spool) and spool.stat().st_uid == os.getuid()


def _settle(node: Node, header: Header) -> list[str]:
    row, spool = Node.objects.filter(pk=node.pk), _old_spool(node, header)
    if os.getuid() != 0 and (node.facts.get("root") or settings.IS_DEPLOYED):
        audit.update(row, drained=True, comment="It is reached without SSH, and so without root")
        return [
            f"The node {node} is drained: it is reached without SSH, and so could run only this "
            "account's jobs. Give it an SSH login, or remove it."
        ]
    if node.spool or Path(header.home) == home.HOME or not _is_ours(spool):
        return []
    if not any(spool.glob("attempts/*")) or is_led(str(spool)):
        return []
    audit.update(row, spool=str(spool))
    return [
        f"The node {node} keeps its spool, {spool}, which has jobs. "
        "Once they have ended, empty its Spool in the admin, and the old home may go."
    ]


def _as_they_were(header: Header) -> list[Node]:
    """What a local node remembers is in the home that the site had."""
    nodes = list(Node.objects.exclude(cpus=0))
    for node in nodes:
        if node.local and _is_ours(spool := _old_spool(node, header)):
            node.spool = str(spool)
    return nodes


# Numbers


def _leap(
    made_at: datetime, last_attempt: int, memories: list[restore_query.AttemptHistory]
) -> None:
    """Past all that may have been given since, by this site or by another restored before it.

    The clock sees to that whichever nodes are away, and the nodes whatever the clock says.
    """
    scheduler_state, microseconds = SchedulerState.objects.get(), time.time_ns() // 1000
    # Each attempt is made in some epoch, and far fewer than a million are made in a second.
    seen = max([scheduler_state.epoch, last_attempt, *(memory.highest for memory in memories)])
    SchedulerState.objects.update(epoch=(mark := max(microseconds, seen + RESTORE_ID_GAP)))
    databases.current().set_last_id(Attempt, mark)
    seconds = max((timezone.now() - made_at).total_seconds(), 0)
    by_clock = scheduler_state.next_number + int(NUMBERS_A_SECOND * seconds)
    number = max([by_clock, *(memory.job_number for memory in memories)])
    SchedulerState.objects.update(next_number=number + SPARE_NUMBERS)


# Jobs that are not rerunnable


def _hold_what_may_have_run(
    memories: dict[Node, restore_query.AttemptHistory], made_at: datetime
) -> list[str]:
    ran = defaultdict[int, list[int]](list)
    for memory in memories.values():
        for job_id, index in memory.started:
            ran[job_id] += [] if index is None else [index]
    doubts = {node.name: memory.doubt for node, memory in memories.items() if memory.doubt}
    jobs = lookup.unfinished().filter(tasks__state__in=_MAY_START).distinct().order_by("id")
    owners = {
        job.id: job.owner_id
        for job in jobs.only("owner", "spec_json").iterator()
        if (doubts or job.id in ran) and not (job.shape.rerunnable or job.shape.interactive)
    }
    when = f"{timezone.localtime(made_at):%Y-%m-%d %H:%M %Z}"
    since = f"after the backup of {when}, from which the site was restored"
    # While there are doubts, all of an array is held, whichever of its tasks are known to have run.
    certain = {pk for pk in owners if pk in ran and not (doubts and ran[pk])}
    known = [lookup.Selection(pk, IndexSet.of(*ran[pk]) or None) for pk in sorted(certain)]
    others = [lookup.Selection(pk) for pk in owners if pk not in certain]
    notes, held = [], set[int]()
    for selections, verb in ((known, "was"), (others, "may have been")):
        if ids := _hold(selections, f"Held, since it {verb} started {since}"):
            _tell_owners(
                {pk: owners[pk] for pk in ids},
                f"Each of these jobs {verb} started {since}. It is not rerunnable, so it is held.",
            )
            held.update(ids)
            notes.append(f"Held, as not rerunnable; each {verb} started since: {_listed(ids)}.")
    for why in dict.fromkeys(doubts.values() if held else ()):
        names = hostlist.fold(name for name in doubts if doubts[name] == why)
        notes.append(f"What {names} ran is not known: {why}.")
    return notes


def _hold(selections: list[lookup.Selection], why: str) -> list[int]:
    """Returns the jobs that had something to hold. It is their owners' hold, to release."""

    def run(changes: JobChangeSet, task: Task) -> None:
        is_free = task.state in WAITING and not task.blocked
        control.hold().run(changes, task)
        changes.add_event(task, "restored", why)
        if is_free:
            changes.transition(task, State.HELD, "restored", why)

    action, ids = control.Action(_MAY_START, run, ""), []
    for start in range(0, len(selections), _JOBS_AT_ONCE):
        results = control.perform(action, selections[start : start + _JOBS_AT_ONCE], Actor())
        ids += [result.job.id for result in results if result.changes]
    return ids


def _listed(ids: list[int]) -> str:
    more = len(ids) - _JOBS_NAMED
    return ", ".join(map(str, ids[:_JOBS_NAMED])) + f" and {more:,} more" * (more > 0)


def _tell_owners(owners: dict[int, int], why: str) -> None:
    own = defaultdict[int, list[int]](list)
    for job_id, owner in owners.items():
        own[owner].append(job_id)
    for user in User.objects.filter(pk__in=own).select_related("profile"):
        subject = f"Fairway was restored, and holds {units.counted(len(own[user.pk]), 'job')}"
        advice = "Look at its output, then release it or cancel it."
        for letter in people.letters([user], subject, why, _listed(own[user.pk]), advice):
            letter.due_at = timezone.now()
            letter.save()
