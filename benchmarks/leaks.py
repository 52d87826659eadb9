"""Whether memory and open descriptors stay flat while a site works.

    python -m benchmarks.leaks [MINUTES]

The site has PostgreSQL and one node behind sshd. In each round, real jobs come by `sbatch`, `qsub`
and the API, and pages and listings are asked for. Processes are measured between rounds, once the
queue is empty.
"""

import statistics
import sys
import time
from collections import defaultdict

import requests

from benchmarks import large_site, processes
from benchmarks.with_site import running_site
from tests.support.site import Shell, Site
from tests.support.waiting import until

ROUND_SECONDS, PARTS = 5, 4
FLAT_SHARE, FLAT_DESCRIPTORS = 0.02, 2  # The most growth, from the second part to the last.
Use = tuple[float, int]  # Megabytes and descriptors.


def work(site: Site, shell: Shell, browser: requests.Session, number: int) -> None:
    """No two rounds' jobs are alike, so that whatever is remembered of each job class adds up."""
    own = f"-J round{number} -t {number + 1} --mem {100 + number}M -o /dev/null"
    array = shell.submit(f"sbatch {own} -a 1-20 --wrap true")
    shell(f"sbatch {own} -d afterok:{array} -c 16 --wrap 'srun -n 1 true'")
    cancelled = shell.submit(f"sbatch {own} --wrap 'sleep 100'")
    shell("qsub -o /dev/null -e /dev/null", "exit 1\n")
    listed = [{"script": f"#!/bin/sh\n#SBATCH {own}\necho {n}\n"} for n in range(3)]
    site.api("POST", "jobs/", json=listed).raise_for_status()
    site.api("GET", "jobs/").raise_for_status()
    for path in ("/", "/jobs/", f"/jobs/{array}/"):
        browser.get(site.url + path).raise_for_status()
    shell(f"qstat && sinfo && sacct -j {array} && scancel {cancelled}")
    shell(f"srun -t {number + 1} true")
    until(lambda: not shell("squeue -h"), "the round's jobs")


def uses(site: Site) -> dict[str, Use]:
    cluster, web, gateway = processes.children(site.process.pid)
    loop, daemon = processes.loop_of(site), processes.daemon_of(site)
    groups = {
        "the loop": [loop],
        "the rest of its cluster": [pid for pid in processes.process_tree(cluster) if pid != loop],
        "the web workers": processes.children(web),
        "the gateway": [gateway],
        "the agent's daemon": [daemon],
        "its idle shepherd": processes.children(daemon),
    }
    return {
        name: (sum(map(processes.megabytes, pids)), sum(map(processes.descriptors, pids)))
        for name, pids in groups.items()
    }


def summary(samples: list[Use]) -> str:
    """The median of each part of the run. In the first, code is loaded and caches fill."""
    size = len(samples) / PARTS
    parts = [samples[int(n * size) : int((n + 1) * size)] for n in range(PARTS)]
    memory, files = ([statistics.median(use[k] for use in part) for part in parts] for k in (0, 1))
    is_flat = memory[-1] <= memory[1] * (1 + FLAT_SHARE)
    is_flat &= files[-1] <= files[1] + FLAT_DESCRIPTORS
    return (
        f"{', '.join(f'{n:.1f}' for n in memory)} MB;"
        f" {', '.join(f'{n:.0f}' for n in files)} descriptors; {'flat' if is_flat else 'GROWING'}"
    )


def main(minutes: float = 20) -> None:
    samples = defaultdict[str, list[Use]](list)
    with running_site() as site, requests.Session() as browser:
        shell, browser.trust_env = Shell(site, site.directory.parent), False
        browser.get(site.link).raise_for_status()
        # As a browser does, try again if the server has just closed an idle connection.
        browser.mount("http://", requests.adapters.HTTPAdapter(max_retries=1))
        began, rounds = time.monotonic(), 0
        while rounds < PARTS or time.monotonic() - began < 60 * minutes:
            work(site, shell, browser, rounds := rounds + 1)
            daemon = processes.daemon_of(site)
            until(
                lambda pid=daemon: len(processes.children(pid)) <= 1, "the idle shepherds to exit"
            )
            for name, use in uses(site).items():
                samples[name].append(use)
            time.sleep(max(0, began + rounds * ROUND_SECONDS - time.monotonic()))
        runs = large_site.query_value(site, "SELECT count(*) FROM scheduling_attempt")
    print(f"{runs:,} tasks in {minutes:g} minutes; medians of each {minutes / PARTS:g} minutes")
    for name, found in samples.items():
        print(f"  {name}: {summary(found)}")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
