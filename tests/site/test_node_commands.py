"""`fairway node add`, against real sshds. tests/loop has the other `fairway node` commands."""

import os
import pty
import shutil
import subprocess
import sys
import tomllib

import pytest

from nodes.agent.file_ops.server import sftp_server
from tests.support.hosts import Network
from tests.support.servers import Sshd
from tests.support.site import Shell
from tests.support.waiting import free_port, until

pytestmark = pytest.mark.needs("sshd")
RUN = 'eval "$SSH_ORIGINAL_COMMAND"'


@pytest.fixture
def site(new_site):
    """Not started."""
    site = new_site()
    site.key = site.public_key()
    return site


@pytest.fixture
def new_sshd(world, site):
    def make(key=None, **options):
        made.append(Sshd(world.path(), site.key if key is None else key, **options))
        return made[-1]

    made = []
    yield make
    site.close()
    for sshd in made:
        sshd.stop()


@pytest.fixture
def network(world, site):
    network = Network(world.path())
    yield network
    site.close()
    network.close()


def node(site, *arguments):
    command = site.command("node", *arguments)
    streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(command, env=site.environment, **streams)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def add(site, *arguments):
    return node(site, "add", "--yes", "--spool", site.spool, *arguments)


def refusal(done):
    assert done.returncode == 1, done
    return done.stderr


def exported(site, section="nodes"):
    tables = tomllib.loads(site.fairway("site", "export").stdout).get(section, [])
    return {table["name"]: table for table in tables}


def listed(site):
    return {line.split()[0]: line.split()[1:] for line in node(site, "list").stdout.splitlines()}


def fingerprint(sshd):
    command = ["ssh-keygen", "-lf", sshd.directory / "host_key.pub"]
    return subprocess.check_output(command, text=True).split()[1]


def with_python(world, script):
    """Settings for an sshd whose python3 is this script, or is missing."""
    directory = world.directory()
    for program in ("sh", "id"):
        (directory / program).symlink_to(shutil.which(program))
    if script:
        (directory / "python3").write_text(f"#!/bin/sh\n{script}\n")
        (directory / "python3").chmod(0o755)
    sftp = f'[ "$SSH_ORIGINAL_COMMAND" = sh ] || exec {sftp_server()}'
    return f"ForceCommand {sftp}; PATH={directory}; {RUN}"


def local_nodes(*names):
    return "".join(f'[[nodes]]\nname = "{name}"\nlocal = true\ncpus = 1\n' for name in names)


def test_a_host_joins_a_running_site_and_adding_it_again_disturbs_nothing(world, site, new_sshd):
    sshd, sh = new_sshd(), Shell(site, world.directory())
    site.up(
        local_nodes("old") + '[[queues]]\nname = "all"\n[[queues]]\nname = "q"\nnodes = ["old"]'
    )
    options = ["--queue", "q", "--queue", "all", "--feature", "fast", "--scratch", site.scratch]
    done = add(site, sshd.login, "--name", "new", *options)
    assert done.returncode == 0 and fingerprint(sshd) in done.stdout, done
    assert f"new: added, with {len(os.sched_getaffinity(0))} core" in done.stdout
    queues = exported(site, "queues")
    assert (sorted(queues["q"]["nodes"]), queues["all"].get("nodes", [])) == (["new", "old"], [])
    job_id = sh.begin("sbatch -p q -C fast -o out", f"#!/bin/sh\n{sh.barrier}echo $TMPDIR")
    before = exported(site)

    again = node(site, "add", sshd.login)
    assert again.returncode == 0 and "new: already a node" in again.stdout, again
    moved = node(site, "add", sshd.login, "--spool", world.path())
    assert "its running jobs would be lost" in refusal(moved)
    assert "it is the node new already" in refusal(add(site, sshd.login, "--name", "twin"))

    assert exported(site) == before and site.log().count("node new is connected") == 1
    assert listed(site)["new"][:2] == ["up", "1"]
    sh.open_barrier()
    assert site.wait(job_id)["state"] == "completed"
    assert sh.read("out").startswith(f"{site.scratch}/")


