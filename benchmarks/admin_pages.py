"""Time the site overview, the metrics and a replay, with a million finished jobs over three years.

python -m benchmarks.admin_pages [JOBS]
"""

import statistics
import sys
import time
from datetime import date, timedelta

from benchmarks import long_history
from tests.support.servers import ME

EVERYTHING = f"since={date.today() - timedelta(days=long_history.DAYS + 1)}"
PAGES = ("/admin/overview/", f"/admin/overview/?{EVERYTHING}", "/metrics", "/health")


def main(count: int) -> None:
    with long_history.site_with(count, node='cpus = 128\nmem = "512GB"') as (site, session):
        session.headers["Authorization"] = f"Bearer {site.fairway('token', ME).stdout.strip()}"
        while session.get(f"{site.url}/api/v1/overview/").json()["uncounted_entries"]:
            pass  # The history was not imported, so its daily sums are still being made.
        for page in PAGES:
            answers = [session.get(site.url + page) for _ in range(11)]
            assert all(answer.ok for answer in answers), site.log()
            first, *rest = (answer.elapsed.total_seconds() * 1000 for answer in answers)
            print(f"{page}: first {first:.0f} ms, then a median of {statistics.median(rest):.0f}")
        change = {"kind": "site", "setting": "backfill_depth", "new": 1}
        began, replays = time.monotonic(), f"{site.url}/api/v1/replays/"
        replay = session.post(replays, json={"changes": [change]}).json()
        while replay["state"] == "running":
            time.sleep(1)
            replay = session.get(f"{replays}{replay['id']}/").json()
        assert replay["state"] == "done", replay
        jobs = replay["result"]["present"]["jobs"]
        print(f"replay: {jobs:,} jobs, twice, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
