"""A real `fairway up`, and the shells and Unix accounts of its users."""

import fcntl
import hashlib
import os
import pwd
import re
import secrets
import shutil
import signal
import sqlite3
import subprocess
import sys
import textwrap
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
import requests

from nodes.ssh import keys
from tests.support.servers import ME, Sshd
from tests.support.short_timers import source_with_short_timers
from tests.support.waiting import until

FAIRWAY = [sys.executable, str(Path(__file__).parents[2] / "manage.py")]
ENDED = ("completed", "failed", "cancelled")
SQLITE_FILE = "private/fairway.sqlite3"
_MIGRATING = ("up", "site", "node", "job", "token", "login-link", "doctor")


class Site:
    """A controller with a home and a database of its own.

    `fill` gives it a migrated database, just before the first command that would migrate one.
    `program` is the command that stands for `fairway`.
    """

    def __init__(self, directory, database_url="", smtp=None, fill=None):
        self.database_url, self._fill = database_url, fill
        self.directory, self.home, self.smtp = directory, directory / "home", smtp
        self.scratch, self.spool = directory / "scratch", directory / "spool"
        self.scratch.mkdir(parents=True)
        self.environment = {n: v for n, v in os.environ.items() if not n.startswith("FAIRWAY_")}
        self.environment |= {"FAIRWAY_HOME": str(self.home), "FAIRWAY_WEB_WORKERS": "1"}
        self.environment |= {"FAIRWAY_DATABASE_URL": database_url, "FAIRWAY_TIME_ZONE": "UTC"}
        self.environment["FAIRWAY_EMAIL_URL"] = smtp.url if smtp else ""
        self.program, self.process, self.sshd = FAIRWAY, None, None
        self.port, self._tokens = 0, {}
        self._usual_program = FAIRWAY
        self.on_close = ExitStack()

    def with_short_timers(self):
        """Run the copy of Fairway that notices failures sooner. Call this before any command."""
        self.source = source_with_short_timers(self.directory.parent)
        self.program = self._usual_program = [sys.executable, str(self.source / "manage.py")]
        return self

    def _is_usual(self):
        """Whether the test has left the program, the home and the database as they were."""
        found = [self.environment.get(f"FAIRWAY_{name}") for name in ("HOME", "DATABASE_URL")]
        expected = [str(self.home), self.database_url]
        return self.program == self._usual_program and found == expected

    def command(self, *arguments):
        """The arguments that run `fairway`. Only the usual program and database get `fill`."""
        if self._fill and arguments[0] not in ("ssh-key", "env"):
            fill, self._fill = self._fill, None
            if self._is_usual() and arguments[0] in _MIGRATING:
                fill(self)
        return [*self.program, *map(str, arguments)]

    def fairway(self, *arguments, check=True):
        command = self.command(*arguments)
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    def public_key(self):
        """What `fairway ssh-key` prints, without the half second that a command takes."""
        if not self._is_usual():
            return self.fairway("ssh-key").stdout
        self.home.mkdir(exist_ok=True)
        return f"{keys.public_line(keys.site_key(self.home / 'private/ssh_key'))} fairway\n"

    def _new_token(self, user):
        """Make a token as `fairway token` does, without the half second that a command takes."""
        if not self._is_usual():
            return self.fairway("token", user).stdout.strip()
        secret = secrets.token_hex(24)
        insert = f"""INSERT INTO scheduling_token (user_id, digest, created_at, name)
            SELECT id, '{hashlib.sha256(secret.encode()).hexdigest()}', CURRENT_TIMESTAMP, ''
            FROM auth_user WHERE username = '{user}'"""
        url, path = self.database_url, self.home / SQLITE_FILE
        with closing(
            psycopg.connect(url) if url else sqlite3.connect(path, timeout=60)
        ) as database:
            assert database.execute(insert).rowcount == 1, f"there is no user {user}"
            database.commit()
        return secret

    def node_keys(self, *, ssh):
        """The lines of a site file that say how to reach this site's one node."""
        places = f'scratch = "{self.scratch}"\nspool = "{self.spool}"\n'
        if not ssh:
            return places + "local = true\n"
        self.sshd = self.sshd or Sshd(self.directory / "sshd", self.public_key())
        return places + f'ssh = "{self.sshd.login}"\nhost_key = "{self.sshd.host_key}"\n'

    def join(self, other):
        """Become a second controller of the other's site."""
        self.environment["FAIRWAY_DATABASE_URL"] = other.environment["FAIRWAY_DATABASE_URL"]
        other._fill = None
        (self.home / "private").mkdir(parents=True)
        for name in ("secret", "ssh_key"):
            shutil.copy(other.home / "private" / name, self.home / "private")
        return self

    def site_file(self, text):
        (path := self.directory / "site.toml").write_text(textwrap.dedent(text))
        return path

    def up(self, text=None, seconds=60):
        command = self.command("up", "--port", self.port)
        command += ["--site", self.site_file(text)] if text else []
        with open(output := self.directory / "up.out", "w") as file:
            self.process = subprocess.Popen(command, env=self.environment, stdout=file, stderr=file)
        until(
            lambda: "is ready" in output.read_text() or self.process.poll() is not None,
            self.log,
            seconds,
        )
        self.printed = output.read_text()
        assert "Fairway is ready" in self.printed, self.printed
        self.link, self.url, port = re.search(
            r"((http://.*:(\d+))/login/\w+/)", self.printed
        ).groups()
        self.port = int(port)
        return self

    def down(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(30)

    def log(self):
        files = [*self.home.glob("logs/*"), *self.directory.glob("**/spool/**/agent.log")]
        return "".join(path.read_text() for path in files)

    def api(self, method, path, user=ME, headers=None, **options):
        if user not in self._tokens:
            self._tokens[user] = self._new_token(user)
        headers = {"Authorization": f"Bearer {self._tokens[user]}", **(headers or {})}
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, f"{self.url}/api/v1/{path}", headers=headers, **options)

    def apply(self, text):
        """Change a running site as `fairway site apply` would, at a tenth of the cost."""
        answer = self.api("PATCH", "site/", json=tomllib.loads(text))
        assert answer.ok, answer.text

    def job(self, job_id):
        return self.api("GET", f"jobs/{job_id}/").json()

    def wait(self, job_id, *states):
        """The job, once it is in one of the states; by default, once it has ended."""
        return until(
            lambda: (job := self.job(job_id))["state"] in (states or ENDED) and job,
            lambda: f"{states or 'the end'} of {self.job(job_id)}\n{self.log()}",
        )

    def clear(self):
        """Cancel every job, and wait until all have ended."""
        admin = Shell(self, self.directory)
        if admin.run("squeue -h").stdout:
            admin.run("qdel -u all")
            until(lambda: not admin("squeue -h"), "the jobs to end")

    def close(self):
        if self.process and self.process.poll() is None:
            self.clear()
            self.down()
        if self.sshd:
            self.sshd.stop()
        for news in list(self.directory.glob("**/spool/**/news")):
            news.unlink()  # An idle agent leaves when its spool has gone.
        self.on_close.close()


