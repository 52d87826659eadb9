"""The memory of an idle agent: its daemon, an idle shepherd, and what holds its SSH session.

    python -m benchmarks.agent_memory

It is measured when the agent has just started, and again after it has run an array.
"""

import contextlib
import os
import tempfile
from pathlib import Path

from tests.support.servers import children_of
from tests.support.site import Shell, Site
from tests.support.waiting import until

TASKS = 500


def processes(spool: Path) -> dict[int, str]:
    """By pid, the role of each process that was started for this spool."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            if bytes(spool) in arguments:
                found[int(pid)] = "link" if b"fairway-link" in arguments else "daemon"
    for pid in [pid for pid, role in found.items() if role == "daemon"]:
        found.update(dict.fromkeys(children_of(pid), "shepherd"))
    return found


def megabytes(pid: int) -> tuple[float, float]:
    """RSS, and PSS, which divides each shared page among those who map it."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    kibibytes = {words[0]: int(words[1]) for words in map(str.split, lines[1:])}
    return kibibytes["Rss:"] * 1024 / 1e6, kibibytes["Pss:"] * 1024 / 1e6


def report(moment: str, spool: Path) -> None:
    def idle() -> dict[int, str]:
        found = processes(spool)
        roles = sorted(found.values())
        return found if roles in (["daemon", "link"], ["daemon", "link", "shepherd"]) else {}

    rows = {}
    for pid, role in until(idle, "the agent to be idle").items():
        rows[role] = megabytes(pid)
        print(f"{role}: {os.readlink(f'/proc/{pid}/exe')}")
    rows["together"] = sum(rss for rss, _ in rows.values()), sum(pss for _, pss in rows.values())
    for role, (rss, pss) in rows.items():
        print(f"{moment:16} {role:9} RSS {rss:5.1f} MB  PSS {pss:5.1f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="fairway-") as directory:
        site = Site(Path(directory) / "site")
        with contextlib.closing(site):
            keys = site.node_keys(ssh=True)
            site.up(f'[[nodes]]\nname = "n01"\ncpus = 16\nmem = "64GB"\n{keys}')
            report("just started", site.spool)
            Shell(site, site.directory)(f"sbatch --wait -a 1-{TASKS} -o /dev/null --wrap true")
            report(f"after {TASKS} jobs", site.spool)


if __name__ == "__main__":
    main()
