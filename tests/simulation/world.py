"""The simulated site: its settings, its leader, its nodes and the people who use it."""

import hashlib
import sys
from collections import Counter, deque
from contextlib import suppress

from scheduling.loop.scheduler import DeposedError, Scheduler
from scheduling.sitefile import applying, schema
from tests.simulation.checks import Checks
from tests.simulation.job_requests import GPU_TYPES, LICENCES, NODE_CORES, NODE_GPUS
from tests.simulation.network import SimulatedLinks
from tests.simulation.nodes import SimulatedNode
from tests.simulation.processes import Crash, Process, Processes
from tests.simulation.records import Records, Violation
from tests.support.commands import Commands

ADMIN = "boss"
MEMBERS = {"ocean": ["ann", "bob", "cy"], "genes": ["di", "cy", "ed"]}  # The first is the lead.
USERS = ["ann", "bob", "cy", "di", "ed"]
QUEUES = {
    "batch": {},
    "urgent": {"urgent": True},
    "suspends": {"preemption": "suspend", "preemption_grace": "00:00:00"},
    "requeues": {"preemption": "requeue", "preemption_grace": "00:00:20"},
    "cancels": {"preemption": "cancel", "preemption_grace": "00:00:05"},
}
AMPLE_HOURS = 1_000_000


def node_table(name):
    """Return a node's table for the site file. No connection is ever made to its address."""
    size = {"cpus": NODE_CORES, "gpus": NODE_GPUS, "mem": "128GB"}
    return {"name": name, "ssh": f"root@{name}.invalid", "gpu_types": list(GPU_TYPES), **size}


def apply_settings(**sections):
    applying.apply(schema.SiteFile.model_validate(sections))


class Leader:
    """A process of the loop. It has no scheduler until it has taken over."""

    def __init__(self):
        self.process = Process("loop")
        self.scheduler = None
        self.links = None


