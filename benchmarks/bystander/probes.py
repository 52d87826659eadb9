"""The bystander: another user, who keeps submitting and listing jobs and times the answers."""

import itertools
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.bystander.memory import MemoryWatch
from benchmarks.bystander.testbed import Testbed, expect

ADDRESS = "bystander@example.org"
PAUSE_SECONDS = 0.3  # The mean, between two calls of one kind.
COMMAND_SECONDS = 30  # After this long, the bystander gives a command up.
_numbers = itertools.count()


class Bystander:
    """Its jobs each write down the time of their first instruction."""

    def __init__(self, testbed: Testbed, wants_mail: bool) -> None:
        self._testbed, self._shell, self._wants_mail = testbed, testbed.bystander, wants_mail
        self._submitted_at: dict[str, float] = {}  # By the job's name, as is the next.
        self._mailed_at: dict[str, float] = {}
        self._mails_read = len(testbed.smtp.messages)
        self._failures: list[str] = []
        self.longest_listing = 0.0
        stamp = 'LC_ALL=C; echo "$SLURM_JOB_NAME $EPOCHREALTIME" >> starts'
        self._shell.write("job", f"#!/bin/bash\n{stamp}\n")
        (self._shell.directory / "starts").touch()
        (self._shell.directory / "starts").chmod(0o666)

    @contextmanager
    def watching(self, memory: MemoryWatch) -> Iterator[None]:
        """Submit, list and sample the memory throughout the block."""
        stop = threading.Event()

        def repeat(work: Callable[[], None]) -> None:
            work()
            # The pauses vary, so as not to fall into step with the site's own work.
            while not stop.wait(PAUSE_SECONDS * random.uniform(0.5, 1.5)):
                work()

        memory.reset_peaks()
        chores = (self._submit, self._list, self._read_mail, memory.sample)
        with ThreadPoolExecutor(len(chores)) as pool:
            threads = [pool.submit(repeat, chore) for chore in chores]
            try:
                yield
            finally:
                stop.set()
                for thread in threads:
                    thread.result()
                memory.sample()

    def check(self) -> None:
        """Raise `CaseError` unless every command succeeded, every job ran and every mail came."""
        expect(not self._failures, "".join(self._failures[:1]))
        names = self._submitted_at.keys()
        self._testbed.wait(lambda: names <= self._started_at().keys(), "the bystander's jobs")
        if self._wants_mail:
            self._testbed.wait(self._has_all_mail, "the bystander's mail")

    @property
    def longest_start(self) -> float:
        """The longest time from `sbatch` to a job's start, less any for which no loop led."""
        started_at, longest = self._started_at(), 0.0
        for name, began in self._submitted_at.items():
            ended = started_at.get(name, time.time())
            gaps = self._testbed.leaderless
            excused = sum(max(min(ended, stop) - max(began, start), 0) for start, stop in gaps)
            longest = max(longest, ended - began - excused)
        return longest

    @property
    def longest_mail(self) -> float:
        """The longest time from `sbatch` to the mail about the job's start."""
        if not self._wants_mail:
            return math.nan
        now = time.time()
        return max(self._mailed_at.get(name, now) - at for name, at in self._submitted_at.items())

    def _run(self, command: str) -> None:
        done = self._shell.run(f"exec timeout {COMMAND_SECONDS} {command}")
        if done.returncode:
            problem = done.stderr.strip()[:200] or "no answer"
            self._failures.append(f"the bystander's {command.split()[0]} failed: {problem}")

    def _submit(self) -> None:
        name = f"probe{next(_numbers)}x"
        mail = f"--mail-type=BEGIN --mail-user={ADDRESS}" if self._wants_mail else ""
        self._submitted_at[name] = time.time()
        self._run(f"sbatch -p bystander -J {name} -t 1 -o /dev/null {mail} job")

    def _list(self) -> None:
        began = time.monotonic()
        self._run("squeue --me")
        self.longest_listing = max(self.longest_listing, time.monotonic() - began)

    def _started_at(self) -> dict[str, float]:
        lines = self._shell.read("starts").split("\n")[:-1]
        return {name: float(moment) for name, moment in map(str.split, lines)}

    def _read_mail(self) -> None:
        for message in self._testbed.smtp.messages[self._mails_read :]:
            self._mails_read += 1
            if ADDRESS in message.recipients:
                text = message["Subject"] + message.get_content()
                for name in list(self._submitted_at):
                    if name in text:
                        self._mailed_at.setdefault(name, time.time())

    def _has_all_mail(self) -> bool:
        self._read_mail()
        return self._submitted_at.keys() <= self._mailed_at.keys()
