"""Transparent checkpoints: CRIU saves the job's processes without the job's cooperation.

CRIU runs as root and trusts its images, yet they are stored where the user can write. So the images
are signed (archive.py), may hold only what is known to be safe (images.py), and never make root
open a path of the user's (restoring.py).
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
from collections.abc import Callable

from ...launch import hooks
from ...launch.errors import LaunchError, LaunchStep
from ...launch.job_process import Launcher
from ...protocol import Checkpointing, Message
from . import dumping, restoring, tools
from .archive import CheckpointArchive

CHECK_SECONDS = 20
# The worker's exit codes for the two errors in tools.py.
_REFUSED = 1
_NODE_UNABLE = 2


def is_usable() -> bool:
    """Return whether CRIU works on this node. This takes up to a second, so call it once."""
    if os.getuid() != 0:
        return False
    criu = tools.find("criu")
    if not criu or not tools.find("tar"):
        return False
    check = hooks.Subprocess(lambda: os.execve(criu, [criu, "check"], {"PATH": hooks.SCRIPT_PATH}))
    status = check.wait(CHECK_SECONDS)
    check.output()
    return status == 0


class Criu:
    """Starts the dumps and the restore of one attempt, and collects their outcomes.

    Each runs in a worker process, one at a time, with `work_dir` as its private directory.
    """

    def __init__(self, settings: Checkpointing, launcher: Launcher, work_dir: str) -> None:
        self.settings = settings
        self.launcher = launcher
        self.work_dir = work_dir
        self.worker: hooks.Subprocess | None = None
        self.script_pid = 0
        self.init_pid = 0  # The init of the job's pid namespace, which only a restored job has.
        # The paths of the job's directories and output files as the job's processes know them,
        # which are those of its first attempt.
        self.original_paths = {place: launcher.node_values[place] for place in dumping.DIRECTORIES}
        self.streams: dict[str, str] = {}
        self._mount_points: list[str] = []

    def start_dump(self, draft: str) -> str:
        """Start saving the job into the directory `draft`. Returns why it cannot, or ""."""
        if not self.script_pid:
            return "the job has not begun"
        if self.worker:
            return "the one before it is still being taken"
        launcher = self.launcher
        facts = {
            "names": self.original_paths,
            "streams": self.streams,
            "keeps_output": launcher.keeps_output,
            "harvested": launcher.request["harvested"],
        }
        archive = self._archive_at(draft)

        def dump() -> None:
            dumping.dump(launcher, archive, self.work_dir, self.script_pid, self.init_pid, facts)

        try:
            self._start(dump)
        except OSError as error:
            return f"cannot start a process: {error.strerror}"
        return ""

    def end_dump(self, status: int | None) -> str:
        """Collect the worker of a dump. Returns how the dump failed, or ""."""
        _, problem = self._collect_worker(status)
        return problem

    def start_restore(self, checkpoint: str) -> hooks.Subprocess:
        archive = self._archive_at(checkpoint)
        with LaunchStep("start a process"):
            return self._start(lambda: restoring.restore(self.launcher, archive, self.work_dir))

    def end_restore(self, status: int | None) -> str:
        """Collect the worker of a restore. Returns why the checkpoint is unusable, or "".

        Raises LaunchError if the restore may succeed on another node.
        """
        printed, problem = self._collect_worker(status)
        self._mount_points = [*printed.get("names", {}).values()]
        if problem:
            if status is None or os.waitstatus_to_exitcode(status) != _REFUSED:
                raise LaunchError(f"its checkpoint cannot be restored on this node: {problem}")
            return problem
        self.script_pid = printed["script"]
        self.init_pid = printed["init"]
        self.original_paths = printed["names"]
        self.streams = printed["streams"]
        self.launcher.keeps_output = printed["keeps_output"]
        if printed["keeps_output"]:
            self.launcher.node_values["workdir"] = self.launcher.node_values["tmpdir"]
        return ""

    def outputs(self) -> dict[str, str]:
        """Return the paths of the job's stdout and stderr, in this attempt's directories."""
        old = f"{self.original_paths['jobdir']}/"
        new = f"{self.launcher.node_values['jobdir']}/"
        return {
            stream: new + path[len(old) :] if path.startswith(old) else path
            for stream, path in self.streams.items()
        }

    def close(self) -> None:
        if self.worker:
            self.worker.kill()
            self._collect_worker(None)
        for path in self._mount_points:
            with contextlib.suppress(OSError):
                os.rmdir(path)

    def _archive_at(self, path: str) -> CheckpointArchive:
        return CheckpointArchive(path, self.launcher.account, self.settings["key"])

    def _start(self, task: Callable[[], None]) -> hooks.Subprocess:
        def run_task() -> None:
            signal.signal(signal.SIGPIPE, signal.SIG_IGN)
            signal.alarm(self.settings["time_limit_seconds"])
            try:
                os.mkdir(self.work_dir, 0o700)
                task()
            except (tools.RefusedError, tools.NodeUnableError, OSError) as error:
                os.write(2, os.fsencode(str(error)))
                os._exit(_REFUSED if isinstance(error, tools.RefusedError) else _NODE_UNABLE)
            os._exit(0)

        self.worker = hooks.Subprocess(run_task)
        return self.worker

    def _collect_worker(self, status: int | None) -> tuple[Message, str]:
        """Clean up after the worker. Returns what it printed, and how it failed or ""."""
        assert self.worker
        output = self.worker.output(1 << 16)
        self.worker = None
        shutil.rmtree(self.work_dir, ignore_errors=True)
        printed: Message = {}
        for line in output.stdout.splitlines():
            printed.update(json.loads(line))
        if status is None or os.waitstatus_to_exitcode(status) == -signal.SIGALRM:
            return printed, f"it was not done within {self.settings['time_limit_seconds']} s"
        if status == 0:
            return printed, ""
        return printed, " ".join(output.stderr.split())[:500] or "its process was killed"
