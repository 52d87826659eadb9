"""Replays that admins ask for. One runs at a time, in a process of its own, within bounds.

The process beats while it lives. So however it ends, even with its host, it is seen to have failed.
"""

import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

from django import db
from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.db.locking import scheduler_lock
from scheduling.models import Replay
from scheduling.simulation import changes, comparison
from scheduling.simulation.changes import Change

log = logging.getLogger(__name__)
MAX_SECONDS, MAX_BYTES = 1200, 4 * 1024**3
BEAT_SECONDS, SILENT_SECONDS = 3, 60
KEPT = 100
_PROGRAM = "import django; django.setup(); from {} import work; work({})"


def listed() -> QuerySet[Replay]:
    silent = timezone.now() - timedelta(seconds=SILENT_SECONDS)
    if (dead := Replay.objects.filter(state="running", beat_at__lt=silent)).exists():
        dead.update(state="failed", error="Its process has gone, perhaps in a restart.")
    return Replay.objects.order_by("-pk")


def _running(pk: int) -> QuerySet[Replay]:
    return Replay.objects.filter(pk=pk, state="running")


def changes_of(replay: Replay) -> list[Change]:
    return [Change(**change) for change in replay.changes]


def start(wanted: Iterable[Change], user: User) -> Replay:
    if not (made := changes.checked(wanted)):
        raise RequestError(ErrorCode.VALUE, "nothing differs from the present settings")
    old = list(listed().values_list("pk", flat=True)[KEPT:])
    try:
        with transaction.atomic():
            replay = Replay.objects.create(
                author=user.username, changes=[c._asdict() for c in made]
            )
    except db.IntegrityError:
        raise RequestError(
            ErrorCode.STATE, "another replay is running; wait for it or stop it"
        ) from None
    Replay.objects.filter(pk__in=old).delete()
    transaction.on_commit(threading.Thread(target=_watch, args=[replay.pk], daemon=True).start)
    return replay


def stop(replay: Replay) -> None:
    """Its process ends at the next beat."""
    if not _running(replay.pk).update(state="stopped"):
        raise RequestError(ErrorCode.STATE, "the replay is not running")


def save(replay: Replay) -> list[str]:
    """Returns any warnings."""
    with scheduler_lock():
        unsaved = Replay.objects.filter(pk=replay.pk, state="done", saved_at=None)
        if not unsaved.update(saved_at=timezone.now()):
            raise RequestError(
                ErrorCode.STATE, "the replay is not done, or its changes are saved already"
            )
        return changes.save(changes_of(replay))


def _watch(pk: int) -> None:
    command = [sys.executable, "-c", _PROGRAM.format(__name__, pk)]
    # As this process found its modules, and never from a directory that users may write.
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    environment = os.environ | {"PYTHONPATH": paths, "FAIRWAY_HOME": str(settings.FAIRWAY_HOME)}
    try:
        status = subprocess.call(
            command, stdin=subprocess.DEVNULL, env=environment | {"PYTHONSAFEPATH": "1"}
        )
        why = f"Its process ended with status {status}; see the log."
        if status == -signal.SIGALRM:
            why = f"It took more than {MAX_SECONDS // 60} minutes. fairway simulate has no limit."
        elif status < 0:
            why = f"Its process was killed by signal {-status}."
    except OSError as error:
        why = f"Its process could not start: {error.strerror}."
    _running(pk).update(state="failed", error=why)
    db.connections.close_all()


def work(pk: int) -> None:
    """All that the replay's own process does."""
    from scheduling.core.processes import die_with_parent

    die_with_parent()
    signal.alarm(MAX_SECONDS)
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    progress = [0]

    def beat() -> None:
        while True:
            try:
                if not _running(pk).update(beat_at=timezone.now(), percent=progress[0]):
                    os._exit(0)
            except db.Error:
                db.connections.close_all()
            time.sleep(BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()
    os.nice(5)  # On Linux only this thread, so a busy machine does not silence the beat.
    carry_out(pk, progress)


def carry_out(pk: int, progress: list[int]) -> None:
    def tell(percent: int) -> None:
        progress[0] = percent

    try:
        changed = changes.setting_with(changes_of(Replay.objects.get(pk=pk)))
        result = comparison.compare(changes.setting_with([]), changed, tell)
    except RequestError as refusal:
        why = f"The settings changed meanwhile: {refusal}."
    except MemoryError:
        why = f"It needed more than {MAX_BYTES // 1024**3} GB of memory."
    except Exception:
        log.exception("replay %d failed", pk)
        why = "It met a fault in Fairway; see the log."
    else:
        _running(pk).update(state="done", percent=100, result=result)
        return
    _running(pk).update(state="failed", error=why)
