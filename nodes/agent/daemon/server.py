"""The node's daemon: it serves one link at a time, and gives each attempt to a shepherd.

It never blocks and never touches a user's paths, so its heartbeat means that it is well. All that
it knows is in the spool, so a successor can take over from it at any moment.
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
from ..host import disk_space, facts
from ..job import fencing, shepherd
from ..job.failed_stageout import Sweeper
from ..job.shepherd_pool import ShepherdPool
from ..launch import hooks, rlimits
from ..protocol import (
    RESTORE_ID_GAP,
    SILENCE_SECONDS,
    VERSION,
    LaunchRequest,
    LineReader,
    Message,
    encode,
)
from ..state import attempt_history
from ..state.spool import FORMAT, Spool, short_path
from .controller_connections import FLUSH_SECONDS, ControllerConnections, Link
from .orphan_cleanup import clean_up_orphan
from .resource_allocator import CpuGpuAllocator
from .workstation_activity import POLL_SECONDS, WorkstationActivity

IDLE_SECONDS = 60
RING_SECONDS = 0.2


class Daemon(ControllerConnections):
    def __init__(self, spool: Spool, listener: socket.socket, build: str) -> None:
        super().__init__(listener, build)
        self.spool = spool
        self.identity, self.identity_is_saved = spool.identity(), False
        self.cgroup_backend = confinement.best(self._cgroup_name("probe"))
        self.has_criu = self.cgroup_backend.kind != "none" and criu.is_usable()
        self.boot = facts.boot_id()
        self.known: set[int] = set()
        self.forgotten: set[int] = set()  # Their files go once the orders at hand are obeyed.
        self.shepherds: dict[int, int] = {}  # Attempt: the writing end of its control FIFO.
        self.spares = ShepherdPool()
        self.stock = CpuGpuAllocator(self.cgroup_backend.denies_devices)
        self.sweeper = Sweeper(spool.path, self._in_child)
        self.owner: WorkstationActivity | None = None  # Of a workstation.
        with contextlib.suppress(FileExistsError):
            os.mkfifo(spool.news, 0o600)
        self.news = os.open(spool.news, os.O_RDWR | os.O_NONBLOCK)
        self.news_reader = LineReader()
        self.bell, self.rang_at = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), 0.0
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{spool.path}/bell")
        with short_path(f"{spool.path}/bell") as address:
            self.bell.bind(address)
            os.chmod(address, 0o666)

    def _install_commands(self) -> None:
        """In a child, so that what this imports does not stay in memory."""
        if os.path.exists(mark := f"{self.spool.path}/code/{self.build}.installed"):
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
        self._install_commands()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.getgrouplist("root", 0)  # Loads the name service's libraries once, for every shepherd.
        gc.freeze()  # So that a shepherd's collector does not copy the daemon's pages.
        self._watch(self.listener.fileno(), select.POLLIN, self._accept)
        self._watch(self.news, select.POLLIN, self._read_news)
        self._watch(self.bell.fileno(), select.POLLIN, self._hear_bell)
        self._watch(self.spares.offers.fileno(), select.POLLIN, self.spares.hear_offer)
        for attempt in self.spool.attempts():
            self.known.add(attempt)
            self._adopt(attempt, self.spool.read(attempt).get("claim", {}))
        busy_at = time.monotonic()
        while not self.replaced and time.monotonic() - busy_at < IDLE_SECONDS:
            unsent = self.leader and self.leader.unsent
            pause = FLUSH_SECONDS if unsent else 0.5 if self.owner else 2
            ready = [(fd, self.handlers[fd]) for fd, _ in self.poll.poll(1000 * pause)]
            for descriptor, handler in ready:
                if self.handlers.get(descriptor) is handler:  # Not closed, nor reused, just now.
                    handler()
            if self.owner and time.monotonic() - self.owner.looked_at >= POLL_SECONDS:
                if self.owner.look():
                    self._tell_of_owner()
            for link in list(self.links):
                self._tend(link)
            self._remove_forgotten()
            self.sweeper.poll()
            self.spares.dismiss(but=1 if self.leader else 0)
            if self.links or self.shepherds:
                busy_at = time.monotonic()
            elif not os.path.exists(self.spool.news):
                return

    # The controller

    def _objection(self, hello: Message) -> str:
        if hello.get("type") != "hello" or hello["protocol"] != VERSION:
            theirs = hello.get("protocol")
            return f"the agent speaks version {VERSION} of the protocol, and not version {theirs}"
        if hello["owner"] != self.identity["owner"]:
            if self.known or self.leader:
                return f"the spool {self.spool.path} is in use by another site or node"
        elif hello["epoch"] < self.identity["epoch"]:
            return f"a newer leader (epoch {self.identity['epoch']}) has spoken to this node"
        elif self.leader and hello["epoch"] - self.identity["epoch"] > RESTORE_ID_GAP // 2:
            return "this site was restored from another, which still leads the node"
        return ""

    def _is_anothers(self, hello: Message) -> bool:
        return bool(self.leader) and hello.get("owner") == self.identity["owner"]

    def _welcome(self, link: Link, hello: Message) -> None:
        if self.leader:
            self._drop(self.leader)
        self.leader = link
        self.identity.update(format=FORMAT, owner=hello["owner"], epoch=hello["epoch"])
        self.identity_is_saved = False
        fencing.note_contact(self.spool.path)
        with contextlib.suppress(OSError):  # A full disk must not cost the running jobs their link.
            self._save_identity()
        found = {**facts.hardware(), **facts.load(), "confinement": self.cgroup_backend.kind}
        found.update(denies_devices=self.cgroup_backend.denies_devices, criu=self.has_criu)
        self._send(
            {
                "type": "welcome",
                "incarnation": f"{self.boot}/{self.identity['id']}",
                "facts": {**found, "root": os.getuid() == 0, "spool_id": self.identity["id"]},
                "attempts": sorted(self.known),
            }
        )
        for attempt in sorted(self.known):
            self._report(attempt)

    def _save_identity(self) -> None:
        if not self.identity_is_saved:
            self.spool.save_identity(self.identity)
            self.identity_is_saved = True

    def _obey(self, message: Message) -> None:
        kind = message["type"]
        if kind == "ping":
            self._send({"type": "pong", "facts": facts.load()})
            fencing.note_contact(self.spool.path)
        elif kind == "start":
            self._start(cast(LaunchRequest, message))
        elif kind == "check":
            self._in_child(lambda: self._check_health(message))
        elif kind == "harvest":
            self._harvest(message["rules"])
        elif kind == "look":
            self._in_child(lambda: self._look_for_room(message["scratch"]))
        elif kind == "forget":
            self.forgotten |= self.known.intersection(message["attempts"]) - self.shepherds.keys()
            self.known -= self.forgotten
        elif control := self.shepherds.get(message["attempt"]):
            with contextlib.suppress(OSError):
                os.write(control, encode(message))
            if "frees_cpus" in message:
                self.stock.lend(message["attempt"], message["frees_cpus"])

    def _harvest(self, rules: Message | None) -> None:
        if not (self.owner or rules):
            return
        if self.owner and not rules:
            self.owner.close()
        self.owner = (self.owner or WorkstationActivity(rules)) if rules else None
        if self.owner and rules:
            self.owner.rules = rules
            self.owner.look()
        self._tell_of_owner()

    def _tell_of_owner(self, *attempts: int) -> None:
        """Jobs stand still for the owner whether or not a controller is listening."""
        state, sign = (self.owner.state, self.owner.sign) if self.owner else ("away", "")
        message = {"type": "owner", "state": state, "sign": sign}
        for attempt in attempts or self.shepherds:
            with contextlib.suppress(OSError, KeyError):
                os.write(self.shepherds[attempt], encode(message))
        self._send(message)

    def _hear_bell(self) -> None:
        self.bell.recv(1)
        if time.monotonic() - self.rang_at > RING_SECONDS:
            self.rang_at = time.monotonic()
            self._send({"type": "ring"})

    def _check_health(self, check: Message) -> None:
        script, seconds = hooks.start_script(check["command"], check["variables"]), check["seconds"]
        if problem := hooks.complaint("health check", script, script.wait(seconds), seconds):
            self.spool.tell({"type": "unwell", "drain": problem})
        else:
            self.spool.tell({"type": "well", "id": check.get("id")})

    def _look_for_room(self, scratch: str) -> None:
        signal.alarm(SILENCE_SECONDS)
        if not disk_space.complaint(self.spool.path, scratch):
            self.spool.tell({"type": "room"})

    def _in_child(self, work: Callable[[], None], *kept: int) -> None:
        """Of our descriptors the child has only those that are `kept`, numbered from 3."""
        if os.fork() == 0:
            try:
                os.setsid()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                copies = [fcntl.fcntl(own, fcntl.F_DUPFD, 3 + len(kept)) for own in kept]
                for number, copy in enumerate(copies, 3):
                    os.dup2(copy, number, inheritable=False)
                highest = max(map(int, os.listdir("/proc/self/fd")))
                os.closerange(3 + len(kept), highest + 1)
                work()
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(0)

    # Attempts

    def _cgroup_name(self, suffix: object) -> str:
        return f"fairway-{self.identity['id']}-{suffix}"

    def _enclosure(self, attempt: int) -> confinement.JobCgroup:
        return self.cgroup_backend.job_cgroup(self._cgroup_name(attempt))

    def _remove_forgotten(self) -> None:
        while self.forgotten:
            self.spool.forget(self.forgotten.pop())

    def _start(self, order: LaunchRequest) -> None:
        attempt = order["attempt"]
        if attempt in self.known:
            return
        if attempt in self.forgotten:  # A database that was put back by hand uses numbers again.
            self._remove_forgotten()
        self.known.add(attempt)
        tmpdir = f"{order['scratch'].rstrip('/')}/{order['label']}"
        claim: Message = {
            "type": "claim",
            "boot": self.boot,
            "account": order["account"],
            "tmpdir": tmpdir,
            "jobdir": f"{tmpdir}.job{order['position'] or ''}",
            "bin": order["commands"] or f"{self.spool.path}/bin",
            "criu": self.has_criu,
            "mark": rlimits.new_mark() if self.cgroup_backend.kind == "none" else 0,
            **self.stock.choose(order),
        }

        def serve() -> None:
            shepherd.serve(self.spool, self._enclosure, (order, claim, 3), desk=4)

        if (order.get("number") or 0) > self.identity.get("job_number", 0):
            self.identity["job_number"] = order["number"] + attempt_history.SPARE_NUMBERS
            self.identity_is_saved = False
        try:
            self._save_identity()
            self.spool.record(attempt, claim)
            if order.get("runs_once") and not order["position"]:
                attempt_history.note_start(self.spool.path, order)
            with self._new_control(attempt) as control:
                if not self.spares.give(order, claim, control):
                    self._in_child(serve, control, self.spares.desk.fileno())
        except OSError as error:
            why = f"it cannot take a job: {error}"
            fault = {"message": why, "drain": disk_space.complaint(self.spool.path) or why}
            self._send({"type": "ended", "attempt": attempt, "cause": "node", **fault})
        else:
            self._adopt(attempt, claim)
            if self.owner and self.owner.state != "away":
                self._tell_of_owner(attempt)

    @contextlib.contextmanager
    def _new_control(self, attempt: int) -> Iterator[int]:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self.spool.control(attempt), 0o600)
        control = os.open(self.spool.control(attempt), os.O_RDWR)
        try:
            yield control
        finally:
            os.close(control)

    def _adopt(self, attempt: int, claim: Message) -> None:
        try:
            control = os.open(self.spool.control(attempt), os.O_WRONLY | os.O_NONBLOCK)
        except OSError:  # Nobody reads it: the shepherd has gone.
            self._conclude(attempt)
            return
        self.shepherds[attempt] = control
        self.stock.take(attempt, claim)
        self._watch(control, select.POLLERR, lambda: self._shepherd_left(attempt))

    def _shepherd_left(self, attempt: int) -> None:
        control = self.shepherds.pop(attempt)
        self._unwatch(control)
        os.close(control)
        self.stock.give_back(attempt)
        self._conclude(attempt)

    def _conclude(self, attempt: int) -> None:
        journal = self.spool.read(attempt)
        if "checkpoint" in journal:  # The news of it may not have been read yet.
            self._send(journal["checkpoint"])
        if "ended" in journal:
            self._send(journal["ended"])
            return
        rebooted = journal.get("claim", {}).get("boot") != self.boot
        why = "the node was restarted" if rebooted else "the process that watched it was killed"
        job_cgroup = self._enclosure(attempt)
        with self._new_control(attempt) as control:
            self._in_child(lambda: clean_up_orphan(self.spool, attempt, job_cgroup, why), control)
        self._adopt(attempt, journal.get("claim", {}))

    def _report(self, attempt: int) -> None:
        try:
            journal = self.spool.read(attempt)
        except FileNotFoundError:  # The claim could not be written.
            journal = {}
        if attempt not in self.shepherds:
            if "checkpoint" in journal:
                self._send(journal["checkpoint"])
            self._send(journal.get("ended", {"type": "ended", "attempt": attempt, "cause": "lost"}))
        else:
            for kind in ("ready", "started", "checkpoint", "staging"):
                if kind in journal:
                    self._send(journal[kind])

    def _read_news(self) -> None:
        for message in self.news_reader.feed(os.read(self.news, 65536)):
            if "attempt" in message and message["attempt"] not in self.shepherds:
                continue
            if message["type"] == "reread":
                self._report(message["attempt"])
            else:
                self._send(message)