def test_a_key_is_trusted_only_when_confirmed_and_is_never_replaced(site, new_sshd):
    sshd, other = new_sshd(), new_sshd()
    arguments = ["add", sshd.login, "--name", "n01", "--spool", str(site.spool)]

    def answering(answer):
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        command, environment = site.command("node", *arguments), site.environment
        with open(ours), open(theirs) as terminal:
            streams = {"stdin": terminal, "stderr": terminal, "stdout": subprocess.PIPE}
            done = subprocess.run(command, env=environment | {"TERM": "xterm"}, **streams)
            assert b"Fetching host keys" in os.read(ours, 1 << 16)
        assert b"Trust 1 host key?" in done.stdout
        return done.returncode

    unasked = node(site, *arguments)
    assert "--yes" in refusal(unasked) and fingerprint(sshd) in unasked.stdout
    assert (answering(b"\n"), exported(site)) == (1, {})
    assert "Accepted" not in (sshd.directory / "log").read_text()
    assert answering(b"y\n") == 0 and not site.spool.exists()

    sshd.stop()
    shutil.copy(other.directory / "host_key", sshd.directory)
    (sshd.directory / "host_key.pub").unlink()
    sshd.start()
    assert f"{fingerprint(other)} is not the pinned one" in refusal(add(site, sshd.login))
    assert exported(site)["n01"]["host_key"] == sshd.host_key


def test_each_failing_host_is_listed_with_what_it_lacks_and_the_good_one_is_added(
    world, site, new_sshd
):
    hosts = {
        "does not resolve": "no..name",
        "no sshd listens": f"127.0.0.1:{free_port()}",
        f"authorized_keys there: {site.key.strip()}": new_sshd(key="").login,
        "no python3": new_sshd(settings=with_python(world, "")).login,
        "Python 3.6.8 is too old": new_sshd(settings=with_python(world, "echo 3.6.8")).login,
        "does not run (?[2Jno)": new_sshd(settings=with_python(world, r"printf '\033[2Jno'")).login,
        "no working SFTP subsystem": new_sshd(sftp=False).login,
        r"prints text ('Hi\n')": new_sshd(settings=f"ForceCommand echo Hi; {RUN}").login,
        "runs no commands": new_sshd(settings="ForceCommand false").login,
    }
    good, namesake = new_sshd(), new_sshd()
    hosts["give it a --name"] = namesake.login
    *lines, last = refusal(add(site, good.login, *hosts.values())).splitlines()
    said = dict(line.split(": ", 1) for line in lines)
    for words, host in hosts.items():
        assert words in said[host.removeprefix("root@")]
    assert last == "fairway: 10 of 11 hosts could not be added"
    assert [table["ssh"] for table in exported(site).values()] == [good.login]


def test_a_spool_or_scratch_that_cannot_be_used_is_named(world, site, new_sshd):
    sshd, shared = new_sshd(), world.directory()
    (file := world.path()).touch()
    said = refusal(node(site, "add", "-y", sshd.login, "--spool", file, "--scratch", file / "x"))
    for place in ("spool", "scratch"):
        assert f"its {place} cannot be used ({file}: Not a directory)" in said
    shared.chmod(0o777)
    assert "writable by no other" in refusal(node(site, "add", "-y", sshd.login, "--spool", shared))
    assert exported(site) == {}


def test_a_host_is_added_with_warnings_of_its_clock_accounts_and_queues(world, site, new_sshd):
    text = '[[users]]\nname = "not-there"\n[[queues]]\nname = "q"\nnodes = ["old"]\n'
    site.fairway("site", "apply", site.site_file(local_nodes("old") + text))
    hour_ahead = "import time; now = time.time; time.time = lambda: now() + 3600"
    site.program = [sys.executable, "-c", f"{hour_ahead}; from portal.cli import main; main()"]
    done = add(site, new_sshd().login, "--name", "new")
    assert done.returncode == 0 and "new" in exported(site), done
    for words in ("seconds behind", "no Unix account for not-there", "it is in no queue"):
        assert words in done.stderr


