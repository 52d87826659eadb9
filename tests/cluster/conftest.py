"""A site of several hosts: n1 to n3, `island`, which cannot see users' files, and `login`."""

import functools
import subprocess
from pathlib import Path

import pytest

from tests.support import mpis
from tests.support.hosts import Network
from tests.support.site import Shell

HERE = Path(__file__).parent
SITE = """
[site]
name = "hub"
kill_delay = "00:00:02"
node_grace = "00:00:05"
[defaults]
mem = "400MB"
[[queues]]
name = "cpu"
nodes = ["n1", "n2", "n3"]
[[queues]]
name = "far"
nodes = ["island"]
[[parallel_environments]]
name = "mpi"
rule = "fill"
[[parallel_environments]]
name = "mpi_rr"
rule = "round_robin"
[[parallel_environments]]
name = "p2-mpisingle"
rule = "single"
[[parallel_environments]]
name = "mpifull"
rule = 2
queues = ["cpu"]
"""


class Cluster:
    def __init__(self, world):
        self.guest, self.files = world.guest(), world.directory()
        self.network = world.once("network", lambda: Network(world.path()), "close", HERE)
        self.site = world.new_site("postgresql").with_short_timers()
        key, hidden = self.site.public_key(), [self.files, self.guest.home]
        self.hosts = {name: self.network.host(name, key) for name in ("n1", "n2", "n3", "login")}
        self.hosts["island"] = self.network.host("island", key, hide=hidden)
        text = SITE + f'[[users]]\nname = "{self.guest.name}"\n'
        for name, host in self.hosts.items():
            size = "cpus = 0\nsubmit_host = true" if name == "login" else 'cpus = 2\nmem = "4GB"'
            text += f'[[nodes]]\nname = "{name}"\n{size}\n{host.keys}'
        self.site.up(text)

    def apply(self, text):
        self.site.apply(text)

    def close(self):
        self.site.close()

    def leftovers(self):
        """Processes of the guest's, TMPDIRs and cgroups, on any host."""
        found = subprocess.run(["pgrep", "-au", self.guest.name], capture_output=True, text=True)
        no_jobs = ("<defunct>", ".pyz files")  # The portal keeps its readers for a while.
        left = [line for line in found.stdout.splitlines() if not line.endswith(no_jobs)]
        for host in self.hosts.values():
            left += host.scratch.iterdir()
            spool = (host.spool / "identity").read_text().partition('"id":"')[2][:8]
            search = ["find", "/sys/fs/cgroup", "-name", f"fairway-{spool}-[0-9]*"]
            left += subprocess.run(search, capture_output=True, text=True).stdout.split()
        return left


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.needs("namespaces", "postgresql", "sshd", "cgroups"))


@pytest.fixture
def cluster(world):
    cluster = world.once("cluster", lambda: Cluster(world), "close", within=HERE)
    logged = cluster.site.log().count("Traceback")
    yield cluster
    cluster.site.clear()
    logs = [
        cluster.site.log(),
        *((h.spool / "agent.log").read_text() for h in cluster.hosts.values()),
    ]
    assert "".join(logs).count("Traceback") == logged, logs


@pytest.fixture
def user(cluster, request):
    """An ordinary user's shell on the portal's host, in a directory that the island lacks."""
    (directory := cluster.files / str(len(list(cluster.files.iterdir())))).mkdir()
    return Shell(cluster.site, directory, cluster.guest.name)


@pytest.fixture
def shell_on(cluster, user):
    def make(name, account=None):
        shell = Shell(cluster.site, user.directory, account or user.account, cluster.hosts[name])
        shell.environment["PATH"] = f"{cluster.hosts[name].spool}/bin:/usr/bin:/bin"
        return shell

    return make


@pytest.fixture(scope="session")
def built(world):
    return functools.cache(lambda name: mpis.build(name, world.directory()))


@pytest.fixture(params=mpis.OF_DEBIAN)
def mpi(request, built):
    return built(request.param)


@pytest.fixture(
    params=[
        name if name in mpis.OF_DEBIAN else pytest.param(name, marks=pytest.mark.needs("more mpis"))
        for name in mpis.ALL
    ]
)
def any_mpi(request, built):
    return built(request.param)
