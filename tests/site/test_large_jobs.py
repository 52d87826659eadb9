"""A job whose script and environment are too large to go in its launch requests."""

import pytest


@pytest.mark.both_setups
def test_each_task_gets_the_whole_script_and_its_variables(sh):
    check = 'echo $(wc -c < "$0") ${#LARGE} "$1" $SLURM_ARRAY_TASK_ID\nexit\n'
    sh.write("large.sh", script := f"#!/bin/bash\n{check}" + "# padding\n" * 400_000)
    job = sh.submit("sbatch -a 1-3 -o out.%a large.sh 'two words'", LARGE="a" * 100_000)
    assert sh.site.wait(job)["state"] == "completed"
    for index in (1, 2, 3):
        assert sh.read(f"out.{index}") == f"{len(script)} 100000 two words {index}\n"
