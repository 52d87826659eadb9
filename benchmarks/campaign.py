"""Real jobs on three hosts and two controllers, while everything around them is made to fail.

    python -m benchmarks.campaign [--jobs N] [--faults N] [--seed N] [--brief]

It needs root and nftables, and exits 1 if a promise was broken. The seed fixes the jobs and the
faults, but not how they fall together. `--brief` leaves out the faults that last half a minute.
"""

import argparse
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psycopg
import requests

from nodes.agent.protocol import SILENCE_SECONDS
from tests.support.hosts import Network
from tests.support.leftovers import leftovers
from tests.support.profiles import hide_own_profile
from tests.support.servers import ME, Postgres, Smtp, children_of
from tests.support.site import Site
from tests.support.waiting import until

BATCH_SIZE = 10  # Jobs in one request.
SITE = '[site]\nnode_grace = "00:00:03"\nkill_delay = "00:00:01"\n[defaults]\nmem = "100MB"\n'
PAUSES = (0.2, 0.5, 1, 1, 2, 5)
PAST_THE_GRACE = 5
PAST_THE_SILENCE = SILENCE_SECONDS + 12  # The link is dropped, and then the grace runs out.
PAST_THE_HEARTBEAT = 28  # A standby deposes the leader.
MAX_RUNS = 5


class Fault(NamedTuple):
    name: str
    target: object  # Faults overlap, but not two with the same target.
    inflict: Callable[[], None]
    overlaps: bool = False  # The next does not wait for its end.
    needs: tuple[
        object, ...
    ] = ()  # What must keep working meanwhile, for the fault to take effect.

    @property
    def parts(self) -> tuple[object, ...]:
        return (self.target, *self.needs)


def descendants(pid: int) -> list[int]:
    return [found for child in children_of(pid) for found in (child, *descendants(child))]


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def agents(host) -> list[int]:
    """The daemon, its shepherds, idle or not, and any tunnel endpoint, the oldest first."""
    found = []
    for pid in host.pids():
        with suppress(OSError):
            if b".pyz" in Path(f"/proc/{pid}/cmdline").read_bytes():
                began = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
                found.append((int(began), pid))
    return [pid for _, pid in sorted(found)]


def is_job_process(pid: int) -> bool:
    """Whether it was forked by a shepherd, which alone has an attempt's FIFO as descriptor 3."""
    with suppress(OSError):
        parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
        return os.readlink(f"/proc/{parent}/fd/3").endswith(".ctl")
    return False


