"""Time a project's pages and its CSV, with a million finished jobs in that one project.

python -m benchmarks.project_pages [JOBS]
"""

import statistics
import sys
import time
from datetime import date, timedelta
from pathlib import Path

from benchmarks import long_history
from tests.support.servers import children_of

MONTH = f"since={date.today() - timedelta(days=400)}&until={date.today() - timedelta(days=370)}"
PAGES = (
    *("/projects/ocean/", f"/projects/ocean/?{MONTH}", "/projects/ocean/ledger/"),
    *("/projects/ocean/statement/", "/projects/", "/", "/jobs/", "/jobs/?who=all&state=failed"),
)


def resident_mb(pid: int) -> float:
    """The resident memory of a process and all its descendants."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages / 256 + sum(map(resident_mb, children_of(pid)))


def main(count: int) -> None:
    with long_history.site_with(count, project="core_hours = 9000000") as (site, session):
        for page in (*PAGES, *sys.argv[2:]):
            answers = [session.get(site.url + page) for _ in range(11)]
            assert all(answer.ok for answer in answers), site.log()
            times = [answer.elapsed.total_seconds() * 1000 for answer in answers[1:]]
            print(f"{page}: median {statistics.median(times):.0f} ms, longest {max(times):.0f}")
        began, lines, memory = time.monotonic(), 0, [resident_mb(site.process.pid)]
        with session.get(f"{site.url}/projects/ocean/usage.csv", stream=True) as answer:
            for number, chunk in enumerate(answer.iter_content(1 << 20)):
                lines += chunk.count(b"\n")
                if number % 20 == 0:
                    memory.append(resident_mb(site.process.pid))
        growth = [f"{mb - memory[0]:.0f}" for mb in (memory[len(memory) // 10], max(memory))]
        print(f"CSV: {lines - 1:,} rows in {time.monotonic() - began:.0f} s")
        print(f"the server grew by {growth[0]} MB over the first tenth, and by {growth[1]} at most")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
