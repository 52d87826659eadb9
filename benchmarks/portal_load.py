"""Whether open job pages and terminals slow other requests.

    python -m benchmarks.portal_load [SECONDS_A_CASE]

The site has PostgreSQL and one node behind sshd. Fifty jobs that each write a line a second run
throughout, so the cases differ only in what is open. A process of its own plays the browsers: it
asks what static/fairway/job.js does, and types five keys a second in each terminal.
"""

import json
import multiprocessing
import os
import random
import re
import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from html import unescape
from multiprocessing.connection import Connection
from pathlib import Path

import requests

from benchmarks.with_site import running_site
from tests.support.site import Shell, Site
from tests.support.waiting import until
from tests.support.web_terminal import WebTerminal

PAGES, TERMINALS, KEYS_A_SECOND = 50, 10, 5
WRITER = "while :; do echo step $((n += 1)): residual 0.$RANDOM; sleep 1; done"
GAP = "from one piece of a page's output to the next"
Times = dict[str, list[float]]


@contextmanager
def timed(times: list[float]) -> Iterator[None]:
    began = time.perf_counter()
    yield
    times.append(1000 * (time.perf_counter() - began))


class Browsers:
    def __init__(self, url: str, cookies: dict[str, str]) -> None:
        self.url, self.cookies = url, cookies
        self.times: Times = defaultdict(list)
        self.closed = threading.Event()

    def tab(self) -> Callable[..., requests.Response]:
        session = requests.Session()
        session.trust_env = False
        session.cookies.update(self.cookies)
        # As a browser does, try again if the server has just closed an idle connection.
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=1))

        def get(path: str, **query: object) -> requests.Response:
            answer = session.get(self.url + path, params={n: str(v) for n, v in query.items()})
            if answer.history or not answer.ok:
                raise RuntimeError(f"{path} led to {answer.url}, with {answer.status_code}")
            return answer

        return get

    def watch(self, job: int) -> None:
        self.closed.wait(random.random())
        html = (get := self.tab())(f"/jobs/{job}/").text
        [live] = re.findall(r'data-live="([^"]*)"', html)
        has = dict(re.findall(r'data-part="(\w+)" data-stamp="([^"]*)"', html))
        has |= dict.fromkeys(["attempt", "near", *re.findall(r'data-stream="(\w+)"', html)], "")
        pause, shortest, grew_at = 0.0, 0.0, time.perf_counter()
        while not self.closed.wait(pause * random.uniform(0.9, 1.1)):
            with timed(self.times["a job page's poll"]):
                answer = get(unescape(live), **has)
            if answer.status_code == 204:
                pause = max(min(pause * 1.3, 8), shortest, 1)
                continue
            news = answer.json()
            has |= {name: part["stamp"] for name, part in news["parts"].items()}
            for name, piece in news["logs"].items():
                has |= {name: piece["offset"], "attempt": news["attempt"]}
                if piece["text"]:
                    self.times[GAP].append(1000 * (time.perf_counter() - grew_at))
                    grew_at = time.perf_counter()
            pause = shortest = news["pause"]
        self.times[GAP].append(1000 * (time.perf_counter() - grew_at))  # A starved page counts too.

    def _shell(self, job: int) -> WebTerminal:
        [request] = re.findall(
            r'<script id="wish"[^>]*>(.*?)<', self.tab()(f"/terminal/{job}/").text
        )
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        headers = {"Cookie": cookie, "Origin": self.url}
        terminal = WebTerminal(f"{self.url}/terminal/{job}/socket/", headers, json.loads(request))
        terminal.type(f"\x15echo $(({(mark := random.randrange(10**9))} + 1))\n")
        terminal.expect(str(mark + 1))
        return terminal

    def type(self, job: int) -> None:
        terminal, get, keys = self._shell(job), self.tab(), 0
        while not self.closed.wait(random.uniform(0.5, 1.5) / KEYS_A_SECOND):
            with timed(self.times["a key's echo"]):
                terminal.type("%")
                terminal.expect("%")
            if (keys := keys + 1) % 20 == 0:
                terminal.type("\x15")  # Ctrl-U.
            if keys % (15 * KEYS_A_SECOND) == 0:
                get(f"/terminal/{job}/status/")
        terminal.socket.close()

    def flood(self, job: int) -> None:
        (terminal := self._shell(job)).type("yes\n")
        while not self.closed.is_set():
            terminal.receive()
            terminal.shown = b""
        with timed(self.times["Ctrl-C in the flood"]):
            terminal.type("\x03")
            terminal.expect("^C")
        terminal.socket.close()

    def play(self, tabs: list[tuple[Callable[[int], None], int]], parent: Connection) -> None:
        """Run the tabs. The parent's two messages start and end the measured time."""
        with ThreadPoolExecutor(len(tabs) or 1) as pool:
            running = [pool.submit(*tab) for tab in tabs]
            parent.recv()
            self.times.clear()
            parent.recv()
            self.closed.set()
        for tab in running:
            tab.result()
        parent.send(dict(self.times))


