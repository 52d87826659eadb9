"""The cases: what the heavy user or an admin does, and the check that it had its effect."""

import os
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from benchmarks.bystander.testbed import BRIEF, WAITING_NAME, Testbed, expect

WIDEST = 10_000  # The most dependencies that a job may have.
OBEY_SECONDS = 15  # For a job to end after a cancel or its walltime. The kill delay is 2 s.
_SGE = "FAIRWAY_FLAVOUR=sge"

# Dependencies


def _submit_dependents(testbed: Testbed, count: int) -> None:
    """Submit jobs that each depend on all the waiting ones."""
    ids = testbed.waiting_ids
    after = f"--dependency=afterok:$(seq -s : {ids[0]} {ids[-1]})"
    for _ in range(count):
        testbed.sbatch(f"-p wide {BRIEF} {after} --wrap true")
    _expect_blocked(testbed, count)


def _expect_blocked(testbed: Testbed, count: int) -> None:
    testbed.wait_until_digested()
    blocked = testbed.run("squeue --me -h -p wide -o %r").split().count("Dependency")
    expect(blocked == count, f"{blocked} jobs wait for a dependency, not {count}")


def wide_dependency(testbed: Testbed, size: int) -> None:
    _submit_dependents(testbed, 1)


def many_wide_dependencies(testbed: Testbed, size: int) -> None:
    _submit_dependents(testbed, size)
    testbed.replace_leader()
    _expect_blocked(testbed, size)


def hold_jid(testbed: Testbed, size: int) -> None:
    count = 51
    qsub = f"{_SGE} qsub -q wide -hold_jid {WAITING_NAME} -b y true"
    testbed.run(f"for _ in $(seq {count}); do {qsub}; done")
    _expect_blocked(testbed, count)


# Changes to many jobs


def cancel_task_ids(testbed: Testbed, size: int) -> None:
    job_id = testbed.sbatch(f"-p full --array=1-{2 * size} --wrap true")
    testbed.run(f"scancel $(seq -f {job_id}_%.0f 1 2 {2 * size})")
    cancelled = testbed.job_field(job_id, "cancelled_count")
    expect(cancelled == size, f"{cancelled:,} tasks were cancelled")


def cancel_all(testbed: Testbed, size: int) -> None:
    testbed.run("scancel -u $USER")
    expect(not (left := testbed.count_jobs("ended_at IS NULL")), f"{left:,} jobs are left")


def hold_and_release(testbed: Testbed, size: int) -> None:
    for command, state in (("qhold", "held"), ("qrls", "queued")):
        testbed.run(f"{_SGE} {command} -u $USER > /dev/null")
        found = testbed.count_jobs(f"state = '{state}'")
        expect(found == size, f"{found:,} jobs are {state} after {command}")


def change_all(testbed: Testbed, size: int) -> None:
    testbed.run(f"{_SGE} qalter -u $USER -l h_rt=1800 > /dev/null")
    expect((found := testbed.count_jobs("walltime_seconds = 1800")) == size, f"{found:,} changed")


def api_list(testbed: Testbed, size: int) -> None:
    """Each job has a walltime of its own, so that the planner cannot judge any two together."""
    script = "#!/bin/sh\n#SBATCH -p full -J listed -t {}\ntrue\n"
    jobs = [{"script": script.format(minutes)} for minutes in range(1, size + 1)]
    response = testbed.site.api("POST", "jobs/", testbed.heavy.account, json=jobs)
    expect(response.status_code == 201, f"the list was refused: {response.text[:200]}")
    testbed.wait_until_digested()


def self_submitting_script(testbed: Testbed, size: int) -> None:
    testbed.heavy.write("again", "#!/bin/sh\nsbatch -p real -t 1 -o /dev/null again\n")
    for _ in range(3):
        for _ in range(size):
            last = testbed.sbatch("-p real -t 1 again")
        successors = f"id > {last}"
        testbed.wait(lambda new=successors: testbed.count_jobs(new) > 2 * size, "its successors")
        testbed.run("scancel --me")
        testbed.wait(lambda: not testbed.count_jobs("ended_at IS NULL"), "its end", OBEY_SECONDS)


# Arrays


def array_with_gaps(testbed: Testbed, size: int) -> None:
    job_id = testbed.sbatch(f"-p wide {BRIEF} --hold --array=1-{size}%4 --wrap true")
    testbed.run(f"{_SGE} qdel {job_id} -t 1-{size}:3 > /dev/null; scontrol release {job_id}")
    cancelled = testbed.job_field(job_id, "cancelled_count")
    expect(cancelled == len(range(0, size, 3)), f"{cancelled:,} tasks were cancelled")
    testbed.wait(lambda: testbed.job_field(job_id, "completed_count") >= 500, "500 tasks")


