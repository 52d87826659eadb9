"""Time srun: one short step beside Slurm's, a step on many nodes, and a farm of waiting steps."""

import argparse
import os
import statistics
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks import links, slurm, starts
from benchmarks.with_site import fresh_site, running_site
from tests.support.site import Site

ROUNDS = 40
WAITING_STEPS = 300
FARM_STEPS = 1000
LINES = 5_000_000
# It prints the seconds that each of some runs of a command took.
_TIMED = """#!/bin/bash
export LC_ALL=C
timed() {
    for _ in $(seq $1); do
        began=$EPOCHREALTIME; eval "$2" || exit 1; echo "$began $EPOCHREALTIME"
    done
}
"""


def run_job(variables: Mapping[str, str], options: str, script: str) -> list[str]:
    """Run a script as a job that must succeed, and return the lines of its output."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "job").write_text(_TIMED + script)
        command = ["sbatch", "--wait", "-o", "out", "-e", "errors", *options.split(), "job"]
        environment = {**os.environ, **variables}
        done = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{done.stderr}\n{Path(directory, 'errors').read_text()[-2000:]}")
        return Path(directory, "out").read_text().splitlines()


def median_seconds(variables: Mapping[str, str], options: str, command: str, rounds: int) -> float:
    lines = run_job(variables, options, f"timed {rounds} '{command}'\n")
    return statistics.median(float(end) - float(start) for start, end in map(str.split, lines))


def on_one_node(variables: Mapping[str, str]) -> dict[str, float]:
    farm = f"seq {FARM_STEPS} | xargs -P 32 -I @ srun -Q -n1 --exact true"
    output = f"srun -n4 seq {LINES} | wc -l > /dev/null"
    return {
        "srun -n2 true, ms": 1000 * median_seconds(variables, "-n2", "srun -n2 true", ROUNDS),
        f"{FARM_STEPS:,} steps on 16 cores, s": median_seconds(variables, "-n16", farm, 1),
        f"{4 * LINES:,} lines of output, s": median_seconds(variables, "-n4", output, 1),
    }


def megabytes_of_waiting_steps(variables: Mapping[str, str]) -> float:
    """Return the peak memory of a job of 2 GB, in which one step runs while the others wait."""
    script = f"""
        srun sh -c 'until [ -e open ]; do sleep .1; done' &
        until [ $(squeue -hs -j $SLURM_JOB_ID | wc -l) = 2 ]; do sleep .1; done
        for _ in $(seq {WAITING_STEPS}); do srun echo ran 2>>waiting >>ran & done
        until [ $(grep -c retrying waiting) = {WAITING_STEPS} ]; do sleep .1; done
        sleep 6  # The job's memory is sampled every few seconds.
        touch open; wait
        [ $(wc -l < ran) = {WAITING_STEPS} ] && sstat -nP -j $SLURM_JOB_ID.batch -o MaxRSS
    """
    return int(run_job(variables, "-n1 --mem=2G", script)[0].removesuffix("K")) / 1024


def commands_of(site: Site) -> dict[str, str]:
    return {"PATH": f"{site.home}/bin:{os.environ['PATH']}"}


def compare_with_slurm() -> None:
    with running_site(starts.CORES) as site:
        ours = on_one_node(commands_of(site))
        megabytes = megabytes_of_waiting_steps(commands_of(site))
    theirs = {}
    if slurm.is_usable():
        with slurm.running() as variables:
            theirs = on_one_node(variables)
    print(f"{'':40}{'Fairway':>9}" + (f"{'Slurm':>9}{'ratio':>7}" if theirs else ""))
    for name, figure in ours.items():
        beside = f"{theirs[name]:9.1f}{figure / theirs[name]:7.2f}" if theirs else ""
        print(f"{name:40}{figure:9.1f}{beside}")
    print(f"{WAITING_STEPS} waiting sruns took {megabytes:.0f} MB, in a job of 2 GB")


def on_many_nodes(count: int) -> None:
    """Each node is a real agent behind sshd, and all share this machine's cores."""
    with fresh_site() as site:
        links.connect(site, count)
        for nodes in sorted({max(count // share, 1) for share in (8, 4, 2, 1)}):
            seconds = median_seconds(commands_of(site), f"-N{nodes}", "srun true", rounds=7)
            print(f"srun true on {nodes:3} nodes: {seconds:5.2f} s,", end=" ")
            print(f"{1000 * seconds / nodes:.1f} ms for each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=64, help="of the widest step; 0 for none")
    nodes = parser.parse_args().nodes
    compare_with_slurm()
    if nodes:
        on_many_nodes(nodes)


if __name__ == "__main__":
    main()
