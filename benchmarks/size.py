"""A site of 1,000 nodes with 100,000 waiting jobs and a million finished, and one a tenth of that.

    python -m benchmarks.size [WAITING_JOBS ...]

All nodes but one are stand-ins, reached without SSH: see stand_ins.py, and large_site.py for the
jobs. The jobs that are timed really run, on a node behind sshd. PostgreSQL's commits are durable.
"""

import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import requests

from benchmarks import large_site, processes
from benchmarks.with_site import running_site
from tests.support.site import Shell, Site
from tests.support.waiting import until

NODES, FINISHED_FOR_EACH_WAITING = 1000, 10
DEFAULT_SIZES = (10_000, 100_000)  # Waiting jobs.
STARTS, LISTS, ARRAY_TASKS, ARRAYS, STORM_CLIENTS = 60, 10, 1000, 5, 2


def run_jobs(shell: Shell, count: int = 1) -> float:
    """Seconds from calling `sbatch` to the first instruction of the last task."""
    with tempfile.NamedTemporaryFile(dir=shell.directory) as file:
        times, script = Path(file.name), f"#!/bin/bash\necho $EPOCHREALTIME >> {file.name}\n"
        asked = time.time()
        array = f"-a 1-{count}" if count > 1 else ""
        shell(f"sbatch -o /dev/null -t 1 {array}", script)
        until(lambda: times.read_text().count("\n") == count, "the jobs", 200)
        return max(map(float, times.read_text().split())) - asked


def sample(measure: Callable[[], float], count: int) -> str:
    """Measure at random moments, and summarise the results."""
    found = []
    for _ in range(count):
        time.sleep(random.uniform(0.05, 0.45))
        found.append(1000 * measure())
    late = sorted(found)[(count * 95 - 1) // 100]
    median, worst = statistics.median(found), max(found)
    return f"median {median:.0f} ms, 95% within {late:.0f}, worst {worst:.0f}, of {count}"


def timed(action: Callable[[], object]) -> Callable[[], float]:
    def measure() -> float:
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    return measure


def array_rate(shell: Shell) -> float:
    return ARRAY_TASKS / statistics.median(run_jobs(shell, ARRAY_TASKS) for _ in range(ARRAYS))


@contextmanager
def beside(shell: Shell, commands: list[str]) -> Iterator[None]:
    running = [
        subprocess.Popen(["bash", "-c", command], env=shell.environment, start_new_session=True)
        for command in commands
    ]
    try:
        yield
    finally:
        for process in running:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def busy_seconds() -> float:
    """The time for which this machine's CPUs have been busy, in all."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:8]]
    return (sum(ticks) - ticks[3] - ticks[4]) / os.sysconf("SC_CLK_TCK")


def storm(shell: Shell) -> None:
    """Each client keeps one process busy at a time, as each hog does."""
    loads = {
        "clients that call `qstat -u` without pause": "qstat -u user7 >/dev/null",
        "CPU hogs": ":",
    }
    for name, command in loads.items():
        with beside(shell, [f"while :; do {command}; done"] * STORM_CLIENTS):
            began, used = time.monotonic(), busy_seconds()
            starts = sample(lambda: run_jobs(shell), STARTS // 2)
            cores = (busy_seconds() - used) / (time.monotonic() - began)
        print(f"  a start beside {STORM_CLIENTS} {name}, with {cores:.1f} cores busy: {starts}")


def lists(site: Site, shell: Shell) -> None:
    with requests.Session() as session:
        session.trust_env = False
        session.get(site.link).raise_for_status()
        page = timed(lambda: session.get(f"{site.url}/jobs/").raise_for_status())
        print(f"  the job list: {sample(page, LISTS)}")
    if not (count := shell("squeue -h -u user7").count("\n")):
        raise RuntimeError("squeue -u lists no jobs")
    print(f"  squeue -u, {count} jobs: {sample(timed(lambda: shell('squeue -u user7')), LISTS)}")


def takeover(site: Site, shell: Shell) -> float:
    os.kill(processes.loop_of(site), signal.SIGKILL)
    return run_jobs(shell)


def measure(site: Site, *, with_storm: bool) -> float:
    """Print the site's figures, and return the rate at which it runs an array."""
    shell, loop = Shell(site, site.directory.parent), processes.loop_of(site)
    waiting, running = (large_site.jobs(site, state) for state in ("queued", "running"))
    finished = large_site.query_value(site, "SELECT count(ended_at) FROM scheduling_job")
    print(f"{NODES - 1} stand-in nodes and a real one;", end=" ")
    print(f"{waiting:,} jobs waiting, {running:,} running and {finished:,} finished")
    began, used = time.monotonic(), processes.cpu_seconds(loop)
    print(f"  a small job starts: {sample(lambda: run_jobs(shell), STARTS)}")
    share = (processes.cpu_seconds(loop) - used) / (time.monotonic() - began)
    print(f"  meanwhile the loop uses {share:.0%} of a core")
    lists(site, shell)
    print(f"  an array runs at {(rate := array_rate(shell)):.0f} tasks a second")
    if with_storm:
        storm(shell)
    now, peak = (processes.megabytes(loop, name) for name in ("VmRSS", "VmHWM"))
    print(f"  the loop holds {now:.0f} MB, and has held {peak:.0f} at most")
    print(
        f"  from killing the leader to its successor's first start: {takeover(site, shell):.1f} s"
    )
    return rate


def measure_empty() -> float:
    with running_site() as site:
        shell = Shell(site, site.directory.parent)
        print(f"An empty site\n  a small job starts: {sample(lambda: run_jobs(shell), LISTS)}")
        print(f"  an array runs at {(rate := array_rate(shell)):.0f} tasks a second")
    return rate


def main(sizes: tuple[int, ...]) -> None:
    """A shared machine's speed drifts, so each large site is measured between two empty ones."""
    before = measure_empty()
    for waiting in sizes:
        with large_site.large_site(NODES, waiting, FINISHED_FOR_EACH_WAITING * waiting) as site:
            rate = measure(site, with_storm=waiting == max(sizes))
        after = measure_empty()
        print(f"The large site's array ran at {2 * rate / (before + after):.0%} of the empty ones'")
        before = after


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main(tuple(map(int, sys.argv[1:])) or DEFAULT_SIZES)
