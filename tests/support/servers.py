"""Private servers on loopback, each in a directory of its own."""

import email
import email.policy
import os
import pwd
import signal
import socket
import subprocess
import uuid
from urllib.parse import urlsplit

import psycopg
from aiosmtpd.controller import Controller

from tests.support import needs
from tests.support.waiting import free_port, is_listening, until

ME = pwd.getpwuid(os.getuid()).pw_name


class Postgres:
    """A PostgreSQL server, which starts at once."""

    def __init__(self, directory, disks=None, durable=True):
        """With `disks`, its data are on one of them. Unless `durable`, it never calls fsync."""
        self.directory, self.port, self._inside = directory, free_port(), []
        self._durable = durable
        directory.mkdir()
        self._as = {"cwd": directory}
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(directory, nobody.pw_uid, nobody.pw_gid)
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid}
        if disks:
            disks.add(directory / "data", "120M", f"uid={nobody.pw_uid},mode=700")
            self._inside, self._as = disks.prefix("nobody"), {"cwd": directory}
        initdb = [f"{needs.postgres_directory()}/initdb", "--no-sync", "--auth=trust"]
        initdb += ["--username=fairway", "--encoding=UTF8", "--locale=C", "data"]
        subprocess.run([*self._inside, *initdb], check=True, capture_output=True, **self._as)
        self.start()

    def start(self):
        command = [f"{needs.postgres_directory()}/postgres", "-D", "data", "-p", str(self.port)]
        command += ["-h", "127.0.0.1", "-k", ""]
        command += [] if self._durable else ["-c", "fsync=off", "-c", "full_page_writes=off"]
        with open(self.directory / "log", "a") as log:
            self._process = subprocess.Popen([*self._inside, *command], stderr=log, **self._as)
        until(self._answers, "PostgreSQL")

    def _answers(self):
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True

    def _url(self, name):
        return f"postgresql://fairway@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = f"site_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def drop(self, url):
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def replace(self, url, template_url):
        """Make one database a copy of another."""
        name, template = (text.rpartition("/")[2] for text in (url, template_url))
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {name}")
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()


class PgBouncer:
    """A PgBouncer in session mode, with default settings. `self.url` leads through it."""

    def __init__(self, directory, url):
        server, port = urlsplit(url), free_port()
        self.url = url.replace(f":{server.port}/", f":{port}/")
        directory.mkdir()
        (directory / "users").write_text('"fairway" ""\n')
        (directory / "config").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"pool_mode = session\nauth_type = trust\nauth_file = {directory}/users\n"
        )
        account = ["--user", "nobody"] if os.getuid() == 0 else []
        with open(directory / "log", "w") as log:
            command = [needs.PGBOUNCER, *account, directory / "config"]
            self._process = subprocess.Popen(command, stderr=log)
        until(lambda: is_listening(port), "PgBouncer")

    def stop(self):
        self._process.kill()
        self._process.wait()


class Sshd:
    """An sshd. `settings` are lines for its configuration, which override the usual ones.

    For one in a test host, `inside` is the command that enters the host.
    """

    def __init__(
        self,
        directory,
        authorised_key,
        settings="",
        sftp=True,
        address=None,
        inside=(),
        program=needs.SSHD,
        port=22,
    ):
        self.directory, self._inside, self._program = directory, inside, program
        self.address, self.port = (address, port) if address else ("127.0.0.1", free_port())
        directory.mkdir()
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / "host_key"]
        subprocess.run(keygen, check=True)
        self.host_key = " ".join((directory / "host_key.pub").read_text().split()[:2])
        (directory / "authorized_keys").write_text(authorised_key)
        (directory / "config").write_text(
            f"{settings}\nListenAddress {self.address}:{self.port}\n"
            f"HostKey {directory}/host_key\n"
            f"AuthorizedKeysFile {directory}/authorized_keys\n"
            "PidFile none\nStrictModes no\nPasswordAuthentication no\nUsePAM no\n"
            "KbdInteractiveAuthentication no\n" + ("Subsystem sftp internal-sftp\n" if sftp else "")
        )
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        self.start()

    @property
    def login(self):
        return f"{ME}@{self.address}:{self.port}"

    def start(self):
        command = [
            self._program,
            "-D",
            "-f",
            self.directory / "config",
            "-E",
            self.directory / "log",
        ]
        self._process = subprocess.Popen([*self._inside, *command], cwd="/")
        until(self._listens, "sshd")

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.address, self.port)) == 0

    def stop(self):
        """Kill the server and its sessions, which would outlive it."""
        pid = self._process.pid
        if self._process.poll() is None:
            sessions = children_of(pid)
            sessions += [inner for session in sessions for inner in children_of(session)]
            for process in (pid, *sessions):
                subprocess.run(["kill", "-KILL", str(process)], capture_output=True)
            self._process.wait()


def children_of(pid):
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
    return [int(word) for word in found.stdout.split()]


class Smtp:
    """A mail server that keeps the messages that it receives."""

    def __init__(self, **options):
        """The options are aiosmtpd's."""
        self.port, self.messages, self._controller = free_port(), [], None
        self._options = options

    @property
    def url(self):
        return f"smtp://127.0.0.1:{self.port}"

    def start(self):
        self._controller = Controller(
            self, "127.0.0.1", self.port, ready_timeout=30, **self._options
        )
        self._controller.start()
        return self

    def stop(self):
        if self._controller:
            self._controller.stop()
            self._controller = None

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        message.recipients = envelope.rcpt_tos
        message.lines = message.get_content().splitlines()
        self.messages.append(message)
        return "250 OK"

    def to(self, address, count):
        """The messages for an address, once there are that many."""

        def found():
            return [message for message in self.messages if address in message.recipients]

        until(lambda: len(found()) >= count, lambda: f"{count} messages; there are {len(found())}")
        return found()