class Campaign:
    """Two controllers and three hosts. A test may `prepare` the controllers before they start."""

    def __init__(
        self, stack: ExitStack, prepare: Callable[[list[Site]], None] | None = None
    ) -> None:
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairway-")))
        self.root.chmod(0o755)
        stack.callback((network := Network(self.root / "network")).close)
        self.postgres, self.smtp = Postgres(self.root / "postgres"), Smtp().start()
        stack.callback(self.postgres.stop)
        stack.callback(self.smtp.stop)
        self.database = self.postgres.new_database()
        self.sites = [Site(self.root / name, self.database, self.smtp) for name in "ab"]
        if prepare:
            prepare(self.sites)
        key = self.sites[0].public_key()
        self.hosts = [network.host(f"n{number}", key) for number in (1, 2, 3)]
        nodes = (f'[[nodes]]\nname = "{host.name}"\ncpus = 4\n{host.keys}' for host in self.hosts)
        for site in self.sites:
            stack.callback(lambda site=site: site.process and site.down())
        self.sites[0].up(SITE + "".join(nodes))
        self.sites[1].join(self.sites[0]).up()
        self.token = self.sites[0].fairway("token", ME).stdout.strip()
        self.accepted: dict[int, str] = {}  # Each job's options.
        self.asked = {verb: set[int]() for verb in ("hold", "release", "cancel")}
        self.faults = Counter[str]()
        self._ends_unasked: list[str] = []
        self._pool = stack.enter_context(ThreadPoolExecutor(32))
        self._ongoing: dict[object, Future[None]] = {}

    def rows(self, query: str) -> list[tuple]:
        with psycopg.connect(self.database) as connection:
            return connection.execute(query).fetchall()

    # Users

    def post(self, path: str, body: object = None, key: str = "") -> requests.Response:
        """Send a request to either controller, again and again until one accepts it."""
        headers = {"Authorization": f"Bearer {self.token}", "Idempotency-Key": key}
        with requests.Session() as session:
            session.trust_env = False
            while True:
                with suppress(requests.RequestException):
                    url = f"{random.choice(self.sites).url}/api/v1/{path}"
                    answer = session.post(url, json=body, headers=headers, timeout=5)
                    if answer.status_code < 500:
                        return answer
                time.sleep(0.1)

    def submit(self, jobs: int, faults: int, rng: random.Random) -> None:
        """In step with the faults, so that neither runs out first."""
        shapes = [""] * 5 + ["--no-requeue"] * 3 + ["-N 2", "--mail-type=ALL"]
        shapes += ["--no-requeue --mail-type=ALL"]
        seconds = [0, 0.1, 0.2, 0.3, 0.4, 0.5] * 16 + [4]  # Some are there to be interrupted.
        for first in range(0, jobs, BATCH_SIZE):
            while first / jobs > (self.faults.total() + 1) / faults:
                time.sleep(0.05)
            options = [rng.choice(shapes) for _ in range(min(BATCH_SIZE, jobs - first))]
            lines = "echo $FAIRWAY_JOB_ID $FAIRWAY_JOB_ATTEMPT >> ran\nsleep {}\n"
            scripts = (
                f"#!/bin/sh\n#SBATCH -o /dev/null {own}\n{lines.format(rng.choice(seconds))}"
                for own in options
            )
            body = [{"script": script, "workdir": str(self.root)} for script in scripts]
            made = [job["id"] for job in self.post("jobs/", body, str(first)).json()]
            self.accepted.update(zip(made, options, strict=True))
            # These race with the starts and the ends.
            for verbs in (("hold", "release"), ("cancel",), ("hold", "cancel")):
                job = rng.choice(made)
                for verb in verbs if rng.random() < 0.3 else ():
                    self.asked[verb].add(job)
                    self.post(f"jobs/{job}/{verb}/")

    # Faults

    def leaders(self) -> list[Site]:
        """The controller of each epoch, in order."""
        logs = ((site, (site.home / "logs/fairway.log")) for site in self.sites)
        found = {
            int(epoch): site
            for site, log in logs
            for epoch in re.findall(
                r"leading, in epoch (\d+)", log.read_text() if log.exists() else ""
            )
        }
        return [found[epoch] for epoch in sorted(found)]

    def _faults(self, rng: random.Random, brief: bool) -> list[Fault]:
        site, host, leader = rng.choice(self.sites), rng.choice(self.hosts), self.leaders()[-1]
        pause, which = rng.choice(PAUSES[: 4 if brief else None]), rng.random()

        def one(pids: list[int]) -> list[int]:
            return pids[int(which * len(pids)) :][:1]

        def away(leave, come_back, seconds=pause) -> Callable[[], None]:
            def inflict() -> None:
                leave()
                time.sleep(seconds)
                come_back()

            return inflict

        def killed(find) -> Callable[[], None]:
            return away(lambda: send(find(), signal.SIGKILL), lambda: None)

        def agent_killed(find) -> Callable[[], None]:
            """A job's own process looks like an agent's until its exec, and is left alone."""
            return killed(lambda: [pid for pid in find() if not is_job_process(pid)])

        def frozen(find, seconds=pause) -> Callable[[], None]:
            def inflict() -> None:
                send(pids := find(), signal.SIGSTOP)
                time.sleep(seconds)
                send(pids, signal.SIGCONT)

            return inflict

        def ours(own: Site = site) -> list[int]:
            return descendants(own.process.pid)

        def daemon() -> list[int]:
            return agents(host)[:1]

        sshd, link = (host.sshd.stop, host.sshd.start), (host.cut_off, host.reconnect)
        postgres, smtp = self.postgres, self.smtp
        faults = [
            Fault("a controller killed", site, away(lambda: site.down(signal.SIGKILL), site.up)),
            Fault("a controller stopped", site, away(site.down, site.up)),
            Fault("a controller's process killed", site, killed(lambda: one(ours()))),
            Fault("a controller's process frozen", site, frozen(lambda: one(ours()))),
            Fault("a daemon killed", host, agent_killed(daemon)),
            Fault("an agent's process killed", host, agent_killed(lambda: one(agents(host)))),
            Fault("an agent's process frozen", host, frozen(lambda: one(agents(host)))),
            Fault("sshd killed", host, away(*sshd)),
            Fault("sshd killed for long", host, away(*sshd, PAST_THE_GRACE), True),
            Fault("a node restarted", host, away(host.crash, host.sshd.start)),
            Fault("a link cut", host, away(*link)),
            Fault("PostgreSQL restarted", postgres, away(postgres.stop, postgres.start)),
            Fault("SMTP away", smtp, away(smtp.stop, smtp.start, 3 * pause), True),
        ]
        whole = frozen(lambda: [leader.process.pid, *ours(leader)], PAST_THE_HEARTBEAT)
        standby = (*self.sites, postgres)  # A restart of these would depose nobody.
        long = [
            Fault("a link cut for long", host, away(*link, PAST_THE_SILENCE), True),
            Fault("a daemon frozen for long", host, frozen(daemon, PAST_THE_SILENCE), True),
            Fault("the leader's machine frozen for long", leader, whole, True, standby),
            Fault(
                "a controller's process frozen for long",
                site,
                frozen(lambda: one(ours()), 12),
                True,
            ),
        ]
        return faults if brief else faults * 2 + long

    def inflict(self, count: int, rng: random.Random, brief: bool) -> None:
        """The faults are dealt like cards, so that every one of them occurs."""
        deck: list[int] = []
        for _ in range(count):
            faults = self._faults(rng, brief)
            deck = deck or rng.sample(range(len(faults)), len(faults))
            # One whose part is still out of order stays in the deck, if another can be played.
            free = (n for n in deck if all(map(self._is_working, faults[n].parts)))
            deck.remove(card := next(free, deck[0]))
            for part in self._ongoing.keys() & (fault := faults[card]).parts:
                self._ongoing[part].result()
            self._check_controllers()
            outcome = self._pool.submit(fault.inflict)
            self._ongoing |= dict.fromkeys(fault.parts, outcome)
            if not fault.overlaps:
                outcome.result()
            self.faults[fault.name] += 1
            time.sleep(rng.random() / (4 if brief else 1))
        for outcome in self._ongoing.values():
            outcome.result()

    def _check_controllers(self) -> None:
        for site in self.sites:
            if self._is_working(site) and site.process.poll() is not None:
                printed = (site.directory / "up.out").read_text()[-3000:]
                status = site.process.returncode
                self._ends_unasked.append(f"a controller ended by itself with {status}:\n{printed}")
                site.up()

    def _is_working(self, part: object) -> bool:
        return part not in self._ongoing or self._ongoing[part].done()

    # The promises

    def run(self, jobs: int, faults: int, seed: int, brief: bool) -> None:
        work = (jobs, faults, random.Random(seed))
        (users := threading.Thread(target=self.submit, args=work, daemon=True)).start()
        self.inflict(faults, random.Random(seed), brief)
        self._check_controllers()
        users.join()
        # A hold that a frozen server got, and its user gave up on, may follow the release.
        for (job,) in self.rows("SELECT id FROM scheduling_job WHERE state = 'held'"):
            if job in self.asked["release"]:
                self.post(f"jobs/{job}/release/")
        with suppress(AssertionError):  # `broken_promises` says what is left.
            until(lambda: not self.rows(_BUSY), seconds=600)
            until(lambda: not self._leftovers())

    def _leftovers(self) -> list[Path]:
        return [path for host in self.hosts for path in leftovers(host.spool, host.scratch)]

    def broken_promises(self) -> Iterator[str]:
        yield from self._ends_unasked
        yield from self._about_jobs()
        yield from self._about_mail()
        [(charged, used)] = self.rows(_CHARGES)
        if abs(charged - used) > 0.01:
            yield f"{charged} core-seconds were charged for {used}"
        with suppress(AssertionError):  # A process that was killed again and again must settle.
            until(lambda: "keeps dying" not in self.sites[0].fairway("doctor", check=False).stdout)
        if (doctor := self.sites[0].fairway("doctor", check=False)).returncode:
            yield doctor.stdout
        yield from (f"{path} is left" for path in self._leftovers())

    def _about_jobs(self) -> Iterator[str]:
        """What the scripts themselves wrote down, against the database."""
        lines = (self.root / "ran").read_text().splitlines()
        runs = Counter(tuple(map(int, line.split())) for line in lines)
        of_job, states = Counter(job for job, _ in runs.elements()), dict(self.rows(_STATES))
        attempts: dict[int, dict[int, str]] = {job: {} for job in states}
        for job, attempt, cause in self.rows(_ATTEMPTS):
            attempts[job][attempt] = cause
        if states.keys() != self.accepted.keys():
            yield f"{len(states)} jobs are stored, and {len(self.accepted)} were accepted"
        for (job, attempt), times in runs.items():
            if times > 1 or attempt not in attempts[job]:
                yield f"attempt {attempt} of job {job} ran {times} times, or is not stored"
        for job, options in self.accepted.items():
            state, own = states.get(job), attempts.get(job, {})
            causes, allowed = list(own.values()), 1 if "no-requeue" in options else MAX_RUNS
            is_right = {
                "completed": causes[-1:] == ["exit"] and (job, max(own)) in runs,
                "failed": causes == ["lost"] * allowed,
                "cancelled": job in self.asked["cancel"],
            }
            if not is_right.get(state) or set(causes[:-1]) - {"lost"} or "" in causes:
                yield f"job {job} ({options}) is {state}, after attempts that ended by {causes}"
            if max(of_job[job], len(own)) > allowed:
                yield f"job {job} ({options}) had {len(own)} attempts, and ran {of_job[job]} times"

    def _about_mail(self) -> Iterator[str]:
        """What is due is worked out from the jobs' histories, and not from the outbox alone."""
        came = Counter(
            (int(re.search(r"\d+", m.lines[0])[0]), m.lines[2]) for m in self.smtp.messages
        )
        due = Counter(row for row in self.rows(_OCCASIONS) if "mail" in self.accepted[row[0]])
        due |= Counter(self.rows("SELECT job_id, split_part(body, E'\\n', 3) FROM scheduling_mail"))
        yield from (f"the mail {what!r} of job {job} did not arrive" for job, what in due - came)

    def keep_evidence(self) -> Path:
        kept = Path(tempfile.mkdtemp(prefix="fairway-campaign-"))
        for site in self.sites:
            (kept / f"{site.directory.name}.log").write_text(site.log())
        for host in self.hosts:
            shutil.copy(host.spool / "agent.log", kept / f"{host.name}.log")
        events = self.rows("SELECT job_id, at, attempt_id, text FROM scheduling_event ORDER BY id")
        (kept / "events").write_text("".join("\t".join(map(str, row)) + "\n" for row in events))
        return kept

    def figures(self) -> dict[str, object]:
        leaders, logs = self.leaders(), "".join(site.log() for site in self.sites)
        return {
            "faults": dict(self.faults),
            "jobs": dict(Counter(state for _, state in self.rows(_STATES))),
            "attempts, by their end": dict(Counter(row[2] for row in self.rows(_ATTEMPTS))),
            "lost attempts, by the reason": dict(self.rows(_LOST)),
            "nodes given up after the grace": self.rows(_GIVEN_UP)[0][0],
            "reruns": self.rows(_RERUNS)[0][0],
            "new leaders": len(leaders) - 1,
            "takeovers by the other controller": sum(a is not b for a, b in pairwise(leaders)),
            "leaders deposed": logs.count("so it is deposed"),
            "stopped processes replaced": logs.count("and is replaced"),
            "mails due": self.rows("SELECT count(*) FROM scheduling_mail")[0][0],
            "mails that arrived": len(self.smtp.messages),
        }