def abandoned_listings(testbed: Testbed, size: int) -> None:
    job_id = testbed.sbatch(f"-p full --array=1-{size} --wrap true")
    for _ in range(12):
        done = testbed.attempt(f"timeout 1 qstat -ft '{job_id}[]' > /dev/null")
        expect(done.returncode in (0, 124), f"qstat failed: {done.stderr.strip()}")


def mail_for_each_task(testbed: Testbed, size: int) -> None:
    address = f"heavy{size}@example.org"
    mail = f"--mail-type=END,ARRAY_TASKS --mail-user={address}"
    testbed.sbatch(f"-p wide {BRIEF} --array=1-{size} {mail} --wrap true")
    messages = testbed.smtp.messages
    testbed.wait(lambda: sum(address in m.recipients for m in messages) >= size, "all the mail")


def large_script(testbed: Testbed, size: int) -> None:
    testbed.heavy.write("large", "#!/bin/sh\n" + f": {'x' * 997}\n" * 4000)
    job_id = testbed.sbatch(f"-p wide {BRIEF} --array=1-{size} large")
    testbed.wait(lambda: testbed.job_field(job_id, "completed_count") == size, "all the tasks")


# Launches that hang


def _expect_stuck_jobs_to_end(testbed: Testbed, count: int, options: str) -> None:
    """Submit jobs whose launch hangs. Half are cancelled, and half have a walltime of 3 s."""

    def submit(walltime: int) -> list[str]:
        qsub = f"echo 'sleep 60' | qsub -q real -j oe {options} -l walltime={walltime}"
        return re.findall(r"^\d+", testbed.run(f"for _ in $(seq {count}); do {qsub}; done"), re.M)

    def count_attempts(ids: list[str], condition: str) -> int:
        attempts = f"scheduling_attempt WHERE job_id IN ({', '.join(ids)})"
        return int(testbed.value(f"SELECT count(*) FROM {attempts} AND {condition}"))

    to_cancel, to_expire = submit(60), submit(3)
    testbed.wait(lambda: count_attempts(to_cancel + to_expire, "TRUE") >= 2 * count, "launches")
    time.sleep(1)  # Nothing shows that a launch has reached the point at which it hangs.
    testbed.run(f"qdel {' '.join(to_cancel)}")
    for ids, cause in ((to_cancel, "cancelled"), (to_expire, "walltime")):
        testbed.wait(
            lambda ids=ids, cause=cause: count_attempts(ids, f"cause = '{cause}'") == count,
            f"the stuck jobs to end as `{cause}`",
            OBEY_SECONDS,
        )


def output_to_fifo(testbed: Testbed, size: int) -> None:
    testbed.run("mkfifo fifo")
    fifo = testbed.heavy.directory / "fifo"
    try:
        _expect_stuck_jobs_to_end(testbed, size, f"-o {fifo}")
    finally:
        os.close(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK))  # This frees whatever is still stuck.
        fifo.unlink()


def hanging_profile(testbed: Testbed, size: int) -> None:
    profile = testbed.heavy.home / ".bash_profile"
    profile.write_text(f"while [ -e {profile} ]; do sleep 1; done\n")
    try:
        _expect_stuck_jobs_to_end(testbed, size, "-o /dev/null")
    finally:
        profile.unlink()


# Single requests


def requeue_into_closed_queue(testbed: Testbed, size: int) -> None:
    only_for = '[[queues]]\nname = "closing"\nusers = ["{}"]\n'
    testbed.apply(only_for.format(testbed.heavy.account))
    ids = [testbed.sbatch(f"-p closing {BRIEF} --requeue --wrap true") for _ in range(size)]
    completed = f"id >= {ids[0]} AND state = 'completed'"
    testbed.wait(lambda: testbed.count_jobs(completed) == size, "the jobs' first runs")
    testbed.apply(only_for.format(testbed.bystander.account))
    for job_id in ids:
        done = testbed.attempt(f"scontrol requeue {job_id}")
        expect(done.returncode and "closing" in done.stderr, "the requeue was not refused")


def long_exclusion(testbed: Testbed, size: int) -> None:
    """The site has few of these nodes, so a refusal that says so is an answer too."""
    for _ in range(size):
        done = testbed.attempt(f"sbatch -p wide {BRIEF} -x 's[1-100000]' --wrap true")
        expect(not done.returncode or "node" in done.stderr, f"sbatch failed: {done.stderr[:200]}")