def cpu_seconds(pid: int) -> float:
    """The CPU time of a process and all its descendants."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        children = " ".join(
            path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")
        )
    except OSError:
        return 0
    own = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return own + sum(cpu_seconds(int(child)) for child in children.split())


def measure(site: Site, shell: Shell, browsers: Browsers, seconds: float) -> Times:
    get, deadline = browsers.tab(), time.monotonic() + seconds
    asks: dict[str, Callable[[], object]] = {
        "the job list": lambda: get("/jobs/"),
        "the API's list of 50 jobs": lambda: site.api("GET", "jobs/?limit=50").raise_for_status(),
        "sbatch": lambda: shell("sbatch -o /dev/null -t 1 --wrap true"),
    }
    times: Times = defaultdict(list)
    while time.monotonic() < deadline:
        for name, ask in asks.items():
            time.sleep(random.uniform(0.05, 0.25))
            with timed(times[name]):
                ask()
    return times


def run(site: Site, shell: Shell, seconds: float) -> None:
    jobs = [shell.submit("sbatch", f"#!/bin/bash\n{WRITER}\n") for _ in range(PAGES)]
    for job in jobs:
        site.wait(job, "running")
    with requests.Session() as session:
        session.trust_env = False
        session.get(site.link).raise_for_status()
        browsers = Browsers(site.url, session.cookies.get_dict())
    measure(site, shell, browsers, 3)  # Each web process has its first requests behind it.

    for title, pages, typed, flooded in (
        ("nothing open", 0, 0, 0),
        (f"{TERMINALS} terminals", 0, TERMINALS, 0),
        (f"{PAGES} job pages and {TERMINALS} terminals", PAGES, TERMINALS, 0),
        ("the same, with `yes` in one terminal", PAGES, TERMINALS - 1, 1),
    ):
        own = [site.api("POST", "terminals/", json={}).json()["id"] for _ in range(typed + flooded)]
        for job in own:
            until(lambda job=job: site.api("GET", f"terminals/{job}/").json()["node"])
        tabs = [(browsers.watch, job) for job in jobs[:pages]]
        tabs += [(browsers.type if n < typed else browsers.flood, job) for n, job in enumerate(own)]
        ours, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        fork.Process(target=browsers.play, args=(tabs, theirs), daemon=True).start()
        theirs.close()
        if tabs:
            time.sleep(5)  # While they open.
        ours.send("start")
        began, used = time.monotonic(), cpu_seconds(site.process.pid)
        times = measure(site, shell, browsers, seconds)
        cores = (cpu_seconds(site.process.pid) - used) / (time.monotonic() - began)
        ours.send("end")
        print(f"{title}: the controller uses {cores:.2f} cores, without its database")
        for name, found in (times | ours.recv()).items():
            median, late = statistics.median(found), sorted(found)[len(found) * 95 // 100]
            print(f"  {name}: median {median:.1f} ms, 95% within {late:.1f} ms, of {len(found)}")
        sys.stdout.flush()
        for job in own:
            site.api("DELETE", f"jobs/{job}/")
        for job in own:
            site.wait(job)


def main(seconds: float) -> None:
    with running_site(80) as site:
        run(site, Shell(site, site.directory.parent), seconds)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 30)
