"""How quickly jobs start, with whichever sbatch is on PATH.

Run it on an idle cluster of one node that declares 16 cores, on that node.
"""

import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

CORES, ARRAY_TASKS, CHAIN_JOBS, CALLS, WAITING = 16, 1000, 20, 200, 5000
SINGLE_JOBS, LISTINGS = 9, 9
TIMEOUT_SECONDS = 300


def run(*command: str) -> str:
    return subprocess.check_output(command, text=True, cwd=tempfile.gettempdir())


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the jobs did not all run")
        time.sleep(0.1)


class TimedJobs:
    """Jobs that each write down the time at which they ran."""

    def __init__(self, directory: Path, then: str = "") -> None:
        with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
            self.times = Path(file.name)
        self.script = self.times.with_suffix(".sh")
        stamp = f"LC_ALL=C; echo $EPOCHREALTIME >> {self.times}"
        self.script.write_text(f"#!/bin/bash\n{stamp}\n{then}\n")

    def submit(self, *options: str) -> str:
        usual = ("--parsable", "-o", "/dev/null", "-t", "1")
        return run("sbatch", *usual, *options, str(self.script)).strip()

    def stamps(self, count: int) -> list[float]:
        wait_until(lambda: self.times.read_text().count("\n") >= count)
        return sorted(map(float, self.times.read_text().split()))

    def results(self, count: int) -> list[float]:
        """Wait for the queue to empty, and return the times at which the jobs ran."""
        self.stamps(count)
        wait_until(lambda: not run("squeue", "-h"))
        if len(found := self.stamps(count)) != count:
            raise RuntimeError(f"{len(found)} jobs ran, not {count}")
        return found


def milliseconds_to_start(jobs: TimedJobs) -> float:
    delays = []
    for done in range(SINGLE_JOBS):
        time.sleep(random.uniform(0.5, 1.5))  # So as not to fall into step with a scheduler's tick.
        asked = time.time()
        jobs.submit()
        delays.append(jobs.stamps(done + 1)[-1] - asked)
    return 1000 * statistics.median(delays)


def array_tasks_a_second(jobs: TimedJobs) -> float:
    asked = time.time()
    jobs.submit(f"--array=1-{ARRAY_TASKS}")
    return ARRAY_TASKS / (jobs.results(ARRAY_TASKS)[-1] - asked)


def milliseconds_a_hop(jobs: TimedJobs) -> float:
    first = last = jobs.submit("--hold")
    for _ in range(CHAIN_JOBS - 1):
        last = jobs.submit(f"--dependency=afterok:{last}")
    run("scontrol", "release", first)
    return 1000 * statistics.mean(b - a for a, b in pairwise(jobs.results(CHAIN_JOBS)))


def milliseconds_a_call(jobs: TimedJobs) -> float:
    """Time `sbatch` calls made one after another, while the earlier calls' jobs run."""
    taken = [milliseconds(jobs.submit) for _ in range(CALLS)]
    jobs.results(CALLS)
    return statistics.median(taken)


def behind_a_backlog(directory: Path, rounds: int) -> Iterator[tuple[str, float]]:
    """One core is taken for an hour, and the waiting jobs need all. Small ones are backfilled."""
    blocker, blocked = TimedJobs(directory, "exec sleep 3000"), TimedJobs(directory)
    first = blocker.submit("-t", "60")
    blocker.stamps(1)
    with ThreadPoolExecutor(2) as pool:
        ids = [*pool.map(lambda _: blocked.submit("-t", "60", "-c", str(CORES)), range(WAITING))]
    for _ in range(rounds):
        if (listed := run("squeue", "-h", "-t", "PD").count("\n")) != WAITING:
            raise RuntimeError(f"{listed} jobs wait, not {WAITING}")
        taken = [milliseconds(lambda: run("squeue")) for _ in range(LISTINGS)]
        yield "squeue with 5,000 waiting, ms", statistics.median(taken)
        yield "backfill start behind 5,000, ms", milliseconds_to_start(TimedJobs(directory))
    run("scancel", *ids)
    run("scancel", first)
    blocked.results(0)


ON_AN_EMPTY_SITE = {
    "array of 1,000, tasks/s": array_tasks_a_second,
    "submission to first instruction, ms": milliseconds_to_start,
    "hop in a chain, ms": milliseconds_a_hop,
    "one sbatch call, ms": milliseconds_a_call,
}


def figures(rounds: int = 1) -> Iterator[tuple[str, float]]:
    """Each measure's name and figure, once for each round."""
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(rounds):
            for name, measure in ON_AN_EMPTY_SITE.items():
                yield name, measure(TimedJobs(Path(directory)))
        yield from behind_a_backlog(Path(directory), rounds)


def main() -> None:
    for name, figure in figures():
        print(f"{name}: {figure:.1f}", flush=True)


if __name__ == "__main__":
    main()
