"""Runs seeds until the given totals are reached, and prints the true totals.

    python -m tests.simulation --jobs 1000000 --faults 10000 --processes 2
    python -m tests.simulation --profile small --seed 17 -v

The database is SQLite, or the PostgreSQL server whose URL is in FAIRWAY_TEST_DATABASE.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait

import django
from django.db import connection

from tests.simulation.profiles import PROFILES

# Large seeds bring most of the jobs, and small ones the rare combinations.
MIX = ("large", "large", "small")


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--seed", type=int, default=0, help="the first seed (0)")
    add("--seeds", type=int, default=1, help="run at least so many seeds (1)")
    add("--jobs", type=int, default=0, help="go on until so many jobs have been submitted")
    add("--faults", type=int, default=0, help="go on until so many faults have happened")
    add("--profile", choices=PROFILES, help="only this profile, in place of a mix")
    add("--processes", type=int, default=1, help="how many seeds run at once (1)")
    add("--keep-going", action="store_true", help="go on after a seed has failed")
    add("-v", "--verbose", action="store_true", help="print every action")
    return parser.parse_args()


def run_seed(seed, profile, verbose):
    """Return the seed's `Outcome` or else the text of its failure, and the CPU time it took."""
    from tests.simulation.simulation import SeedFailedError, Simulation  # It needs Django.

    began = time.process_time()
    try:
        outcome = Simulation(seed, PROFILES[profile], verbose).run()
    except SeedFailedError:
        outcome = traceback.format_exc()
    gc.collect()
    return outcome, time.process_time() - began


def run_seeds(options):
    """Run seeds in forked processes, which inherit the migrated database. Return the failures."""
    totals, faults = Counter(), Counter()
    seeds = itertools.count(options.seed)
    running = {}
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("fork")) as pool:
        while True:
            wants_more = (
                totals["seeds"] + totals["failures"] + len(running) < options.seeds
                or totals["jobs"] < options.jobs
                or faults.total() < options.faults
            ) and (options.keep_going or not totals["failures"])
            if wants_more and len(running) < options.processes:
                seed = next(seeds)
                profile = options.profile or MIX[seed % len(MIX)]
                running[pool.submit(run_seed, seed, profile, options.verbose)] = seed, profile
                continue
            if not running:
                break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                count_seed(*running.pop(future), *future.result(), totals, faults)
    print_totals(totals, faults)
    return totals["failures"]


def count_seed(seed, profile, outcome, seconds, totals, faults):
    if isinstance(outcome, str):
        totals["failures"] += 1
        print(outcome, flush=True)
        return
    totals.update(outcome.totals, seeds=1, seconds=seconds)
    faults.update(outcome.faults)
    figures = f"{outcome.totals['jobs']:,} jobs, {outcome.faults.total():,} faults"
    print(f"seed {seed} ({profile}): {figures}, trace {outcome.trace[:16]}", flush=True)


def print_totals(totals, faults):
    print(f"\nOn {connection.vendor}, in {totals['seconds']:,.0f} seconds of CPU time:")
    for name in ("seeds", "steps", "jobs", "tasks", "attempts"):
        print(f"{totals[name]:>12,} {name}")
    print(f"{faults.total():>12,} faults")
    for kind, count in sorted(faults.items()):
        print(f"{count:>20,} {kind}")
    if totals["failures"]:
        print(f"{totals['failures']:>12,} more seeds FAILED, and are not in these totals")


def main():
    options = parse_options()
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    original_name = connection.settings_dict["NAME"]
    connection.creation.create_test_db(verbosity=0, autoclobber=True, serialize=False)
    connection.close()  # Django keeps a database in memory open, and closes any other.
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        return 1 if run_seeds(options) else 0
    finally:
        connection.creation.destroy_test_db(original_name, verbosity=0)


if __name__ == "__main__":
    sys.exit(main())
