"""How quickly the API takes jobs in, while the loop reads and plans them."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.with_site import running_site
from tests.support.site import Site

LISTS, JOBS_IN_A_LIST, ARRAY_TASKS = 8, 1000, 100_000


def seconds_to_accept(site: Site, body: object) -> float:
    began = time.perf_counter()
    site.api("POST", "jobs/", json=body).raise_for_status()
    return time.perf_counter() - began


def job(number: int) -> dict[str, str]:
    """A job that needs the whole node, and so waits."""
    header = f"#SBATCH -c 16 -t {number % 50 + 10} -J run-{number} -o /dev/null"
    return {"script": f"#!/bin/bash\n{header}\necho {number}\n"}


def jobs_a_second(site: Site, clients: int) -> float:
    lists = [[job(n * LISTS + k) for n in range(JOBS_IN_A_LIST)] for k in range(LISTS)]
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(partial(seconds_to_accept, site), lists))
    return LISTS * JOBS_IN_A_LIST / (time.perf_counter() - began)


def main() -> None:
    with running_site() as site:
        blocker = {"script": "#!/bin/sh\n#SBATCH -c 16 -t 60 -o /dev/null\nexec sleep 3000\n"}
        site.wait(site.api("POST", "jobs/", json=blocker).json()["id"], "running")
        for clients in (1, 4):
            rate = statistics.median(jobs_a_second(site, clients) for _ in range(3))
            print(f"jobs accepted a second, in lists, {clients} at a time: {rate:.0f}")
        array = {**job(0), "array": f"1-{ARRAY_TASKS}"}
        taken = statistics.median(seconds_to_accept(site, array) for _ in range(5))
        print(f"an array of {ARRAY_TASKS:,} tasks is accepted in: {1000 * taken:.0f} ms")


if __name__ == "__main__":
    main()
