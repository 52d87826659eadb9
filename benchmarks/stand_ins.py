"""Stand-in agents: one process answers for many nodes, in the real protocol, and runs nothing.

    python -m benchmarks.stand_ins ARGUMENT ...

is `fairway`, with `transport.connect` swapped: a node whose login is at the host `stand-in` is
reached by a Unix socket in place of SSH. The links' threads, and all above them, are the real ones.
Stand-ins answer pings, report each job's usage as often as agents do, and end jobs at a set rate.
"""

import asyncio
import math
import multiprocessing
import os
import random
import resource
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nodes.agent import protocol
from nodes.agent.host import facts
from nodes.agent.job.supervisor import USAGE_SECONDS
from nodes.agent.protocol import Message
from nodes.ssh import transport
from tests.support.site import Site

CORES, GIGABYTES = 32, 128
_LOGIN = "root@stand-in"


def nodes(names: list[str]) -> str:
    """The site file's entries for stand-in nodes with these names."""
    keys = f'cpus = {CORES}\nmem = "{GIGABYTES}GB"\nssh = "{_LOGIN}"\n'
    return "".join(f'[[nodes]]\nname = "{name}"\n{keys}' for name in names)


def prepare(site: Site) -> None:
    """Call before the site is up. Its stand-in nodes are down until they are `answering`."""
    site.program = [sys.executable, "-m", __name__]
    site.environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    site.environment["STAND_INS"] = str(site.directory / "stand-ins")


@contextmanager
def answering(site: Site, ends_a_second: float = 0, brief_seconds: int = 0) -> Iterator[None]:
    """Answer for the nodes. A job with a walltime of `brief_seconds` or less ends at once."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    serve = _Agents(ends_a_second, brief_seconds).serve

    def run() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        asyncio.run(serve(site.environment["STAND_INS"]))

    (process := multiprocessing.get_context("fork").Process(target=run, daemon=True)).start()
    try:
        yield
    finally:
        process.kill()
        process.join()


class _Agent:
    def __init__(self, name: str, brief_seconds: int) -> None:
        self.name, self.brief_seconds = name, brief_seconds
        self.writer: asyncio.StreamWriter | None = None
        self.reports: dict[int, Message] = {}  # The latest of each attempt that it knows.
        self.payload_keys: set[str] = set()  # Those that it has asked for.

    def send(self, message: Message) -> None:
        if self.writer and not self.writer.is_closing():
            self.writer.write(protocol.encode(message))

    def report(self, attempt: int, kind: str, **more: object) -> None:
        known = self.reports.get(attempt, {"attempt": attempt})
        self.reports[attempt] = {**known, "type": kind, **more}
        self.send(self.reports[attempt])

    def having(self, *kinds: str) -> list[int]:
        return [attempt for attempt, report in self.reports.items() if report["type"] in kinds]

    def use(self, attempt: int) -> Message:
        seconds = time.time() - self.reports[attempt].get("started_at", time.time())
        return {"running_seconds": seconds, "cpu_seconds": seconds, "peak_mem_bytes": 2**29}

    def end(self, attempt: int, cause: str = "") -> None:
        result = {"cause": cause, "exit_code": 0, "ended_at": time.time()}
        self.report(attempt, "ended", **result, **self.use(attempt))

    def handle(self, request: Message) -> None:
        kind, attempt = request["type"], request.get("attempt", 0)
        load = {"load": random.uniform(0, CORES), "mem_free": 2**35, "swap_free": 0}
        if (key := request.get("payload_key")) and key not in self.payload_keys:
            self.payload_keys.add(key)
            self.send({"type": "fetch", "key": key})
        if kind == "hello":
            found = facts.hardware() | load | {"hostname": self.name, "cpus": CORES, "root": True}
            welcome = {"incarnation": self.name, "facts": found, "attempts": list(self.reports)}
            for message in ({"type": "welcome", **welcome}, *self.reports.values()):
                self.send(message)
        elif kind == "payload":
            self.send({"type": "fetched"})
        elif kind == "ping":
            self.send({"type": "pong", "facts": load})
        elif kind == "start" and request["nodes"] > 1:
            self.report(attempt, "ready")
        elif kind == "start" or (kind == "go" and attempt in self.having("ready")):
            self.report(attempt, "started", started_at=time.time())
            if (request.get("walltime_seconds") or math.inf) <= self.brief_seconds:
                self.end(attempt)
        elif kind == "stop" and attempt in self.having("ready", "started"):
            self.end(attempt, request["cause"])
        elif kind == "forget":
            for attempt in request["attempts"]:
                self.reports.pop(attempt, None)


class _Agents:
    def __init__(self, ends_a_second: float, brief_seconds: int) -> None:
        self.ends_a_second, self.brief_seconds = ends_a_second, brief_seconds
        self.agents: dict[str, _Agent] = {}

    async def serve(self, path: str) -> None:
        await asyncio.start_unix_server(self._serve_link, path, backlog=4096, limit=1 << 24)
        await asyncio.gather(self._report_usage(), self._end_jobs())

    async def _serve_link(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        lines = protocol.LineReader()
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                for request in lines.feed(data):
                    if request["type"] == "hello":
                        name = request["owner"]
                        agent = self.agents.setdefault(name, _Agent(name, self.brief_seconds))
                        agent.writer = writer
                    agent.handle(request)
        writer.close()

    async def _report_usage(self) -> None:
        while True:
            await asyncio.sleep(0.01)
            for agent in (agents := list(self.agents.values())):
                await asyncio.sleep(USAGE_SECONDS / len(agents))
                for attempt in agent.having("started"):
                    agent.send({"type": "usage", "attempt": attempt, **agent.use(attempt)})

    async def _end_jobs(self) -> None:
        while self.ends_a_second:
            await asyncio.sleep(random.expovariate(self.ends_a_second))
            agents = random.sample(list(self.agents.values()), min(len(self.agents), 20))
            if agent := next((agent for agent in agents if agent.having("started")), None):
                agent.end(random.choice(agent.having("started")))


class _Socket(socket.socket):
    def read_stderr(self) -> str:
        return ""


class _Connection(transport.Connection):
    spool = ""

    def run_agent(self, *arguments: str) -> transport.Stream:
        stream = _Socket(socket.AF_UNIX)
        stream.connect(os.environ["STAND_INS"])
        stream.settimeout(protocol.SILENCE_SECONDS)
        return stream

    def close(self) -> None:
        """Its one stream is closed by itself."""


if __name__ == "__main__":
    from portal.cli import main

    real = transport.connect
    transport.connect = lambda target: _Connection() if target.ssh == _LOGIN else real(target)
    main()
