"""Real jobs on three hosts and two controllers, while everything around them is made to fail.

    python -m benchmarks.campaign [--jobs N] [--faults N] [--seed N]

It needs root and nftables, and exits 1 if a promise was broken. The seed fixes the jobs and the
faults, but not how they fall together.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg
import requests

from tests.support.hosts import Network
from tests.support.servers import ME, Postgres, Smtp, children_of
from tests.support.site import Site
from tests.support.waiting import until

AT_ONCE = 10  # Jobs in one request.
SITE = '[site]\nnode_grace = "00:00:03"\nkill_delay = "00:00:01"\n[defaults]\nmem = "100MB"\n'
CUT = """nft add table inet cut
nft add chain inet cut inbound '{ type filter hook input priority 0; policy drop; }'
"""


def descendants(pid: int) -> list[int]:
    return [found for child in children_of(pid) for found in (child, *descendants(child))]


class Campaign:
    def __init__(self, stack: ExitStack) -> None:
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairway-")))
        self.root.chmod(0o755)
        stack.callback((network := Network(self.root / "network")).close)
        self.postgres, self.smtp = Postgres(self.root / "postgres"), Smtp().start()
        stack.callback(self.postgres.stop)
        stack.callback(self.smtp.stop)
        self.database = self.postgres.new_database()
        self.sites = [Site(self.root / name, self.database, self.smtp) for name in "ab"]
        key = self.sites[0].fairway("ssh-key").stdout
        self.hosts = [network.host(f"n{number}", key) for number in (1, 2, 3)]
        nodes = (f'[[nodes]]\nname = "{host.name}"\ncpus = 4\n{host.keys}' for host in self.hosts)
        for site in self.sites:
            stack.callback(lambda site=site: site.process and site.down())
        self.sites[0].up(SITE + "".join(nodes))
        self.sites[1].join(self.sites[0]).up()
        self.token = self.sites[0].fairway("token", ME).stdout.strip()
        self.accepted: dict[int, str] = {}  # Each job's options.
        self.faults = Counter[str]()

    def rows(self, query: str) -> list[tuple]:
        with psycopg.connect(self.database) as connection:
            return connection.execute(query).fetchall()

    # Users

    def post(self, path: str, body: object = None, key: str = "") -> requests.Response:
        """As a patient user would: again and again, at either controller."""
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

    def submit(self, jobs: int, faults: int, dice: random.Random) -> None:
        """In step with the faults, so that neither runs out first."""
        shapes = [""] * 5 + ["--no-requeue"] * 3 + ["-N 2", "--mail-type=END"]
        for first in range(0, jobs, AT_ONCE):
            while first / jobs > (self.faults.total() + 1) / faults:
                time.sleep(0.05)
            options = [dice.choice(shapes) for _ in range(min(AT_ONCE, jobs - first))]
            lines = "echo $FAIRWAY_JOB_ID $FAIRWAY_JOB_ATTEMPT >> ran\nsleep 0.{}\n"
            scripts = (
                f"#!/bin/sh\n#SBATCH -o /dev/null {own}\n{lines.format(dice.randrange(6))}"
                for own in options
            )
            body = [{"script": script, "workdir": str(self.root)} for script in scripts]
            made = [job["id"] for job in self.post("jobs/", body, str(first)).json()]
            self.accepted.update(zip(made, options, strict=True))
            # These race with the starts and the ends.
            for verbs in (("hold", "release"), ("cancel",), ("hold", "cancel")):
                job = dice.choice(made)
                for verb in verbs if dice.random() < 0.3 else ():
                    self.post(f"jobs/{job}/{verb}/")

    # Faults

    def inflict(self, dice: random.Random) -> None:
        site, host = dice.choice(self.sites), dice.choice(self.hosts)
        pause = dice.choice([0.2, 0.5, 1, 1, 2, 5])

        def agents() -> list[int]:
            """The daemon, its shepherds and any gate."""
            found = []
            for pid in host.pids():
                with suppress(OSError):
                    found += [pid] * (b".pyz" in Path(f"/proc/{pid}/cmdline").read_bytes())
            return found

        def send(pids: list[int], *numbers: int) -> None:
            pid = dice.choice(pids or [0])
            for number in numbers if pid else ():
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
                time.sleep(pause / len(numbers))

        def away(leave: Callable[[], object], come_back: Callable[[], object]) -> None:
            leave()
            time.sleep(pause)
            come_back()

        def nft(command: str) -> None:
            host.run(command).check_returncode()

        ours, freeze = descendants(site.process.pid), (signal.SIGSTOP, signal.SIGCONT)
        kinds: dict[str, Callable[[], None]] = {
            "a controller killed": lambda: away(lambda: site.down(signal.SIGKILL), site.up),
            "a controller stopped": lambda: away(site.down, site.up),
            "a controller's process killed": lambda: send(ours, signal.SIGKILL),
            "a controller's process frozen": lambda: send(ours, *freeze),
            "a daemon killed": lambda: send(agents()[:1], signal.SIGKILL),
            "an agent's process killed": lambda: send(agents(), signal.SIGKILL),
            "an agent's process frozen": lambda: send(agents(), *freeze),
            "sshd killed": lambda: away(host.sshd.stop, host.sshd.start),
            "a link cut": lambda: away(lambda: nft(CUT), lambda: nft("nft delete table inet cut")),
            "PostgreSQL restarted": lambda: away(self.postgres.stop, self.postgres.start),
            "SMTP away": lambda: away(self.smtp.stop, self.smtp.start),
        }
        kinds[name := dice.choice(list(kinds))]()
        self.faults[name] += 1
        time.sleep(dice.random())

    # The promises

    def settle(self) -> None:
        busy = "SELECT id FROM scheduling_job WHERE ended_at IS NULL"
        busy += " UNION ALL SELECT id FROM scheduling_mail WHERE due_at IS NOT NULL"
        with suppress(AssertionError):  # `broken_promises` says what is left.
            until(lambda: not self.rows(busy), seconds=600)

    def broken_promises(self) -> Iterator[str]:
        runs = [tuple(map(int, line.split())) for line in (self.root / "ran").open()]
        of_job, states = Counter(job for job, _ in runs), dict(self.rows(_STATES))
        if states.keys() != self.accepted.keys():
            yield f"{len(states)} jobs are stored, and {len(self.accepted)} were accepted"
        yield from (f"attempt {a} ran {n} times" for (_, a), n in Counter(runs).items() if n > 1)
        mailed = {int(m.lines[0].split()[-1].partition(".")[0]) for m in self.smtp.messages}
        for job, options in self.accepted.items():
            if (state := states.get(job)) not in ("completed", "failed", "cancelled"):
                yield f"job {job} is {state}"
            if state == "completed" and not of_job[job]:
                yield f"job {job} completed without running"
            if "no-requeue" in options and of_job[job] > 1:
                yield f"job {job} is not rerunnable, and ran {of_job[job]} times"
            if "mail" in options and state == "completed" and job not in mailed:
                yield f"the mail of job {job} did not arrive"
        [(charged, used)] = self.rows(_CHARGES)
        if abs(charged - used) > 0.01:
            yield f"{charged} core-seconds were charged for {used}"
        if (doctor := self.sites[0].fairway("doctor", check=False)).returncode:
            yield doctor.stdout
        yield from (f"{path} is left" for host in self.hosts for path in host.scratch.iterdir())


_STATES = "SELECT id, state FROM scheduling_job"
_CHARGES = """SELECT (SELECT sum(core_seconds) FROM scheduling_usage),
    (SELECT sum(ncpus * running_seconds) FROM scheduling_attempt)"""
_ENDS = "SELECT cause, count(*) FROM scheduling_attempt GROUP BY 1 ORDER BY 2 DESC"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"jobs": 10_000, "faults": 200, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, began = parser.parse_args(), time.monotonic()
    with ExitStack() as stack:
        campaign, dice = Campaign(stack), random.Random(options.seed)
        work = (options.jobs, options.faults, random.Random(options.seed))
        (users := threading.Thread(target=campaign.submit, args=work, daemon=True)).start()
        for _ in range(options.faults):
            campaign.inflict(dice)
        users.join()
        campaign.settle()
        broken = list(campaign.broken_promises())
        print("faults:", dict(campaign.faults))
        print("jobs:", dict(Counter(state for _, state in campaign.rows(_STATES))))
        print("attempts, by their end:", dict(campaign.rows(_ENDS)))
        print(*broken or ["Every promise held."], sep="\n")
        print(f"{time.monotonic() - began:.0f} s")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
