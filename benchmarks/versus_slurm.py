"""Compare Fairway with a tuned Slurm, one after the other, by the measures of starts.py."""

import argparse
import os
import statistics
from collections import defaultdict
from collections.abc import Mapping
from unittest import mock

from benchmarks import slurm, starts
from benchmarks.with_site import running_site


def medians(variables: Mapping[str, str], rounds: int) -> dict[str, float]:
    found = defaultdict(list)
    with mock.patch.dict(os.environ, variables):
        for name, figure in starts.figures(rounds):
            found[name].append(figure)
    return {name: statistics.median(figures) for name, figures in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of which the median is given")
    rounds = parser.parse_args().rounds
    with running_site(starts.CORES) as site:
        ours = medians({"PATH": f"{site.home}/bin:{os.environ['PATH']}"}, rounds)
    theirs = {}
    if slurm.is_usable():
        with slurm.running() as variables:
            theirs = medians(variables, rounds)
    slurm_columns = f"{'Slurm':>9}{'ratio':>7}" if theirs else ""
    print(f"{'':40}{'Fairway':>9}{slurm_columns}")
    for name, figure in ours.items():
        beside = f"{theirs[name]:9.1f}{figure / theirs[name]:7.2f}" if theirs else ""
        print(f"{name:40}{figure:9.1f}{beside}")
    if not theirs:
        print("To compare with Slurm, install slurm-wlm and munge, and run this as root.")


if __name__ == "__main__":
    main()
