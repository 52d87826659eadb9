"""The kinds of seed: how large the site is, how much is submitted, and how often things fail."""

from typing import NamedTuple


class Profile(NamedTuple):
    name: str
    steps: int
    nodes: int
    max_live_jobs: int  # Users submit no more while this many jobs are unfinished.
    burst_jobs: int  # The most jobs that one call of the API submits.
    burst_variety: float  # See `job_requests.random_request`.
    instant_jobs: float  # The share of scripts that end as soon as they start.
    slice_sizes: tuple  # Each of `SLICE_CONSTANTS` gets one of these. None is its real value.
    emphases: tuple  # See `World.emphasis`.
    weights: dict  # How often each kind of step is taken: see `simulation.STEPS`.


SMALL = Profile(
    name="small",
    steps=400,
    nodes=4,
    max_live_jobs=40,
    burst_jobs=6,
    burst_variety=1,
    instant_jobs=0.1,
    slice_sizes=(1, 2, 3, 5, None, None, None),
    emphases=(0.05, 0.05, 1, 1, 4),
    weights={
        "pass": 22,
        "settle": 2,
        "messages": 22,
        "time": 12,
        "background": 2,
        "submit": 10,
        "burst": 2,
        "control": 12,
        "admin": 5,
        "fault": 10,
    },
)
LARGE = Profile(
    name="large",
    steps=500,
    nodes=16,
    max_live_jobs=200,
    burst_jobs=1200,
    burst_variety=0.03,
    instant_jobs=0.85,
    slice_sizes=(200, None, None, None),
    emphases=(1,),
    weights={
        "pass": 18,
        "settle": 4,
        "messages": 18,
        "time": 14,
        "background": 1,
        "submit": 4,
        "burst": 22,
        "control": 5,
        "admin": 2,
        "fault": 36,
    },
)
PROFILES = {profile.name: profile for profile in (SMALL, LARGE)}

# The counts that bound a pass or a slice of long work. Seeds shrink them, so that work is split.
# Each has the factor by which a profile's slice size is multiplied.
SLICE_CONSTANTS = {
    "scheduling.accounting.fair_share.ATTEMPTS_PER_STEP": 1,
    "scheduling.accounting.fair_share.ROWS_PER_STEP": 1,
    "scheduling.cluster.draining.NODES_PER_SLICE": 1,
    "scheduling.config.cluster_config.MAX_ROWS_BY_ID": 1,
    "scheduling.lifecycle.action_slices.SLICE_WEIGHT": 1,
    "scheduling.lifecycle.change_set.MAX_RANGES_PER_ROW": 1,
    "scheduling.lifecycle.live_tasks.INDEX_FROM": 1,
    "scheduling.lifecycle.modify.JOBS_PER_SLICE": 1,
    "scheduling.lifecycle.modify.MAX_ROWS_AT_ONCE": 1,
    "scheduling.loop.daily_charges.MAX_ATTEMPTS_PER_PASS": 1,
    "scheduling.loop.daily_charges.MAX_CHANGES_PER_PASS": 1,
    "scheduling.loop.dependencies.rows.KEEP_FROM_RANGES": 1,
    "scheduling.loop.dependencies.singletons._JOBS_PER_QUERY": 1,
    "scheduling.loop.dependencies.targets.MAX_UNMERGED_OUTCOMES": 1,
    "scheduling.loop.dependencies.targets.TASKS_PER_STEP": 1,
    "scheduling.loop.dependencies.tracker.MAX_COST_PER_PASS": 15,
    "scheduling.loop.dependencies.user_work.JOBS_PER_STEP": 1,
    "scheduling.loop.dependencies.user_work.RANGES_PER_STEP": 1,
    "scheduling.loop.dependencies.user_work.ROWS_PER_STEP": 1,
    "scheduling.loop.dispatcher.PREEMPTIONS_PER_PASS": 1,
    "scheduling.loop.dispatcher.RENEWALS_PER_PASS": 1,
    "scheduling.loop.due_actions.ROWS_PER_PASS": 1,
    "scheduling.loop.due_actions.TIMERS_PER_PASS": 1,
    "scheduling.loop.fencing.MANY_DEPENDENCIES": 1,
    "scheduling.loop.immediate_jobs.JOBS_PER_PASS": 1,
    "scheduling.loop.job_loader.ROWS_PER_PASS": 1,
    "scheduling.loop.launcher.WORK_PER_PASS": 100,
    "scheduling.loop.reason_updater.JOBS_PER_WRITE": 1,
    "scheduling.loop.scheduler.MAX_MESSAGES_PER_PASS": 1,
    "scheduling.planner.backlog.MAX_SHARED_CLASSES": 1,
    "scheduling.planner.search.NODES_PER_STEP": 1,
    "scheduling.planner.slicing.FULL_SLICES_BEFORE_EARLY_STARTS": 1,
    "scheduling.planner.slicing.FULL_SLICES_PER_SCAN": 1,
    "scheduling.planner.slicing.MAX_EARLY_STARTS": 1,
    "scheduling.planner.slicing.MAX_STARTS": 1,
    "scheduling.planner.slicing.MAX_WORK": 50,
}
