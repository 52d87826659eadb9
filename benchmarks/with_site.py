"""Run a command against a fresh site that is set up as a real one is.

    python -m benchmarks.with_site COMMAND [ARGUMENT ...]

The site has PostgreSQL with durable commits, and one node of 16 cores behind a private sshd.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.profiles import hide_own_profile
from tests.support.servers import Postgres
from tests.support.site import Site


@contextmanager
def fresh_site() -> Iterator[Site]:
    """Yield a site that is not yet up. The caller may put files in its directory's parent."""
    hide_own_profile()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairway-")))
        root.chmod(0o755)
        stack.callback((postgres := Postgres(root / "postgres")).stop)
        stack.callback((site := Site(root / "site", postgres.new_database())).close)
        del site.environment["FAIRWAY_WEB_WORKERS"]
        yield site
        if "Traceback" in (log := site.log()):
            sys.exit(log)


def real_node(site: Site, cores: int = 16) -> str:
    """The site file's entry for a node behind the site's private sshd."""
    size = f'cpus = {cores}\nmem = "{4 * cores}GB"'
    return f'[[nodes]]\nname = "n01"\n{size}\n{site.node_keys(ssh=True)}'


@contextmanager
def running_site(cores: int = 16) -> Iterator[Site]:
    with fresh_site() as site:
        yield site.up(real_node(site, cores))


def main(command: list[str]) -> int:
    with running_site() as site:
        path = f"{site.home}/bin:{os.environ['PATH']}"
        return subprocess.call(command, env={**os.environ, "PATH": path})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
