"""How quickly jobs start, with whichever sbatch is on PATH. Run it on an idle one-node cluster."""

import random
import statistics
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path

SINGLE_JOBS, ARRAY_TASKS, CHAIN_JOBS = 20, 1000, 20


class Trial:
    """Jobs that each write down the time at which they ran."""

    def __init__(self, directory: Path) -> None:
        self.times = Path(tempfile.mkstemp(dir=directory)[1])
        self.script = self.times.with_suffix(".sh")
        self.script.write_text(f"#!/bin/bash\nLC_ALL=C; echo $EPOCHREALTIME >> {self.times}\n")

    def submit(self, *options: str) -> str:
        command = ["sbatch", "--parsable", "-o", "/dev/null", "-t", "1", *options, str(self.script)]
        return subprocess.check_output(command, text=True, cwd=self.times.parent).strip()

    def results(self, count: int) -> list[float]:
        while self.times.read_text().count("\n") < count or subprocess.check_output(
            ["squeue", "-h"]
        ):
            time.sleep(0.2)
        found = sorted(map(float, self.times.read_text().split()))
        if len(found) != count:
            raise RuntimeError(f"{len(found)} jobs ran, not {count}")
        return found


def milliseconds_to_start(trial: Trial) -> float:
    delays = []
    for done in range(SINGLE_JOBS):
        time.sleep(random.uniform(0.5, 2))  # So as not to fall into step with a scheduler's cycle.
        asked = time.time()
        trial.submit()
        delays.append(trial.results(done + 1)[-1] - asked)
    return 1000 * statistics.median(delays)


def array_tasks_a_second(trial: Trial) -> float:
    asked = time.time()
    trial.submit(f"--array=1-{ARRAY_TASKS}")
    return ARRAY_TASKS / (trial.results(ARRAY_TASKS)[-1] - asked)


def milliseconds_a_hop(trial: Trial) -> float:
    first = last = trial.submit("--hold")
    for _ in range(CHAIN_JOBS - 1):
        last = trial.submit(f"--dependency=afterok:{last}")
    subprocess.check_call(["scontrol", "release", first])
    return 1000 * statistics.mean(b - a for a, b in pairwise(trial.results(CHAIN_JOBS)))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        for measure in (milliseconds_to_start, array_tasks_a_second, milliseconds_a_hop):
            figure = measure(Trial(Path(directory)))
            print(f"{measure.__name__.replace('_', ' ')}: {figure:.1f}", flush=True)


if __name__ == "__main__":
    main()
