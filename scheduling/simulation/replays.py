"""Runs the replays that admins request on the what-if page, and saves their changes.

One replay runs at a time, in a process of its own, with limits on time and memory. That process
writes a heartbeat, so the replay is seen to have failed however it dies, even along with its host.
"""

import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta

from django import db
from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.processes import die_with_parent
from scheduling.db.locking import scheduler_lock
from scheduling.models import Replay
from scheduling.simulation import changes, comparison
from scheduling.simulation.changes import Change

log = logging.getLogger(__name__)
MAX_SECONDS = 1200
MAX_BYTES = 4 * 1024**3
HEARTBEAT_SECONDS = 3
SILENT_SECONDS = 60  # A running replay with no heartbeat for this long has failed.
MAX_KEPT = 100  # Older replays are deleted when a new one starts.
_PROGRAM = "import django; django.setup(); from {module} import process_main; process_main({id})"


def list_replays() -> QuerySet[Replay]:
    """Return the replays, newest first, after marking any whose heartbeat has stopped as failed."""
    cutoff = timezone.now() - timedelta(seconds=SILENT_SECONDS)
    silent = Replay.objects.filter(state="running", beat_at__lt=cutoff)
    if silent.exists():
        silent.update(state="failed", error="Its process has gone, perhaps in a restart.")
    return Replay.objects.order_by("-pk")


def proposed_changes(replay: Replay) -> list[Change]:
    """Return the changes to the settings that a replay tries."""
    return [Change(**change) for change in replay.changes]


def start(proposed: Iterable[Change], user: User) -> Replay:
    """Validate the changes and create a replay. Its process starts when the transaction commits."""
    validated = changes.validate(proposed)
    if not validated:
        raise RequestError(ErrorCode.VALUE, "nothing differs from the present settings")
    expired_ids = list(list_replays().values_list("pk", flat=True)[MAX_KEPT:])
    stored_changes = [change._asdict() for change in validated]
    try:
        with transaction.atomic():
            replay = Replay.objects.create(author=user.username, changes=stored_changes)
    except db.IntegrityError:  # A constraint allows only one running replay.
        message = "another replay is running; wait for it or stop it"
        raise RequestError(ErrorCode.STATE, message) from None
    Replay.objects.filter(pk__in=expired_ids).delete()
    supervisor = threading.Thread(target=_supervise_process, args=[replay.pk], daemon=True)
    transaction.on_commit(supervisor.start)
    return replay


def stop(replay: Replay) -> None:
    """Mark a replay as stopped. Its process ends at its next heartbeat."""
    if not _update_if_running(replay.pk, state="stopped"):
        raise RequestError(ErrorCode.STATE, "the replay is not running")


def save(replay: Replay) -> list[str]:
    """Make a finished replay's changes to the site's real settings, and return any warnings."""
    with scheduler_lock():
        unsaved = Replay.objects.filter(pk=replay.pk, state="done", saved_at=None)
        if not unsaved.update(saved_at=timezone.now()):
            message = "the replay is not done, or its changes are saved already"
            raise RequestError(ErrorCode.STATE, message)
        return changes.save(proposed_changes(replay))


def _update_if_running(replay_id: int, **values: object) -> bool:
    """Update a replay unless it has ended, and return whether it was still running."""
    return bool(Replay.objects.filter(pk=replay_id, state="running").update(**values))


def _supervise_process(replay_id: int) -> None:
    """Run a replay's process, and record a failure if it ends without having stored an outcome."""
    command = [sys.executable, "-c", _PROGRAM.format(module=__name__, id=replay_id)]
    # It finds its modules where this process did, and never in a directory that users may write.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "PYTHONSAFEPATH": "1",
        "FAIRWAY_HOME": str(settings.FAIRWAY_HOME),
    }
    try:
        status = subprocess.call(command, stdin=subprocess.DEVNULL, env=environment)
        failure = _describe_exit(status)
    except OSError as error:
        failure = f"Its process could not start: {error.strerror}."
    _update_if_running(replay_id, state="failed", error=failure)
    db.connections.close_all()


def _describe_exit(status: int) -> str:
    if status == -signal.SIGALRM:
        return f"It took more than {MAX_SECONDS // 60} minutes. fairway simulate has no limit."
    if status < 0:
        return f"Its process was killed by signal {-status}."
    return f"Its process ended with status {status}; see the log."


# The replay's own process


class _Heartbeat(threading.Thread):
    """Saves a replay's progress at intervals, and ends the process if the replay is stopped."""

    def __init__(self, replay_id: int) -> None:
        super().__init__(daemon=True)
        self._replay_id = replay_id
        self._percent = 0

    def set_progress(self, percent: int) -> None:
        self._percent = percent

    def run(self) -> None:
        while True:
            try:
                now = timezone.now()
                if not _update_if_running(self._replay_id, beat_at=now, percent=self._percent):
                    os._exit(0)
            except db.Error:
                db.connections.close_all()
            time.sleep(HEARTBEAT_SECONDS)


def process_main(replay_id: int) -> None:
    """Limit this process's time and memory, start its heartbeat, and run the replay."""
    die_with_parent()
    signal.alarm(MAX_SECONDS)
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    heartbeat = _Heartbeat(replay_id)
    heartbeat.start()
    os.nice(5)  # On Linux this affects only this thread, so the heartbeat keeps its priority.
    run_replay(replay_id, heartbeat.set_progress)


def run_replay(replay_id: int, on_progress: Callable[[int], None] = lambda percent: None) -> None:
    """Run a replay's two simulations in this process, and store the result or the failure."""
    try:
        changed = changes.apply_in_memory(proposed_changes(Replay.objects.get(pk=replay_id)))
        present = changes.apply_in_memory([])
        result = comparison.compare(present, changed, on_progress)
    except RequestError as error:
        failure = f"The settings changed meanwhile: {error}."
    except MemoryError:
        failure = f"It needed more than {MAX_BYTES // 1024**3} GB of memory."
    except Exception:
        log.exception("replay %d failed", replay_id)
        failure = "It met a fault in Fairway; see the log."
    else:
        _update_if_running(replay_id, state="done", percent=100, result=result)
        return
    _update_if_running(replay_id, state="failed", error=failure)
