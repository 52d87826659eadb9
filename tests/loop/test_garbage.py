"""The loop frees its old copies of jobs without a full garbage collection, which would pause it."""

import gc
import weakref

from scheduling.loop import gc_tuning
from tests.support.commands import Commands


def test_a_replaced_or_finished_job_is_freed_at_once(loop):
    cli = Commands("owner", loop)
    job = cli.submit("sbatch -H --wrap true")
    gc.disable()
    try:
        for line in (f"scontrol update job={job} name=new", f"scancel {job}"):
            old_copy = weakref.ref(loop.scheduler.active_jobs.jobs[job])
            cli(line)
            loop.run_until_idle()
            assert old_copy() is None
    finally:
        gc.enable()


def test_a_large_heap_is_collected_only_if_new_jobs_do_not_explain_its_growth(loop, monkeypatch):
    collections = []
    monkeypatch.setattr(gc, "set_threshold", lambda *thresholds: None)
    monkeypatch.setattr(gc, "collect", lambda: collections.append(1))
    collector = gc_tuning.GarbageCollector()

    def collects(jobs, million_blocks, after_seconds=10):
        monkeypatch.setattr(gc_tuning.sys, "getallocatedblocks", lambda: million_blocks * 10**6)
        loop._clock.shift(after_seconds)
        collections.clear()
        collector.poll(jobs)
        return bool(collections)

    assert not collects(50_000, 2)
    assert not collects(100_000, 4)
    assert collects(100_000, 5)
    assert not collects(200_000, 9)
    assert collects(200_000, 9, after_seconds=4000)
