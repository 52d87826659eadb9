"""The node's daemon, which serves the leader's link and gives each attempt to a shepherd.

The daemon never blocks and never touches a user's paths, so its heartbeat shows that it is healthy.
All of its state is in the spool, so a new daemon can take over at any moment.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import cast

from .. import confinement
from ..checkpoints import criu
from ..host import disk_space, facts, mig
from ..job import fencing, setup_lock, shepherd
from ..job.failed_stageout import Sweeper
from ..job.shepherd_pool import Assignment, ShepherdPool
from ..launch import hooks, rlimits
from ..protocol import (
    CHECK_DISK_SPACE,
    DISK_SPACE_OK,
    RESTORE_ID_GAP,
    SILENCE_SECONDS,
    TUNNEL_REQUEST,
    VERSION,
    LaunchRequest,
    LineReader,
    Message,
)
from ..ssh_access.rules import SshRules
from ..state import attempt_history
from ..state.payloads import PayloadStore
from ..state.spool import FORMAT, WAKEUP_SOCKET, Spool, short_path
from ..util import descriptors
from .controller_connections import FLUSH_SECONDS, ControllerConnections, Link
from .orphan_cleanup import clean_up_orphan
from .resource_allocator import CpuGpuAllocator
from .shepherd_channel import ShepherdChannel
from .step_reports import StepReports
from .workstation_activity import POLL_SECONDS, WorkstationActivity

IDLE_SECONDS = 60  # The daemon exits after this long with no link and no attempt.
TUNNEL_REQUEST_SECONDS = 0.2  # The shortest time between two tunnel requests.


class Daemon(ControllerConnections):
    """The daemon's single-threaded event loop, and its handlers for messages and attempts."""

    def __init__(self, spool: Spool, listener: socket.socket, build: str) -> None:
        super().__init__(listener, build)
        self.spool = spool
        self.identity = spool.identity()
        self.identity_is_saved = False
        self.cgroup_backend = confinement.detect_backend(self._cgroup_name("probe"))
        self.has_criu = self.cgroup_backend.kind != "none" and criu.is_usable()
        self.boot = facts.boot_id()
        self.incarnation = f"{self.boot}/{self.identity['id']}"
        self.known_attempts: set[int] = set()
        # Attempts whose files are deleted once the messages at hand have been handled.
        self.forgotten_attempts: set[int] = set()
        self.shepherds: dict[int, ShepherdChannel] = {}  # By attempt, for those that are running.
        self.backlogged: set[int] = set()  # The attempts whose channels have unsent messages.
        self.setup_deadlines = setup_lock.Deadlines()
        self.payloads = PayloadStore(spool.path)
        self.step_reports = StepReports(spool)
        self.shepherd_pool = ShepherdPool()
        self.allocator = CpuGpuAllocator(self.cgroup_backend.denies_devices)
        self.reported_instances: tuple[mig.Instance, ...] = ()
        self.has_outdated_facts = False
        self.sweeper = Sweeper(spool.path, self._run_in_child)
        self.ssh_rules = SshRules(spool.path, build)
        self.workstation: WorkstationActivity | None = None  # Set only on a workstation.
        with contextlib.suppress(FileExistsError):
            os.mkfifo(spool.report_fifo, 0o600)
        self.report_fifo = os.open(spool.report_fifo, os.O_RDWR | os.O_NONBLOCK)
        self.report_reader = LineReader()
        self.wakeup_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.tunnel_requested_at = 0.0
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{spool.path}/{WAKEUP_SOCKET}")
        with short_path(f"{spool.path}/{WAKEUP_SOCKET}") as address:
            self.wakeup_socket.bind(address)
            os.chmod(address, 0o666)

    def _install_commands(self) -> None:
        """Install qsub and the other commands in the spool, once for each build.

        A child does the work, so that the imports do not stay in the daemon's memory.
        """
        mark = f"{self.spool.path}/code/{self.build}.installed"
        if os.path.exists(mark):
            return
        if (child := os.fork()) == 0:
            try:
                importlib.import_module("fairway_client.installer").on_node(self.spool.path)
                self.spool.remove_builds_before(self.build)
                os.close(os.open(mark, os.O_CREAT, 0o600))
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(0)
        os.waitpid(child, 0)

    def run(self) -> None:
        """Serve until this daemon is replaced, has been idle too long, or has lost its spool."""
        self._install_commands()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.getgrouplist("root", 0)  # Loads the name service's libraries once, for every shepherd.
        # This keeps a shepherd's garbage collector from copying the daemon's pages.
        gc.freeze()
        self._watch(self.listener.fileno(), select.POLLIN, self._accept)
        self._watch(self.report_fifo, select.POLLIN, self._forward_reports)
        self._watch(self.wakeup_socket.fileno(), select.POLLIN, self._request_tunnel)
        pool = self.shepherd_pool
        self._watch(pool.offer_receiver.fileno(), select.POLLIN, pool.accept_offer)
        for attempt in self.spool.attempts():
            self.known_attempts.add(attempt)
            self._adopt(attempt, self.spool.read(attempt).get("claim", {}))
        self.payloads.remove_unused()
        busy_at = time.monotonic()
        while not self.replaced and time.monotonic() - busy_at < IDLE_SECONDS:
            events = self.poll.poll(1000 * self._poll_timeout_seconds())
            ready = [(descriptor, self.handlers[descriptor]) for descriptor, _ in events]
            for descriptor, handler in ready:
                # An earlier handler may have closed this descriptor, or reused its number.
                if self.handlers.get(descriptor) is handler:
                    handler()
            if self.workstation and time.monotonic() - self.workstation.polled_at >= POLL_SECONDS:
                if self.workstation.poll():
                    self._send_owner_state()
            self._flush_backlogged()
            for attempt, result in self.setup_deadlines.pop_due():
                self._give_up_if_in_setup(attempt, result)
            for link in list(self.links):
                self._service_link(link)
            if self.leader and self.has_outdated_facts:  # Its next link gets the new ones.
                self._drop(self.leader)
            self._remove_forgotten()
            self.payloads.remove_expired()
            self.sweeper.poll()
            self.shepherd_pool.trim(keep=1 if self.leader else 0)
            if self.links or self.shepherds:
                busy_at = time.monotonic()
            elif not os.path.exists(self.spool.report_fifo):
                return

    def _poll_timeout_seconds(self) -> float:
        if self.backlogged or (self.leader and self.leader.unsent):
            return FLUSH_SECONDS
        until_deadline = max(self.setup_deadlines.next_at - time.monotonic(), 0)
        return min(until_deadline, 0.5 if self.workstation else 2)

    # Messages from and to the controller

    def _refusal_reason(self, hello: Message) -> str:
        if hello.get("type") != "hello" or hello["protocol"] != VERSION:
            theirs = hello.get("protocol")
            return f"the agent speaks version {VERSION} of the protocol, and not version {theirs}"
        if hello["owner"] != self.identity["owner"]:
            if self.known_attempts or self.leader:
                return f"the spool {self.spool.path} is in use by another site or node"
        elif hello["epoch"] < self.identity["epoch"]:
            return f"a newer leader (epoch {self.identity['epoch']}) has spoken to this node"
        elif self.leader and hello["epoch"] - self.identity["epoch"] > RESTORE_ID_GAP // 2:
            return "this site was restored from another, which still leads the node"
        return ""

    def _has_other_leader(self, hello: Message) -> bool:
        return bool(self.leader) and hello.get("owner") == self.identity["owner"]

    def _welcome(self, link: Link, hello: Message) -> None:
        if self.leader:
            self._drop(self.leader)
        self.leader = link
        self.identity.update(format=FORMAT, owner=hello["owner"], epoch=hello["epoch"])
        self.identity_is_saved = False
        fencing.record_contact(self.spool.path)
        # A full disk must not keep the controller from reaching the running jobs.
        with contextlib.suppress(OSError):
            self._save_identity()
        self.reported_instances, self.has_outdated_facts = mig.instances(), False
        node_facts = {
            **facts.hardware(),
            **facts.load(),
            "confinement": self.cgroup_backend.kind,
            "denies_devices": self.cgroup_backend.denies_devices,
            "criu": self.has_criu,
            "root": os.getuid() == 0,
            **self.ssh_rules.welcome_facts(),
            "spool_id": self.identity["id"],
        }
        self._send(
            {
                "type": "welcome",
                "incarnation": self.incarnation,
                "facts": node_facts,
                "attempts": sorted(self.known_attempts),
            }
        )
        self.step_reports.on_new_leader()
        for attempt in sorted(self.known_attempts):
            self._resend_reports(attempt)
        self.payloads.remove_unused()
        for key in self.payloads.missing_keys():
            self._send({"type": "fetch", "key": key})

    def _save_identity(self) -> None:
        if not self.identity_is_saved:
            self.spool.save_identity(self.identity)
            self.identity_is_saved = True

    def _handle_message(self, message: Message) -> None:
        kind = message["type"]
        if kind == "ping":
            self._send_facts()
            self.has_outdated_facts = mig.instances() != self.reported_instances
            fencing.record_contact(self.spool.path)
        elif kind == "start":
            self._start(cast(LaunchRequest, message))
        elif kind == "payload":
            self._receive_payload(message["key"], message["data"])
        elif kind == "check":
            self._run_in_child(lambda: self._check_health(message))
        elif kind == "reboot":
            self._run_in_child(lambda: self._reboot(message))
        elif kind == "harvest":
            self._set_harvest_rules(message["rules"])
        elif kind == "ssh_rules":
            self.ssh_rules.apply(message["rules"])
            self._send_facts()
        elif kind == CHECK_DISK_SPACE:
            self._run_in_child(lambda: self._check_disk_space(message["scratch"]))
        elif kind == "steps_stored":
            self.step_reports.on_stored(message["attempt"], message["offset"])
        elif kind == "forget":
            committed = self.known_attempts.intersection(message["attempts"])
            self.forgotten_attempts |= committed - self.shepherds.keys()
            self.known_attempts -= self.forgotten_attempts
        elif message["attempt"] in self.shepherds:
            # Every other type of message is for the attempt's shepherd.
            self._send_to_shepherd(message["attempt"], message)
            if kind == "stop":
                self.setup_deadlines.on_stop(message)
            if "frees_cpus" in message:
                self.allocator.set_cpus_lent(message["attempt"], message["frees_cpus"])

    def _send_facts(self) -> None:
        self._send({"type": "pong", "facts": {**facts.load(), **self.ssh_rules.facts()}})

    def _send_to_shepherd(self, attempt: int, message: Message) -> None:
        if channel := self.shepherds.get(attempt):
            channel.send(message)
            if channel.unsent:
                self.backlogged.add(attempt)

    def _flush_backlogged(self) -> None:
        for attempt in list(self.backlogged):
            self.shepherds[attempt].flush()
            if not self.shepherds[attempt].unsent:
                self.backlogged.remove(attempt)

    def _set_harvest_rules(self, rules: Message | None) -> None:
        """Start, update or stop the monitoring of a workstation's owner."""
        if rules:
            self.workstation = self.workstation or WorkstationActivity(rules)
            self.workstation.rules = rules
            self.workstation.poll()
        elif self.workstation:
            self.workstation.close()
            self.workstation = None
        else:
            return
        self._send_owner_state()

    def _send_owner_state(self, *attempts: int) -> None:
        """Send the owner's state to the controller, and to these shepherds or else to all.

        The shepherds get it directly, so that jobs are suspended even without a controller.
        """
        message = {"type": "owner", "state": "away", "sign": ""}
        if self.workstation:
            message.update(state=self.workstation.state, sign=self.workstation.reason)
        for attempt in attempts or self.shepherds:
            self._send_to_shepherd(attempt, message)
        self._send(message)

    def _request_tunnel(self) -> None:
        """Ask the controller for a tunnel, because a command on this node has found none."""
        self.wakeup_socket.recv(1)
        if time.monotonic() - self.tunnel_requested_at > TUNNEL_REQUEST_SECONDS:
            self.tunnel_requested_at = time.monotonic()
            self._send({"type": TUNNEL_REQUEST})

    def _check_health(self, check: Message) -> None:
        script = hooks.start_script(check["command"], check["variables"])
        status = script.wait(check["seconds"])
        if problem := hooks.describe_failure("health check", script, status, check["seconds"]):
            self.spool.notify_daemon({"type": "unwell", "drain": problem})
        else:
            self.spool.notify_daemon({"type": "well", "id": check.get("id")})

    def _reboot(self, order: Message) -> None:
        """Run the site's reboot command. It is no failure if the shutdown itself kills that."""
        script = hooks.start_script(order["command"], order["variables"])
        status = script.wait(order["seconds"])
        if status and 0 < os.waitstatus_to_exitcode(status) < 128:
            problem = hooks.describe_failure("reboot command", script, status, order["seconds"])
            self.spool.notify_daemon({"type": "reboot_failed", "reason": problem})

    def _check_disk_space(self, scratch: str) -> None:
        signal.alarm(SILENCE_SECONDS)
        if not disk_space.drain_reason(self.spool.path, scratch):
            self.spool.notify_daemon({"type": DISK_SPACE_OK})

    def _run_in_child(self, work: Callable[[], None], *kept: int) -> None:
        """Run `work` in a child process, without waiting for it.

        Beyond the standard streams, the child has only the `kept` descriptors, renumbered from 3.
        """
        if os.fork() == 0:
            try:
                os.setsid()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                first_free = 3 + len(kept)
                copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, first_free) for descriptor in kept]
                for number, copy in enumerate(copies, 3):
                    os.dup2(copy, number, inheritable=False)
                descriptors.close_from(first_free)
                work()
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(0)

    # Attempts

    def _cgroup_name(self, suffix: object) -> str:
        return f"fairway-{self.identity['id']}-{suffix}"

    def _job_cgroup(self, attempt: int) -> confinement.JobCgroup:
        return self.cgroup_backend.job_cgroup(self._cgroup_name(attempt))

    def _remove_forgotten(self) -> None:
        while self.forgotten_attempts:
            self.spool.forget(attempt := self.forgotten_attempts.pop())
            self.step_reports.forget(attempt)

    def _start(self, request: LaunchRequest) -> None:
        """Claim an attempt in the spool, and give it to an idle shepherd or a new one."""
        attempt = request["attempt"]
        # The controller counts an attempt of an earlier incarnation as lost.
        is_for_this_incarnation = request.get("incarnation") in (None, self.incarnation)
        if attempt in self.known_attempts or not is_for_this_incarnation:
            return
        # A database that was restored by hand reuses attempt numbers.
        if attempt in self.forgotten_attempts:
            self._remove_forgotten()
        self.known_attempts.add(attempt)
        tmpdir = f"{request['scratch'].rstrip('/')}/{request['label']}"
        claim: Message = {
            "type": "claim",
            "boot": self.boot,
            "account": request["account"],
            "tmpdir": tmpdir,
            "jobdir": f"{tmpdir}.job{request['position'] or ''}",
            "bin": request["commands"] or f"{self.spool.path}/bin",
            "criu": self.has_criu,
            "adopts_ssh": True,  # A shepherd of an earlier release does not.
            "payload_key": request.get("payload_key"),
            "setup_seconds": setup_lock.time_limit(request),
            "mark": rlimits.new_mark() if self.cgroup_backend.kind == "none" else 0,
            **self.allocator.choose(request),
        }

        def serve() -> None:
            # `_run_in_child` has renumbered the two descriptors that it was given.
            first = Assignment(request, claim, control_fifo=3)
            shepherd.serve(self.spool, self._job_cgroup, first, offer_fd=4)

        if (request.get("number") or 0) > self.identity.get("job_number", 0):
            self.identity["job_number"] = request["number"] + attempt_history.JOB_NUMBER_MARGIN
            self.identity_is_saved = False
        try:
            self._save_identity()
            self.spool.record(attempt, claim)
            if request.get("runs_once") and not request["position"]:
                attempt_history.record_start(self.spool.path, request)
            with self._open_control_fifo(attempt) as control_fifo:
                if not self.shepherd_pool.assign(request, claim, control_fifo):
                    self._run_in_child(
                        serve, control_fifo, self.shepherd_pool.offer_sender.fileno()
                    )
        except OSError as error:
            problem = f"it cannot take a job: {error}"
            drain_reason = disk_space.drain_reason(self.spool.path) or problem
            ended = {"type": "ended", "attempt": attempt, "cause": "node"}
            self._send({**ended, "message": problem, "drain": drain_reason})
        else:
            self._adopt(attempt, claim)
            if (key := claim["payload_key"]) and not self.payloads.has(key):
                self._send({"type": "fetch", "key": key})
            if self.workstation and self.workstation.state != "away":
                self._send_owner_state(attempt)

    def _receive_payload(self, key: str, data: str) -> None:
        """Store a payload, and wake the shepherds that wait for it."""
        self._send({"type": "fetched"})
        attempts = self.payloads.attempts_using(key)
        if not attempts or self.payloads.has(key):
            return
        news: Message = {"type": "payload"}
        try:
            self.payloads.save(key, data)
        except OSError as error:
            news["problem"] = f"cannot store the job's script: {error.strerror}"
        for attempt in attempts:
            self._send_to_shepherd(attempt, news)

    @contextlib.contextmanager
    def _open_control_fifo(self, attempt: int) -> Iterator[int]:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self.spool.control_path(attempt), 0o600)
        control_fifo = os.open(self.spool.control_path(attempt), os.O_RDWR)
        try:
            yield control_fifo
        finally:
            os.close(control_fifo)

    def _adopt(self, attempt: int, claim: Message) -> None:
        """Start monitoring an attempt's shepherd, which an earlier daemon may have started."""
        try:
            channel = ShepherdChannel(self.spool.control_path(attempt))
        except OSError:
            self._finish_attempt(attempt)
            return
        self.shepherds[attempt] = channel
        self.allocator.reserve(attempt, claim)
        self._watch(channel.descriptor, select.POLLERR, lambda: self._on_shepherd_done(attempt))
        if key := claim.get("payload_key"):
            self.payloads.reserve(attempt, key)
        if "setup_seconds" in claim:  # A shepherd of an earlier release never takes the lock.
            self.setup_deadlines.add(attempt, claim["setup_seconds"])

    def _give_up_if_in_setup(self, attempt: int, result: Message) -> None:
        """End an attempt with this result, unless its shepherd has finished the set-up."""
        if setup_lock.revoke(self.shepherds[attempt].descriptor, self.spool.control_path(attempt)):
            ended = {"type": "ended", "attempt": attempt, "ended_at": time.time(), **result}
            with contextlib.suppress(OSError):  # It is then cleaned up as an orphan.
                self.spool.record(attempt, ended)
            self._on_shepherd_done(attempt)

    def _on_shepherd_done(self, attempt: int) -> None:
        channel = self.shepherds.pop(attempt)
        self._unwatch(channel.descriptor)
        os.close(channel.descriptor)
        self.backlogged.discard(attempt)
        self.setup_deadlines.discard(attempt)
        self.payloads.release(attempt)
        self.allocator.release(attempt)
        self._finish_attempt(attempt)

    def _finish_attempt(self, attempt: int) -> None:
        """Report the result of an attempt whose shepherd has gone, or clean up if it left none."""
        journal = self.spool.read(attempt)
        self._send_steps(attempt)
        if "checkpoint" in journal:  # Its report may still be unread in the FIFO.
            self._send(journal["checkpoint"])
        if "ended" in journal:
            self._send(journal["ended"])
            return
        rebooted = journal.get("claim", {}).get("boot") != self.boot
        reason = "the node was restarted" if rebooted else "the process that watched it was killed"
        job_cgroup = self._job_cgroup(attempt)
        with self._open_control_fifo(attempt) as control_fifo:
            self._run_in_child(
                lambda: clean_up_orphan(self.spool, attempt, job_cgroup, reason), control_fifo
            )
        self._adopt(attempt, journal.get("claim", {}))
        self.setup_deadlines.discard(attempt)  # Only the clean-up knows when the job is dead.

    def _resend_reports(self, attempt: int) -> None:
        """Send the controller an attempt's reports again, from its journal."""
        try:
            journal = self.spool.read(attempt)
        except FileNotFoundError:  # The claim could not be written.
            journal = {}
        self._send_steps(attempt)
        if attempt not in self.shepherds:
            if "checkpoint" in journal:
                self._send(journal["checkpoint"])
            self._send(journal.get("ended", {"type": "ended", "attempt": attempt, "cause": "lost"}))
        else:
            for kind in ("ready", "started", "checkpoint", "staging"):
                if kind in journal:
                    self._send(journal[kind])

    def _send_steps(self, attempt: int) -> None:
        for report in self.step_reports.unsent(attempt) if self.leader else ():
            self._send(report)

    def _forward_reports(self) -> None:
        for message in self.report_reader.feed(os.read(self.report_fifo, 65536)):
            if "attempt" in message and message["attempt"] not in self.shepherds:
                continue
            if message["type"] == "reread":
                self._resend_reports(message["attempt"])
            elif message["type"] == "new_steps":
                self._send_steps(message["attempt"])
            else:
                self._send(message)
