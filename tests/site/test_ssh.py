"""Links to hosts whose sshd stalls or refuses, or whose python3 is too old."""

import os
import shutil
import socket
import threading
from contextlib import ExitStack, closing, suppress

import paramiko
import pytest

from nodes.control import links, preflight
from nodes.ssh import keys, transport
from tests.support import needs
from tests.support.servers import ME, Sshd
from tests.support.waiting import until


class StallingServer(paramiko.ServerInterface):
    """An SSH server on loopback that never gets past one step."""

    def __init__(self, stack, host_key, step):
        self._stack, self._host_key, self._step = stack, host_key, step
        self.connections, self._over = 0, threading.Event()
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self._listener.getsockname()[1]
        stack.callback(self._listener.shutdown, socket.SHUT_RDWR)
        stack.callback(self._over.set)
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with suppress(OSError):
            while wire := self._stack.enter_context(self._listener.accept()[0]):
                self.connections += 1
                if self._step != "banner":
                    (server := paramiko.Transport(wire)).add_server_key(self._host_key)
                    server.start_server(threading.Event(), self)

    def _reach(self, step):
        if step == self._step:
            self._over.wait()

    def get_allowed_auths(self, username):
        return "publickey"

    def check_auth_publickey(self, username, key):
        self._reach("sign-in")
        return paramiko.AUTH_SUCCESSFUL

    def check_channel_request(self, kind, number):
        self._reach("channel")
        return paramiko.OPEN_SUCCEEDED

    def check_channel_exec_request(self, channel, command):
        self._reach("exec")
        self._kept = channel
        channel.sendall(b'{"present": false, "path": "/agent"}\n')
        channel.shutdown_write()
        return True

    def check_channel_subsystem_request(self, channel, name):
        self._reach("subsystem")
        self._kept = channel
        return True  # And nothing answers on it.


def downs(held):
    return [message["message"] for _, message in held.messages() if message["type"] == "down"]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("banner", "the handshake timed out"),
        ("sign-in", f"signing in as {ME} timed out"),
        ("channel", "Timeout opening channel"),
        ("exec", "did not answer the request for a command"),
        ("subsystem", "did not answer the request for SFTP"),
        ("sftp", "by SFTP timed out"),
    ],
)
def test_a_link_gives_up_a_step_that_stalls_and_tries_again(tmp_path, monkeypatch, step, cause):
    for name in ("CONNECT_SECONDS", "SILENCE_SECONDS", "REFUSED_SECONDS"):
        monkeypatch.setattr(transport, name, 0.5)
    key, said = keys.site_key(tmp_path / "key"), []
    with ExitStack() as stack:
        server, held = StallingServer(stack, key, step), links.Links(1)
        login = f"{ME}@127.0.0.1:{server.port}"
        stack.callback(held.set_targets, {})
        held.set_targets(
            {1: transport.Target("site", login, keys.public_line(key), "", tmp_path / "key")}
        )
        until(lambda: said.extend(downs(held)) or any(cause in text for text in said), lambda: said)
        until(lambda: server.connections > 1, "another try")
    assert not [text for text in said if "does not accept" in text]


@pytest.fixture
def reach(world, request):
    """Makes an sshd, and the target that leads to it."""

    def make(authorised=True, **options):
        public = keys.public_line(keys.site_key(key_file := world.directory() / "key"))
        sshd = Sshd(world.path(), public * authorised, **options)
        request.addfinalizer(sshd.stop)
        spool = str(world.path())
        return sshd, transport.Target("site", sshd.login, sshd.host_key, spool, key_file)

    return make


@pytest.mark.needs("new sshd")
def test_a_refused_key_is_not_tried_until_sshd_blocks_the_controller(reach, monkeypatch):
    sshd, target = reach(authorised=False, program=needs.NEW_SSHD)
    for _ in range(8):
        with pytest.raises(transport.SignInError, match="does not accept the site's key"):
            transport.connect(target)
    assert (sshd.directory / "log").read_text().count("authenticating user") <= 1

    def cause():
        return transport.query_agent(target, "inventory")["error"]

    def is_blocked():
        assert "does not accept the site's key" in cause()
        return "drop connection" in (sshd.directory / "log").read_text()

    # As if other programs on the controller had failed to sign in too.
    transport._refusals.clear()
    monkeypatch.setattr(transport, "REFUSED_SECONDS", 0)
    until(is_blocked, "the penalty")
    transport._refusals.clear()
    assert "PerSourcePenalties" in cause()


@pytest.mark.needs("sshd", "python3.9")
@pytest.mark.parametrize("has_python3", [True, False])
def test_a_newer_python_is_used_beside_an_old_one_or_none(world, reach, has_python3):
    programs = world.directory()
    for program in ("sh", "id"):
        (programs / program).symlink_to(shutil.which(program))
    (programs / "python3.9").symlink_to(needs.python("3.9"))
    if has_python3:
        old = "import sys; sys.version_info = (3, 6, 8); exec(sys.argv[sys.argv.index('-c') + 1])"
        (programs / "python3").write_text(f'#!/bin/sh\nexec python3.9 -c "{old}" x "$@"\n')
        (programs / "python3").chmod(0o755)
    command = f'PATH={programs}; case "$SSH_ORIGINAL_COMMAND" in *sftp*) '
    command += 'exec /usr/lib/openssh/sftp-server;; *) eval "$SSH_ORIGINAL_COMMAND";; esac'
    _, target = reach(settings=f"ForceCommand {command}")
    assert preflight.check_host(target, "/tmp", []).facts["cpus"]
    assert transport.query_agent(target, "inventory")["attempts"] == {}
    with closing(transport.Session(target)) as session:
        used = transport.read_all(session.run_python(["import sys; print(sys.executable)"]))
    assert os.path.samefile(used.strip(), needs.python("3.9"))
