"""Run what one user can do to stall a site, and time another user's jobs meanwhile.

Run it as root, on an idle machine. It exits with 1 unless every case holds.
"""

import argparse
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.bystander.cases import CASES, Case, mail_for_each_task
from benchmarks.bystander.memory import Growth, MemoryWatch
from benchmarks.bystander.probes import Bystander
from benchmarks.bystander.testbed import CaseError, Machine, Testbed, expect
from tests.support.profiles import hide_own_profile

MAX_START_SECONDS = 1
MAX_LISTING_SECONDS = 2
MAX_MAIL_SECONDS = 5
MAX_GROWTH_MEGABYTES = 200
# Growth is counted from the set-up. A site that keeps more than this is not used for another case.
MAX_KEPT_MEGABYTES = 50
DATABASES = ("sqlite", "postgresql")
SIZES = ("usual", "large")
_ROW = "{:26} {:>20} {:10} {:>7} {:>7} {:>7} {:>18} {:>8}  {}"
_HEADINGS = ("case", "size", "database", "start", "squeue", "mail", "growth", "time", "verdict")


class Trial(NamedTuple):
    """One case at one size."""

    case: Case
    size: int
    waiting: int


class Result(NamedTuple):
    """The bystander's longest waits and the case's own time, in seconds, and what went wrong."""

    start: float
    listing: float
    mail: float
    growth: Growth
    seconds: float
    error: str
    note: str

    @property
    def faults(self) -> list[str]:
        checks = {
            self.error: bool(self.error),
            "slow start": self.start > MAX_START_SECONDS,
            "slow squeue": self.listing > MAX_LISTING_SECONDS,
            "slow mail": self.mail > MAX_MAIL_SECONDS,
            "memory": self.growth.megabytes > MAX_GROWTH_MEGABYTES,
        }
        return [fault for fault, is_found in checks.items() if is_found]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bystander", description=__doc__)
    names = [case.name for case in CASES]
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(names)}; by default, all")
    parser.add_argument("--database", choices=DATABASES, help="by default, both")
    parser.add_argument("--size", choices=SIZES, help="by default, both")
    parser.add_argument("--scale", type=float, default=1, help="a factor for every size")
    parser.add_argument("--nodes", type=int, default=40, help="stand-in nodes of 32 cores (40)")
    parser.add_argument("--timeout", type=float, help="seconds, in place of each case's own")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case {min(unknown)}")
    if os.getuid() != 0:
        parser.error("only root can make the two Unix users")
    return options


def choose_trials(options: argparse.Namespace) -> list[Trial]:
    """Return the trials, with those that can share a site next to each other."""
    trials = []
    for case in CASES:
        for label, full_size in zip(SIZES, case.sizes, strict=False):
            if case.name in (options.cases or [case.name]) and options.size in (label, None):
                size = math.ceil(full_size * options.scale)
                waiting = size if case.waiting is None else math.ceil(case.waiting * options.scale)
                timed = case._replace(seconds=options.timeout or case.seconds)
                trials.append(Trial(timed, size, waiting))
    return sorted(trials, key=lambda trial: trial.waiting)


def run_trial(testbed: Testbed, memory: MemoryWatch, trial: Trial) -> Result:
    """Run the case beside the bystander, who stays until the case's jobs have been cancelled."""
    bystander = Bystander(testbed, wants_mail=trial.case.run is mail_for_each_task)
    testbed.allow(trial.case.seconds)
    testbed.leaderless.clear()
    began, ended, error = time.monotonic(), None, ""
    try:
        with bystander.watching(memory):
            trial.case.run(testbed, trial.size)
            ended = time.monotonic()
            testbed.cancel_new_jobs()
            testbed.wait_until_digested()
        bystander.check()
        expect("Traceback" not in testbed.site.log(), "the log has a traceback")
    except CaseError as failure:
        error = str(failure)
    gap = sum(stop - start for start, stop in testbed.leaderless)
    return Result(
        start=bystander.longest_start,
        listing=bystander.longest_listing,
        mail=bystander.longest_mail,
        growth=memory.peak_growth(),
        seconds=(ended or time.monotonic()) - began,
        error=error,
        note=f" (apart from {gap:.1f} s with no leader)" if gap else "",
    )


def run_trials(
    machine: Machine, database: str, trials: list[Trial], node_count: int
) -> Iterator[tuple[Trial, Result]]:
    """Run the trials in order, each on the last one's site if that is still as it was set up."""
    pending = list(trials)
    while pending:
        waiting, began = pending[0].waiting, time.monotonic()
        with Testbed(machine, database).running(waiting, node_count) as testbed:
            size = f"{waiting:,} waiting"
            taken = f"{testbed.waiting_megabytes:.0f} MB loop"
            seconds = f"{time.monotonic() - began:.1f} s"
            print(_ROW.format("(set-up)", size, database, "", "", "", taken, seconds, ""))
            memory = MemoryWatch(testbed.site)
            while pending and pending[0].waiting == waiting:
                result = run_trial(testbed, memory, trial := pending.pop(0))
                yield trial, result
                if result.error:
                    print_first_traceback(testbed.site.log())
                if result.error or memory.present_growth().megabytes > MAX_KEPT_MEGABYTES:
                    break


def print_first_traceback(log: str) -> None:
    if (position := log.find("Traceback")) >= 0:
        print(log[position : position + 8000], file=sys.stderr)


def format_row(trial: Trial, database: str, result: Result) -> str:
    waits = (result.start, result.listing, result.mail)
    return _ROW.format(
        trial.case.name,
        f"{trial.size:,} {trial.case.unit}",
        database,
        *("" if math.isnan(seconds) else f"{seconds:.2f} s" for seconds in waits),
        f"{result.growth.megabytes:.0f} MB {result.growth.role}",
        f"{result.seconds:.1f} s",
        (f"FAILED: {'; '.join(result.faults)}" if result.faults else "holds") + result.note,
    )


def main() -> int:
    options = parse_options()
    trials = choose_trials(options)
    hide_own_profile()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the users are removed.
    failures = 0
    print(_ROW.format(*_HEADINGS))
    with ExitStack() as stack:
        machine = Machine(stack)
        for database in [options.database] if options.database else DATABASES:
            for trial, result in run_trials(machine, database, trials, options.nodes):
                print(format_row(trial, database, result), flush=True)
                failures += bool(result.faults)
    print(f"\n{failures} failed" if failures else "\nEvery case holds.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
