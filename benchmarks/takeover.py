"""From `kill -9` of the leading controller to the first instruction of a job that the other starts.

python -m benchmarks.takeover
"""

import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.servers import Postgres
from tests.support.site import Shell, Site

ROUNDS = 6


def main() -> None:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairway-")))
        root.chmod(0o755)
        stack.callback((postgres := Postgres(root / "postgres")).stop)
        leader, standby = Site(root / "a", postgres.new_database()), Site(root / "b")
        stack.callback(leader.close)
        stack.callback(standby.close)
        leader.up(f'[[nodes]]\nname = "n01"\ncpus = 4\n{leader.node_keys(ssh=True)}')
        standby.join(leader).up()
        sh, delays = Shell(leader, root), []
        bystander = sh.begin("sbatch", f"#!/bin/sh\necho $$ >> pids\n{sh.barrier}")
        for _ in range(ROUNDS):
            killed = time.time()
            leader.down(signal.SIGKILL)
            Shell(standby, root).finish("sbatch -o started --wrap 'date +%s.%N'")
            delays.append(float(sh.read("started")) - killed)
            leader, standby = standby, leader.up()
        sh.open_barrier()
        state, runs = leader.wait(bystander)["state"], len(sh.read("pids").split())
        print(f"takeover: median {statistics.median(delays):.2f} s, longest {max(delays):.2f} s")
        print(f"the job that ran throughout: {state}, started {runs} time(s)")


if __name__ == "__main__":
    main()
