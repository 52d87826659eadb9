"""Running one seed: choose a step, take it, check everything, and repeat."""

import contextvars
import logging
from collections import Counter
from contextlib import ExitStack, contextmanager
from random import Random
from typing import NamedTuple
from unittest import mock

from portal.cli import admin as admin_commands
from tests.simulation import admins, faults, healing, users
from tests.simulation.clocks import simulated_clocks
from tests.simulation.database import scratch_database
from tests.simulation.profiles import SLICE_CONSTANTS
from tests.simulation.world import World

CHANCE_OF_OVERTAKING = 0.25  # Each time that a command is about to take the scheduler lock.


class Outcome(NamedTuple):
    totals: Counter  # Of steps, jobs, tasks and attempts.
    faults: Counter  # By kind.
    trace: str  # A digest of every action, answer and change of a task.


class SeedFailedError(AssertionError):
    """A seed has broken a check, or made Fairway raise an error. The message says how to replay."""


class _FailedMeanwhile(BaseException):
    """Carries a step's error out through the command that it overtook, which would handle it."""


def _pass(world):
    world.note("pass")
    world.run_pass()


def _background(world):
    world.note("background work")
    world.do_background_work()


def _messages(world):
    limit = world.random.choice((None, None, None, 1, 3))
    world.note(f"messages arrive: {limit or 'all'}")
    world.exchange_messages(limit)


def _time(world):
    is_long = world.random.random() < 0.02
    seconds = world.random.choice((600, 3000) if is_long else (0.25, 1, 5, 10, 25, 50))
    world.note(f"{seconds} s pass")
    world.advance(seconds)


def _make_room(world):
    """Let jobs finish, and clear the way for those that nothing else would let start."""
    if len(world.checks.snapshot.attempts) < world.profile.nodes and world.random.random() < 0.3:
        admins.lift_restrictions(world)
        healing.remedy_stuck_tasks(world)
    _messages(world)
    _time(world)
    _pass(world)


def _unless_full(submit):
    def step(world):
        if len(world.checks.snapshot.jobs) < world.profile.max_live_jobs:
            submit(world)
        else:
            _make_room(world)

    return step


STEPS = {
    "pass": _pass,
    "settle": healing.settle,
    "background": _background,
    "messages": _messages,
    "time": _time,
    "submit": _unless_full(users.submit_by_command),
    "burst": _unless_full(users.submit_burst),
    "control": users.control_jobs,
    "admin": admins.change_something,
    "fault": faults.inject_fault,
}


class Simulation:
    """One seed of one profile. With `verbose`, every action is printed."""

    def __init__(self, seed, profile, verbose=False):
        self.seed = seed
        self.profile = profile
        self.verbose = verbose
        self.steps = 0
        self._random = Random(f"{profile.name} {seed}")
        self._world = None
        self._may_overtake = True

    def run(self):
        """Return the seed's `Outcome`, or raise `SeedFailedError`."""
        with ExitStack() as stack:
            stack.enter_context(scratch_database())
            clocks = stack.enter_context(simulated_clocks())
            world = self._world = World(self.profile, self._random, clocks, self._overtake)
            world.verbose = self.verbose
            stack.enter_context(world.processes.installed())
            stack.enter_context(_collecting_errors(world.checks.logged_errors))
            stack.enter_context(mock.patch.object(admin_commands, "migrate"))
            for name, factor in SLICE_CONSTANTS.items():
                if size := self._random.choice(self.profile.slice_sizes):
                    stack.enter_context(mock.patch(name, size * factor))
            try:
                self._run_steps()
            except (Exception, _FailedMeanwhile) as error:
                raise SeedFailedError(self._describe_failure(error)) from error
        jobs = world.records.jobs.values()
        totals = Counter(
            steps=self.steps,
            jobs=len(jobs),
            tasks=sum(len(job.request.indices) for job in jobs),
            attempts=world.checks.attempt_count,
        )
        return Outcome(totals, world.faults, world.trace.hexdigest())

    def _run_steps(self):
        self._world.set_up_site()
        while self.steps < self.profile.steps:
            self._step()
        self._may_overtake = False
        healing.finish_all_jobs(self._world)
        self._world.checks.audit_history()

    def _step(self):
        self.steps += 1
        weights = self.profile.weights
        [kind] = self._random.choices(list(weights), list(weights.values()))
        STEPS[kind](self._world)
        self._world.check()

    def _overtake(self, process):
        """Perhaps take some other steps, while a command waits for the scheduler lock."""
        world = self._world
        if process.name != "command" or not self._may_overtake or world.is_repeating_call:
            return
        if self._random.random() < CHANCE_OF_OVERTAKING:
            self._may_overtake = False
            world.note("  (meanwhile)")
            try:
                world.check()
                for _ in range(self._random.randint(1, 3)):
                    contextvars.Context().run(self._step)
            except Exception as error:
                raise _FailedMeanwhile(error) from error
            world.note("  (the command goes on)")
            self._may_overtake = True

    def _describe_failure(self, error):
        name = self.profile.name
        lines = [
            f"seed {self.seed} of the profile {name} fails at step {self.steps}: {error!r}",
            "Its last actions:",
            *(f"  {text}" for text in self._world.last_actions),
            f"To replay it: python -m tests.simulation --profile {name} --seed {self.seed} -v",
        ]
        return "\n".join(lines)


@contextmanager
def _collecting_errors(errors):
    """Silence the log, and collect its errors. Each is a failed command or a job set aside."""
    handler = logging.Handler(logging.ERROR)
    handler.emit = errors.append
    with mock.patch.object(logging.root, "handlers", [handler]):
        yield