class World:
    """All that the steps act on. `on_overtaking` may run steps while a command is under way."""

    def __init__(self, profile, random, clocks, on_overtaking):
        self.profile = profile
        self.random = random
        self.clocks = clocks
        self.records = Records()
        self.processes = Processes(self._on_crash, on_overtaking)
        self.workers = [Process("command"), Process("command")]
        self.leader = Leader()
        self.old_leaders = []  # Those that are deposed or dead, while their messages may arrive.
        self.nodes = {}  # By id.
        self.checks = Checks(self)
        self.reservation_ids = []
        self.faults = Counter()
        self.last_actions = deque(maxlen=40)
        self.verbose = False
        self.passes = 0
        self.is_repeating_call = False
        self.trace = hashlib.sha256()  # Of all that has happened.
        self._emphases = {}
        self._last_picked = None
        self._idle_workers = list(self.workers)

    def set_up_site(self):
        hours = {"core_hours": AMPLE_HOURS, "gpu_hours": AMPLE_HOURS}
        apply_settings(
            site={"node_grace": "00:01:00", "default_queue": "batch"},
            resources=[{"name": "licence", "total": LICENCES}],
            nodes=[node_table(f"n{number:02}") for number in range(1, self.profile.nodes + 1)],
            queues=[{"name": name, **settings} for name, settings in QUEUES.items()],
            parallel_environments=[
                {"name": "smp", "rule": "single"},
                {"name": "mpi", "rule": "round_robin"},
            ],
            projects=[
                {"name": name, "allocations": [hours], "leads": users[:1], "members": users}
                for name, users in MEMBERS.items()
            ],
            users=[{"name": ADMIN, "admin": True}],
        )

    def check(self):
        self.checks.run()

    @property
    def live_job_ids(self):
        """The unfinished jobs, as the last checks found them."""
        return list(self.checks.snapshot.jobs)

    def emphasis(self, key):
        """Return the factor by which this seed makes something more or less likely.

        A seed that leaves some things out and repeats others gets into states that an even mix
        hardly ever reaches.
        """
        if key not in self._emphases:
            self._emphases[key] = self.random.choice(self.profile.emphases)
        return self._emphases[key]

    def choose(self, weights):
        """Choose a key of a table that gives each a weight."""
        emphasized = [weight * self.emphasis(key) for key, weight in weights.items()]
        return self.random.choices(list(weights), emphasized)[0]

    def note(self, text):
        """Add to the trace, and to the actions that a failure prints."""
        if self.verbose:
            print(text, file=sys.__stdout__)
        self.last_actions.append(text)
        self.trace.update(text.encode())

    def count_fault(self, kind, detail=""):
        self.faults[kind] += 1
        self.note(f"fault: {kind} {detail}")

    def _on_crash(self, process, moment):
        self.count_fault(f"{process.name} crashes {moment} a commit")

    # People

    def projects_of(self, user):
        return [project for project, users in MEMBERS.items() if user in users]

    def pick_job(self):
        """Choose an unfinished job, a recent one or the last one again. Return None for none."""
        if not self._last_picked or self.random.random() > 0.15 * self.emphasis("the same job"):
            self._last_picked = self._pick_other_job()
        return self._last_picked

    def _pick_other_job(self):
        jobs = self.records.jobs
        if (live_ids := self.live_job_ids) and self.random.random() < 0.85:
            return jobs[self.random.choice(live_ids)]
        return jobs.get(next(reversed(jobs), 0) - self.random.randrange(20))

    def call(self, function, *arguments, **options):
        """Call a function in a web worker, and return its result. It may raise `Crash`."""
        worker = self._idle_workers.pop(self.random.randrange(len(self._idle_workers)))
        try:
            with self.processes.running(worker):
                return function(*arguments, **options)
        finally:
            self._idle_workers.append(worker)

    def command(self, user, line, script="", key="", **variables):
        """Run a command. Return it as a `CompletedProcess`, or None if its worker crashed."""
        self.note(f"{user}$ {line} {script.rstrip()!r}" if script else f"{user}$ {line}")
        commands = Commands(user, **variables)
        commands.fields = {"key": key}
        with suppress(Crash):
            done = self.call(commands.run, line, script)
            self.note(f"  exit {done.returncode}: {(done.stdout + done.stderr)[:200]!r}")
            return done
        return None

    def until_answered(self, call, meanwhile):
        """Repeat a submission until `call` returns an answer, as a client does with its key.

        Only `meanwhile` comes before a repeat, so no job starts before its id is in the records.
        """
        answer = call()
        self.is_repeating_call = True
        try:
            while answer is None:
                meanwhile(self)
                answer = call()
        finally:
            self.is_repeating_call = False
        return answer

    # The loop

    def run_pass(self):
        """Run one pass or, if there is no leader, have a new one take over."""
        leader = self.leader
        try:
            with self.processes.running(leader.process):
                if leader.scheduler:
                    leader.scheduler.receive_messages()
                    leader.scheduler.run_pass()
                    self.passes += 1
                else:
                    leader.scheduler = Scheduler(self._open_links)
        except Crash:
            self.end_leader()

    def do_background_work(self):
        try:
            if self.leader.scheduler:
                with self.processes.running(self.leader.process):
                    self.leader.scheduler.do_background_work()
        except Crash:
            self.end_leader()

    def end_leader(self):
        """Kill the leader. What it has sent may still reach the nodes."""
        self.leader.scheduler = None
        self._replace_leader()

    def depose_leader(self):
        """Have a standby take over, while the old leader lives on."""
        self._replace_leader()
        self.run_pass()

    def _replace_leader(self):
        if self.leader.links:
            self.old_leaders = [*self.old_leaders[-1:], self.leader]
        self.leader = Leader()

    def run_deposed_pass(self, old):
        """Let a deposed leader try to go on, which must end it and change nothing."""
        scheduler, old.scheduler = old.scheduler, None
        with suppress(DeposedError), self.processes.running(old.process):
            scheduler.receive_messages()
            scheduler.run_pass()
            raise Violation(f"the deposed leader of epoch {scheduler.epoch} has made a pass")

    def _open_links(self, epoch):
        self.leader.links = SimulatedLinks(epoch, self.node)
        return self.leader.links

    # Nodes

    def node(self, node_id):
        if node_id not in self.nodes:
            self.nodes[node_id] = SimulatedNode(node_id, self.records)
        return self.nodes[node_id]

    def exchange_messages(self, limit=None):
        """Deliver what is on its way on each link, or only the first few messages."""
        for old in self.old_leaders:
            if old.scheduler:
                for node_id in old.links.connections:
                    old.links.exchange(node_id, limit)
            else:
                for connection in old.links.open_connections:
                    connection.deliver_to_node(limit)
        if links := self.leader.links:
            for node_id in self.random.sample(list(links.connections), len(links.connections)):
                links.exchange(node_id, limit)

    def advance(self, seconds):
        """Let time pass, and end the runs that are due."""
        self.clocks.advance(seconds)
        for node in self.nodes.values():
            for run in list(node.runs.values()):
                run.end_if_due()
            if self.random.random() < seconds / 120:
                node.report_usage()