class Shell:
    """A user's shell, in a directory of its own."""

    def __init__(self, site, directory, account=ME, host=None):
        self.site, self.directory, self.account = site, directory, account
        entry = pwd.getpwnam(account)
        self.home = Path(entry.pw_dir)
        self.environment = {"PATH": f"{site.home}/bin:/usr/local/bin:/usr/bin:/bin", "TZ": "UTC"}
        self.environment |= {"HOME": entry.pw_dir, "USER": account, "LOGNAME": account}
        self.identity = {"cwd": directory, "umask": 0o022}
        self._prefix = host.prefix(account) if host else []
        if account != ME and not host:
            self.identity |= {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": []}
            os.chown(directory, entry.pw_uid, entry.pw_gid)

    def start(self, command, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        text = {"encoding": "utf-8", "errors": "surrogateescape"}
        environment = self.environment | variables
        return subprocess.Popen(
            [*self._prefix, "bash", "-c", command],
            env=environment,
            **pipes,
            **text,
            **self.identity,
        )

    def run(self, command, stdin="", **variables):
        process = self.start(command, **variables)
        stdout, stderr = process.communicate(stdin, timeout=200)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def __call__(self, command, stdin="", **variables):
        """The output of a command that must succeed."""
        done = self.run(command, stdin, **variables)
        assert done.returncode == 0, f"{done}\n{self.site.log()}"
        return done.stdout

    def submit(self, command, stdin="", **variables):
        """Run a command that submits a job, and return the job's id."""
        return int(re.search(r"\d+", self(command, stdin, **variables))[0])

    def finish(self, command, stdin="", **variables):
        """Submit a job that must complete, wait for its end, and return its id."""
        job = self.site.wait(self.submit(command, stdin, **variables))
        assert job["state"] == "completed", job
        return job["id"]

    def begin(self, command, stdin="", **variables):
        """Submit a job, wait until it has made the file `reached`, and return its id."""
        (self.directory / "reached").unlink(missing_ok=True)
        job_id = self.submit(command, stdin, **variables)
        self.wait_for("reached")
        return job_id

    @property
    def barrier(self):
        """Script lines that make the file `reached`, and then wait until the test lets them."""
        here = self.directory
        return f": > {here}/reached; until [ -e {here}/open ]; do sleep .05; done\n"

    def open_barrier(self):
        (self.directory / "open").touch()

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(textwrap.dedent(text).lstrip("\n").encode("utf-8", "surrogateescape"))
        path.chmod(0o755)
        return path

    def read(self, name):
        return (self.directory / name).read_bytes().decode("utf-8", "surrogateescape")

    def wait_for(self, name, text=""):
        path = self.directory / name
        until(lambda: path.exists() and text in path.read_text(), f"{text!r} in {name}")
        return path.read_text()

    def variables(self, name):
        """Read the variables from a file that `env -0` wrote."""
        return dict(item.split("=", 1) for item in self.read(name).split("\0") if item)


class Guest:
    """A second Unix account, in a group besides its own."""

    def __init__(self, directory, prefix="fairway"):
        self.name, self.group = f"{prefix}{os.getpid()}", f"{prefix}{os.getpid()}x"
        self.home = directory
        self._change("groupadd", self.group)
        self._change(
            "useradd", "-m", "-d", directory, "-s", "/bin/bash", "-G", self.group, self.name
        )

    def set_shell(self, shell):
        self._change("usermod", "-s", shell, self.name)

    def remove(self):
        self._change("userdel", "-f", self.name)
        self._change("groupdel", self.group)
        shutil.rmtree(self.home)

    def _change(self, *command):
        with open(__file__) as lock:  # One test process at a time.
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run(
                [f"/usr/sbin/{command[0]}", *command[1:]], check=True, capture_output=True
            )
