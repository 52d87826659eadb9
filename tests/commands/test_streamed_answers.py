"""Long answers on a running site: on the controller, from a node, over HTTP and to old clients."""

import os
import select
import signal
import socket
import urllib.request
from contextlib import ExitStack

import pytest

from nodes.agent.state.spool import short_path
from portal.client import wire
from tests.support.site import Shell

TASKS = 1000
WIDE = "squeue -rh -t PD -o '%i" + "%9999j" * 2 + "'"  # 20 MB: more than any buffer on its way.


@pytest.fixture
def routes(sh):
    """The prefix of a command for each way to the server. A large array is waiting."""
    # A node relays calls only for its jobs' owners.
    sh.site.wait(sh.submit("sbatch --wrap 'sleep 600'"), "running")
    return make_routes(sh)


def make_routes(sh):
    site = sh.site
    sh(f"sbatch -H -a 1-{TASKS} --wrap true")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    (sh.directory / "fairway.pyz").write_bytes(direct.open(f"{site.url}/fairway.pyz").read())
    token = site.fairway("token", sh.account).stdout.strip()
    prefixes = ["", f"env FAIRWAY_URL={site.url} FAIRWAY_TOKEN={token} python3 fairway.pyz "]
    return prefixes + [f"{path}/" for path in site.spool.glob("**/bin") if site.sshd]


def stopped_reader(stack, shell, command):
    """Start a command, and read only its first line."""
    process = stack.enter_context(shell.start(f"exec {command}"))
    stack.callback(process.kill)
    assert process.stdout.readline()
    return process


def test_stopped_readers_hold_up_nobody_and_get_the_whole_answer_later(sh, routes):
    assert len(routes) == 3 or not sh.site.sshd
    with ExitStack() as stack:
        stopped = [stopped_reader(stack, sh, prefix + WIDE) for prefix in routes * 2]
        assert sh("squeue -h -t PD").count("\n") == 1
        sh.finish("sbatch --wrap true")
        for process in stopped[: len(routes)]:
            assert (sum(1 for _ in process.stdout), process.wait()) == (TASKS - 1, 0)


def test_abandoned_listings_give_up_their_places(sh, routes):
    for prefix in routes:
        first_lines = sh(f"for i in $(seq 9); do {prefix}qstat -f -t | head -1 & done; wait")
        assert first_lines.count("Job Id") == 9
    assert sh("squeue -h -t PD").count("\n") == 1


def test_clients_that_have_connected_and_not_yet_sent_hold_up_nobody(sh):
    with ExitStack() as stack, short_path(str(sh.site.home / "run" / "socket")) as address:
        silent = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(60)]
        for client in silent:
            client.connect(address)
        sh("squeue")
        # Had it waited behind them, the server would have timed the first ones out by now.
        assert not select.select(silent, [], [], 0)[0]


def test_a_client_that_reads_only_whole_answers_gets_one(sh, routes):
    body = wire.pack([("name", b"squeue"), ("arguments", b"-rh\0-tPD\0-o%999i\0")])
    for path in (sh.site.home / "run" / name for name in ("socket", "lines")):
        with socket.socket(socket.AF_UNIX) as client, short_path(str(path)) as address:
            client.connect(address)
            client.sendall(b"POST / HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
            fields = wire.unpack(client.makefile("rb").read().partition(b"\r\n\r\n")[2])
        assert b"".join(text for name, text in fields if name == "stdout").count(b"\n") == TASKS
        assert fields[-2:] == [("exit", b"0"), ("end", b"")]


def test_an_answer_that_is_cut_off_fails_and_is_not_repeated(new_site, world):
    site = new_site().up()
    shell = Shell(site, world.directory())
    with ExitStack() as stack:
        stopped = [stopped_reader(stack, shell, prefix + WIDE) for prefix in make_routes(shell)]
        record = max((site.home / "private" / "processes" / "web").iterdir())  # The worker's.
        os.kill(int(record.name.rpartition("-")[2]), signal.SIGKILL)
        for process in stopped:
            ids = [line.split("wrap")[0] for line in process.stdout]
            assert len(set(ids)) == len(ids) < TASKS - 1
            assert process.wait() == 1
            assert process.stderr.read() == "squeue: the answer was cut short\n"