_BUSY = """SELECT id FROM scheduling_job WHERE ended_at IS NULL
    UNION ALL SELECT id FROM scheduling_mail WHERE due_at IS NOT NULL"""
_STATES = "SELECT id, state FROM scheduling_job"
_ATTEMPTS = "SELECT job_id, id, cause FROM scheduling_attempt ORDER BY id"
# Each run counts one more, since most last under a second. One that the site lost is refunded.
_CHARGES = """SELECT (SELECT sum(core_seconds + runs) FROM scheduling_usage),
    (SELECT sum(CASE WHEN lost_by_site THEN 0 ELSE ncpus * floor(running_seconds) END + 1)
        FROM scheduling_attempt WHERE started_at IS NOT NULL)"""
_OCCASIONS = """
    SELECT job_id, 'Begun execution' FROM scheduling_attempt WHERE started_at IS NOT NULL
    UNION ALL SELECT job_id, 'Requeued, to be run again'
        FROM scheduling_event WHERE kind = 'requeued'
    UNION ALL SELECT id, 'Execution terminated' FROM scheduling_job"""
_LOST = """SELECT split_part(text, ': ', 2), count(*) FROM scheduling_event
    WHERE kind = 'ended' AND text LIKE 'Lost on%' GROUP BY 1"""
_GIVEN_UP = """SELECT count(DISTINCT (at, text)) FROM scheduling_event
    WHERE kind = 'ended' AND text LIKE '%it stopped answering'"""
_RERUNS = "SELECT count(*) - count(DISTINCT job_id) FROM scheduling_attempt"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"jobs": 10_000, "faults": 200, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--brief", action="store_true")
    options, began = parser.parse_args(), time.monotonic()
    hide_own_profile()  # A version manager that is killed there may keep its lock for good.
    with ExitStack() as stack:
        (campaign := Campaign(stack)).run(**vars(options))
        broken = list(campaign.broken_promises())
        for name, figure in campaign.figures().items():
            print(f"{name}: {figure}")
        print(*broken or ["Every promise held."], sep="\n")
        if broken:
            print(f"The logs and the jobs' histories are in {campaign.keep_evidence()}")
        print(f"{time.monotonic() - began:.0f} s")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
