"""Measure the speed and size figures of docs/performance.md. Run it as root, on an idle machine.

Each part runs in a process of its own.
"""

import argparse
import importlib
import subprocess
import sys

PARTS = ("versus_slurm", "steps", "submission_rate", "size", "links", "leaks")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default, all")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    failed = False
    for module in (f"benchmarks.{part}" for part in parts):
        print(f"\n{importlib.import_module(module).__doc__.splitlines()[0]}", flush=True)
        failed |= subprocess.call([sys.executable, "-m", module]) != 0
    return failed


sys.exit(main())
