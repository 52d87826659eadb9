"""The shepherd: the process that runs one attempt on one node, and records the result.

It needs neither the daemon nor a link. It enforces the walltime itself, and by the time that it
records the end, every process is dead and the cgroups and TMPDIR are gone.

    set up -> prepare -> ready -> go -> run -> stage out -> epilog -> end

To set up, it looks the account up and creates TMPDIR: see setup_lock.py. To prepare, it creates the
cgroup, waits for a large payload, runs the prolog, stops any predecessors, and stages files in. Any
time that the job's owner could prolong counts as walltime. Only its children touch the owner's
paths, so it reads its messages whatever they are stuck on.

Only a job on several nodes waits for `go`, and only its first node runs the script.

This file has the sequence, and startup.py and teardown.py have the steps. supervisor.py has the
event loop that runs while a step waits.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable

from ..confinement import JobCgroup
from ..host import disk_space
from ..launch import job_process, scratch
from ..launch.errors import LaunchError, LaunchStep
from ..state.spool import Spool
from ..util import accounts
from . import fencing, setup_lock, shepherd_pool
from .shepherd_base import EndedEarlyError, NodeFaultError
from .startup import StartUp
from .supervisor import adopt_orphans
from .teardown import Teardown


def serve(
    spool: Spool,
    job_cgroup_for: Callable[[int], JobCgroup],
    first: shepherd_pool.Assignment,
    offer_fd: int,
) -> None:
    """Run one attempt after another, until one leaves a process or a descriptor behind.

    Between attempts, this process waits as an idle shepherd: see shepherd_pool.py.
    """
    child_ended = adopt_orphans()
    offer_sender = socket.socket(fileno=offer_fd)
    idle_descriptors = _count_descriptors() - 1  # Without the attempt's control FIFO.
    assignment: shepherd_pool.Assignment | None = first
    while assignment:
        request, claim, control_fifo = assignment
        job_cgroup = job_cgroup_for(request["attempt"])
        Shepherd(spool, request, claim, job_cgroup, control_fifo, child_ended).run()
        if _has_children() or _count_descriptors() != idle_descriptors:
            return
        assignment = shepherd_pool.wait_for_assignment(offer_sender)


def _count_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


class Shepherd(StartUp, Teardown):
    """Takes one attempt through its steps, from preparation to clean-up."""

    def run(self) -> None:
        """Run the attempt, and record its result in the spool."""
        # Descriptors of the removed directories. Closing them waits for the disk, so it is done
        # after the end has been reported.
        self.removed_directories: list[int] = []
        self.has_stuck_processes = False
        try:
            self._set_up()
        except accounts.AccountError as error:
            lacks = "account" if isinstance(error, accounts.MissingAccountError) else ""
            self.result.update(cause="launch", message=str(error), lacks=lacks)
            is_ours = setup_lock.acquire(self.control_fifo)
        else:
            if is_ours := setup_lock.acquire(self.control_fifo):
                self._run_job()
                self._clean_up()
            else:
                scratch.remove(self.claim["tmpdir"], self.claim["jobdir"], self.launcher.account)
        if is_ours:
            self.spool.record_end(self.result)
        os.close(self.control_fifo)  # This makes the daemon report the end.
        self.spool.sync(self.request["attempt"])
        for directory in self.removed_directories:
            os.close(directory)
        if self.has_stuck_processes:
            self.job_cgroup.kill()
            self.job_cgroup.remove()

    def _set_up(self) -> None:
        """Look the account up, and create the job's directories. `_prepare` reports a fault."""
        claim = self.claim
        account, warning = accounts.for_job(self.request)
        node_values = {name: claim[name] for name in ("tmpdir", "jobdir", "bin", "gpus")}
        node_values["cuda_devices"] = claim["cuda_devices"]
        node_values["gpu_numbers"] = ",".join(map(str, claim["gpu_numbers"]))
        self.launcher = job_process.Launcher(self.request, account, self.job_cgroup, node_values)
        self.launcher.warning = warning
        self.launcher.mark = claim["mark"]
        try:
            with LaunchStep(f"make {claim['tmpdir']}", NodeFaultError):
                is_shared = self.request["nodes"] > 1
                directories = (claim["tmpdir"], claim["jobdir"])
                scratch.make(*directories, account, is_shared, self._has_private_tmp())
                self.launcher.write_files()
        except NodeFaultError as error:
            claim.setdefault("fault", str(error))
        self.set_up_at = time.monotonic()

    def _run_job(self) -> None:
        """Prepare, start and supervise the job, then kill what is left and remove its cgroup."""
        request = self.request
        if request.get("stop_token") and request["shared_files"]:
            self.stop_watcher = fencing.StopFileWatcher(
                self.spool.path, request, self.launcher.account, self.control_fifo
            )
        try:
            self._prepare()
            self._start_job()
        except LaunchError as error:
            self.result.update(error.facts, cause=self.result["cause"] or "launch")
        except NodeFaultError as error:
            disk_problem = disk_space.drain_reason(self.spool.path, self.request["scratch"])
            self.result.update(cause="node", message=str(error), drain=disk_problem or str(error))
        except EndedEarlyError:
            pass
        else:
            self._supervise()
        if self.session_listener:
            self.session_listener.close()
            self.session_listener = None
            self._kill_and_measure()
        if self.launcher.private_tmp:
            self.launcher.private_tmp.close()
        if stop_watcher := self.stop_watcher:
            self.stop_watcher = None
            stop_watcher.close()
            if stop_watcher.has_stop_file:
                self._write_as(self.launcher.account, stop_watcher.confirm_stop)
        if self.checkpoints:
            self._close_checkpoints(self.checkpoints)
        if not self.has_stuck_processes:
            self.job_cgroup.remove()
