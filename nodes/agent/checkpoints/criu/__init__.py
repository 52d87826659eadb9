"""Transparent checkpoints: CRIU saves the job's processes, and the job knows nothing of it.

CRIU runs as root and believes its images, yet they are kept where the user can write. So they are
sealed (`parcel`), hold only what is safe (`images`), and lead root to no path (`restoring`).
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
from collections.abc import Callable

from ...launch import hooks
from ...launch.job_process import Launcher, LaunchError, doing
from ...protocol import Checkpointing, Message
from . import dumping, restoring, tools
from .archive import CheckpointArchive

CHECK_SECONDS = 20
_REFUSED, _OBSTACLE = 1, 2


def is_usable() -> bool:
    """It takes up to a second, so ask once."""
    if os.getuid() != 0 or not (criu := tools.find("criu")) or not tools.find("tar"):
        return False
    check = hooks.Subprocess(lambda: os.execve(criu, [criu, "check"], {"PATH": hooks.SCRIPT_PATH}))
    status = check.wait(CHECK_SECONDS)
    check.output()
    return status == 0


class Criu:
    """The shepherd's side. The work is done by a child, one at a time, in the directory `work`."""

    def __init__(self, rules: Checkpointing, launcher: Launcher, work: str) -> None:
        self.rules, self.launcher, self.work = rules, launcher, work
        self.worker: hooks.Subprocess | None = None
        self.script = self.init = 0
        # The names that the job knows its directories and output by: those of its first attempt.
        self.names = {place: launcher.places[place] for place in dumping.DIRECTORIES}
        self.streams: dict[str, str] = {}
        self._mount_points: list[str] = []

    def start_dump(self, draft: str) -> str:
        """Returns why it cannot."""
        if not self.script:
            return "the job has not begun"
        if self.worker:
            return "the one before it is still being taken"
        launcher = self.launcher
        facts = {"names": self.names, "streams": self.streams}
        kept = {"keeps_output": launcher.keeps_output, "harvested": launcher.order["harvested"]}
        parcel, pids = self._parcel(draft), (self.script, self.init)
        try:
            self._start(lambda: dumping.dump(launcher, parcel, self.work, *pids, {**facts, **kept}))
        except OSError as error:
            return f"cannot start a process: {error.strerror}"
        return ""

    def end_dump(self, status: int | None) -> str:
        """Returns how it failed."""
        return self._outcome(status)[1]

    def start_restore(self, checkpoint: str) -> hooks.Subprocess:
        parcel = self._parcel(checkpoint)
        with doing("start a process"):
            return self._start(lambda: restoring.restore(self.launcher, parcel, self.work))

    def end_restore(self, status: int | None) -> str:
        """Returns why the checkpoint is of no use. If only this node is at fault, it raises."""
        said, problem = self._outcome(status)
        self._mount_points = [*said.get("names", {}).values()]
        if problem:
            if status is None or os.waitstatus_to_exitcode(status) != _REFUSED:
                raise LaunchError(f"its checkpoint cannot be restored on this node: {problem}")
            return problem
        self.script, self.init = said["script"], said["init"]
        self.names, self.streams = said["names"], said["streams"]
        self.launcher.keeps_output = said["keeps_output"]
        if said["keeps_output"]:
            self.launcher.places["workdir"] = self.launcher.places["tmpdir"]
        return ""

    def outputs(self) -> dict[str, str]:
        """Where the job's streams are, by this attempt's names."""
        old, new = f"{self.names['jobdir']}/", f"{self.launcher.places['jobdir']}/"
        return {
            stream: new + path[len(old) :] if path.startswith(old) else path
            for stream, path in self.streams.items()
        }

    def close(self) -> None:
        if self.worker:
            self.worker.kill()
            self._outcome(None)
        for path in self._mount_points:
            with contextlib.suppress(OSError):
                os.rmdir(path)

    def _parcel(self, path: str) -> CheckpointArchive:
        return CheckpointArchive(path, self.launcher.account, self.rules["key"])

    def _start(self, task: Callable[[], None]) -> hooks.Subprocess:
        def work() -> None:
            os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            signal.signal(signal.SIGPIPE, signal.SIG_IGN)
            signal.alarm(self.rules["time_limit_seconds"])
            try:
                os.mkdir(self.work, 0o700)
                task()
            except (tools.RefusedError, tools.ObstacleError, OSError) as error:
                os.write(2, os.fsencode(str(error)))
                os._exit(_REFUSED if isinstance(error, tools.RefusedError) else _OBSTACLE)
            os._exit(0)

        self.worker = hooks.Subprocess(work)
        return self.worker

    def _outcome(self, status: int | None) -> tuple[Message, str]:
        assert self.worker
        (lines, error), self.worker = self.worker.output(1 << 16), None
        shutil.rmtree(self.work, ignore_errors=True)
        said = {name: v for line in lines.splitlines() for name, v in json.loads(line).items()}
        if status is None or os.waitstatus_to_exitcode(status) == -signal.SIGALRM:
            return said, f"it was not done within {self.rules['time_limit_seconds']} s"
        return said, (" ".join(error.split())[:500] or "its process was killed") if status else ""
