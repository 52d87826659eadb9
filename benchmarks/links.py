"""What idle SSH links cost the controller.

    python -m benchmarks.links [NODES]

Each node has a connection of its own to one sshd on loopback, and a real agent with its own spool.
"""

import sys
import time

from benchmarks import large_site, processes
from benchmarks.with_site import fresh_site
from tests.support.servers import Sshd
from tests.support.site import Site
from tests.support.waiting import until

SECONDS = 60  # Two of the periods in which each node's load is saved.
BATCH_SIZE = 40  # Agents that are installed together, on the controller's own cores.


def connect(site: Site, count: int) -> None:
    key = site.fairway("ssh-key").stdout
    # Another home, since a version manager in one's own shell profile can cost a second a login.
    settings = f"MaxStartups {2 * count}\nSetEnv HOME={site.directory}"
    site.sshd = Sshd(site.directory / "sshd", key, settings)
    keys = f'cpus = 1\nmem = "1GB"\nssh = "{site.sshd.login}"\nhost_key = "{site.sshd.host_key}"\n'
    nodes = [f'[[nodes]]\nname = "n{n}"\n{keys}spool = "{site.spool}/n{n}"\n' for n in range(count)]
    site.up(nodes[0])
    connected = "SELECT count(*) FROM nodes_node WHERE connected"
    for some in (*range(BATCH_SIZE, count, BATCH_SIZE), count):
        site.fairway("site", "apply", site.site_file("".join(nodes[:some])))
        until(lambda some=some: large_site.query_value(site, connected) == some, "the nodes", 300)


def main(count: int = 200) -> None:
    with fresh_site() as site:
        connect(site, count)
        loop, logged = processes.loop_of(site), site.log()
        others = set(processes.process_tree(site.process.pid)) - {loop}
        began, before = time.monotonic(), {n: processes.cpu_seconds(n) for n in (loop, *others)}
        time.sleep(SECONDS)
        seconds = time.monotonic() - began
        share = {n: (processes.cpu_seconds(n) - used) / seconds for n, used in before.items()}
        if site.log() != logged:
            raise RuntimeError(f"the links were not idle:\n{site.log()}")
        print(f"{count} idle SSH links, over {SECONDS} s")
        print(f"  the loop, which holds them: {share[loop]:.1%} of a core", end=" ")
        print(f"and {processes.megabytes(loop):.0f} MB")
        print(f"  Fairway's other processes: {sum(share[n] for n in others):.1%} of a core")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
