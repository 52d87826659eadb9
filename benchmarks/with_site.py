"""Run a command against a fresh site that is set up as a real one is.

    python -m benchmarks.with_site COMMAND [ARGUMENT ...]

The site has PostgreSQL with durable commits, and one node of 16 cores behind a private sshd.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support.servers import Postgres
from tests.support.site import Site


def main(command: list[str]) -> int:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairway-")))
        root.chmod(0o755)
        postgres = Postgres(root / "postgres")
        stack.callback(postgres.stop)
        site = Site(root / "site", postgres.new_database())
        stack.callback(site.close)
        del site.environment["FAIRWAY_WEB_WORKERS"]
        site.up(f'[[nodes]]\nname = "n01"\ncpus = 16\nmem = "64GB"\n{site.node_keys(ssh=True)}')
        path = f"{site.home}/bin:{os.environ['PATH']}"
        status = subprocess.call(command, env={**os.environ, "PATH": path})
        if "Traceback" in (log := site.log()):
            print(log, file=sys.stderr)
        return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