def unusual_times(testbed: Testbed, size: int) -> None:
    year = datetime.now(UTC).year + 2
    sbatch = f"sbatch --parsable -p wide --begin={year}-01-01T09:00 --wrap true"
    job_id = int(testbed.run(f"TZ=JST-9 {sbatch}"))
    is_right = f"EligibleTime={year}-01-01T00:00:00" in testbed.run(f"scontrol show job {job_id}")
    expect(is_right, "--begin was not read in the zone JST-9")
    listed = testbed.run("sacct -S 1970-01-01 -nX -o JobID").split()
    expect(str(job_id) in listed, "sacct did not list the job")


# What admins do


def site_apply(testbed: Testbed, size: int) -> None:
    points = testbed.value("SELECT age_points FROM scheduling_site") + 1
    testbed.apply(f"[site]\nage_points = {points}\n")
    expect(testbed.value("SELECT age_points FROM scheduling_site") == points, "nothing changed")


def add_member(testbed: Testbed, size: int) -> None:
    members = "SELECT count(*) FROM scheduling_membership"
    before = testbed.value(members)
    testbed.apply(f'[[projects]]\nname = "ocean"\nmembers = ["member{before}"]\n')
    expect(testbed.value(members) == before + 1, "no member was added")


def drain_node(testbed: Testbed, size: int) -> None:
    for action, is_drained in (("drain", True), ("resume", False)):
        testbed.fairway("node", action, "full")
        testbed.wait_until_digested()
        state = testbed.run("sinfo -h -n full -p full -o %T").strip()
        expect(state.startswith("drain") == is_drained, f"after {action}, the node is {state}")


def takeover(testbed: Testbed, size: int) -> None:
    testbed.replace_leader()
    testbed.wait_until_digested()
    expect((found := testbed.count_jobs("state = 'queued'")) == size, f"{found:,} jobs wait")


def import_history(testbed: Testbed, size: int) -> None:
    lines = ["JobID|User|Account|Partition|Submit|Start|End|State|AllocCPUS|JobName"]
    for n in range(size):
        start = int(time.time()) - 300 * (size - n) - 86400
        times = f"{start - 60}|{start}|{start + 1 + n % 7200}"
        lines.append(f"{size + n}|old{n // 20 % 50}|past|wide|{times}|COMPLETED|4|old{size}")
    testbed.fairway("import", "sacct", testbed.heavy.write("past", "\n".join(lines)), "--apply")
    found = testbed.value(f"SELECT count(*) FROM scheduling_job WHERE name = 'old{size}'")
    expect(found == size, f"{found:,} jobs were imported")


class Case(NamedTuple):
    """`sizes` has the usual size and, where the limits allow a larger one, up to ten times that.

    `waiting` is the number of the heavy user's jobs that wait before the case begins.
    """

    run: Callable[[Testbed, int], None]
    sizes: tuple[int, ...]
    unit: str
    waiting: int | None = 0  # None stands for the case's size.
    seconds: int = 120  # The time-out.

    @property
    def name(self) -> str:
        return self.run.__name__


# Cases with the same number of waiting jobs share a site, in this order. The last leaves none.
CASES = (
    Case(wide_dependency, (9_000, WIDEST), "dependencies", waiting=None),
    Case(many_wide_dependencies, (10, 100), "jobs", waiting=WIDEST, seconds=400),
    Case(hold_jid, (1_000, 10_000), "namesakes", waiting=None, seconds=300),
    Case(cancel_task_ids, (5_000, 50_000), "ids"),
    Case(api_list, (500, 5_000), "jobs"),
    Case(array_with_gaps, (100_000, 1_000_000), "tasks"),
    Case(abandoned_listings, (100_000, 1_000_000), "tasks"),
    Case(mail_for_each_task, (1_000, 10_000), "tasks", seconds=300),
    Case(self_submitting_script, (1, 10), "copies"),
    Case(output_to_fifo, (1, 10), "pairs"),
    Case(hanging_profile, (1, 10), "pairs"),
    Case(large_script, (128, 1_280), "tasks"),
    Case(requeue_into_closed_queue, (1, 10), "jobs"),
    Case(long_exclusion, (1, 10), "calls"),
    Case(unusual_times, (1,), "job"),
    Case(import_history, (5_000, 50_000), "jobs", seconds=300),
    Case(site_apply, (10_000, 100_000), "waiting", waiting=None),
    Case(add_member, (10_000, 100_000), "waiting", waiting=None),
    Case(drain_node, (10_000, 100_000), "waiting", waiting=None),
    Case(takeover, (10_000, 100_000), "waiting", waiting=None),
    Case(change_all, (10_000,), "jobs", waiting=None),
    Case(hold_and_release, (10_000, 100_000), "jobs", waiting=None, seconds=300),
    Case(cancel_all, (50_000, 500_000), "jobs", waiting=None, seconds=600),
)
