"""The overview, metrics and a replay, with a million finished jobs over three years.

python -m benchmarks.oversight [JOBS]
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import date, timedelta
from pathlib import Path

import requests

from benchmarks import long_history
from tests.support.servers import ME, Postgres
from tests.support.site import Shell, Site

EVERYTHING = f"since={date.today() - timedelta(days=long_history.DAYS + 1)}"
PAGES = ("/admin/overview/", f"/admin/overview/?{EVERYTHING}", "/metrics", "/health")


def main(count: int) -> None:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairway-")))
        root.chmod(0o755)
        stack.callback((postgres := Postgres(root / "postgres", durable=False)).stop)
        stack.callback((site := Site(root / "site", url := postgres.new_database())).close)
        members = [ME, *(f"user{n}" for n in range(49))]
        node = f'name = "n01"\ncpus = 128\nmem = "512GB"\n{site.node_keys(ssh=False)}'
        site.up(f'[[nodes]]\n{node}[[projects]]\nname = "ocean"\nmembers = {members}')
        Shell(site, root).finish("sbatch --wrap true")
        site.down()
        long_history.fill(url, count)
        session = requests.Session()
        session.trust_env = False
        session.get(site.up().link)
        session.headers["Authorization"] = f"Bearer {site.fairway('token', ME).stdout.strip()}"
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