@pytest.mark.needs("namespaces")
def test_a_range_of_hosts_and_a_login_host(world, site, network):
    hosts = [network.host(name, site.key, hide=["/var/spool"]) for name in ("c1", "c2", "login1")]
    subnet = network.address.rpartition(".")[0]
    assert node(site, "add", "-y", f"{subnet}.[2-3]").returncode == 0
    done = node(site, "add", "-y", hosts[2].address, "--login-host")
    commands = done.stdout.partition("users put ")[2].split()[0]
    assert hosts[2].run(f"test -d {commands.removesuffix('/bin')}/code").returncode == 0
    login1 = exported(site)["login1"]
    assert (login1["cpus"], login1["submit_host"]) == (0, True)
    assert listed(site)["c1"][0] == "unknown"

    sh = Shell(site.up(), world.directory())
    assert [listed(site)[host.name][0] for host in hosts] == ["up", "up", "login"]
    sh.finish("sbatch -w c2 -o out --wrap hostname")
    assert sh.read("out") == "c2\n"


@pytest.mark.needs("namespaces")
def test_a_host_without_root_or_an_sftp_server_is_added_with_warnings(world, site, network):
    host = network.host("plain", site.key)
    guest = world.guest().name
    subprocess.run(["/usr/sbin/usermod", "-p", "*", guest], check=True)  # sshd bars a locked one.
    login = f"{guest}@{host.address}"
    assert "Permission denied" in refusal(node(site, "add", "-y", login, "--scratch", host.scratch))
    programs, without = os.path.dirname(sftp_server()), world.path()
    shutil.copytree(programs, without, symlinks=True, ignore=lambda *_: ["sftp-server"])
    host.run(f"mount --bind {without} {programs}").check_returncode()
    done = node(site, "add", "-y", login)
    assert done.returncode == 0, done
    for words in ("neither root nor", "can make no cgroups", "no sftp-server"):
        assert words in done.stderr


@pytest.mark.needs("namespaces", "cgroups")
def test_where_systemd_runs_cgroups_are_tried_in_a_scope(world, site, network):
    """The stand-in for systemd-run gives a place that has no cgroups, unlike the session."""
    host = network.host("c1", site.key, hide=["/run", "/usr/local/bin"])
    script = """#!/bin/sh
        while [ "$1" != -- ]; do shift; done; shift
        exec unshare --mount sh -c 'mount -t tmpfs tmpfs /sys/fs/cgroup; exec "$@"' sh "$@"
    """
    stand_in = Shell(site, world.directory()).write("systemd-run", script)
    host.run(f"mkdir -p /run/systemd/system && cp {stand_in} /usr/local/bin").check_returncode()
    assert "and no cgroups" in add(site, host.address).stdout
    host.run("rmdir /run/systemd/system").check_returncode()
    assert "and cgroup v" in add(site, host.address).stdout


@pytest.mark.needs("namespaces")
def test_a_name_is_looked_up_and_its_first_part_names_the_node(site, network):
    head = network.host("head", site.key)
    network.host("c1.cluster.test", site.key)
    site.program = [*head.prefix(), *site.program]
    assert "the name c2.cluster.test does not resolve" in refusal(add(site, "c[1-2].cluster.test"))
    assert exported(site)["c1"]["ssh"] == "root@c1.cluster.test"


def test_a_node_from_slurm_conf_waits_until_it_is_added(world, site, new_sshd):
    sh, sshd = Shell(site.up(), world.directory()), new_sshd()
    conf = f"TmpFS={site.scratch}\nNodeName=c1 CPUs=3\nPartitionName=old Nodes=c1\n"
    site.fairway("import", "slurm-conf", sh.write("slurm.conf", conf), "--apply")
    until(lambda: "no login yet" in node(site, "list").stdout)
    job_id = sh.submit("sbatch -p old -o out --wrap 'echo $SLURMD_NODENAME $TMPDIR'")
    assert add(site, "--name", "c1", sshd.login).returncode == 0
    node(site, "resume", "c1")
    assert site.wait(job_id)["state"] == "completed"
    assert sh.read("out").startswith(f"c1 {site.scratch}/")
    assert exported(site)["c1"]["cpus"] == 3
