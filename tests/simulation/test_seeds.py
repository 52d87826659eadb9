"""A few short seeds, the faults that the checks must catch, and the replay of a seed."""

import os
import re
import subprocess
import sys

import pytest

from scheduling.accounting import ledger
from scheduling.lifecycle import transactions
from scheduling.loop import scheduler
from scheduling.loop.agent_reports import AgentReportHandler
from scheduling.planner import limits
from tests.simulation import admins, faults
from tests.simulation.profiles import LARGE, SMALL
from tests.simulation.simulation import SeedFailedError, Simulation

SHORT_SMALL = SMALL._replace(steps=200)
SHORT_LARGE = LARGE._replace(
    steps=40, burst_jobs=60, max_live_jobs=60, weights=LARGE.weights | {"fault": 50}
)
# Only plain jobs and faults, in which a planted fault soon shows.
PLAIN = SMALL._replace(
    burst_variety=0,
    instant_jobs=0,
    slice_sizes=(None,),
    emphases=(1,),
    weights={"pass": 4, "messages": 3, "time": 2, "burst": 2, "fault": 2},
)


@pytest.mark.parametrize("profile", [SHORT_SMALL, SHORT_LARGE], ids=["small", "large"])
def test_every_check_holds_through_a_short_seed(db, profile):
    outcome = Simulation(1, profile).run()

    assert outcome.totals["attempts"] > 0
    assert outcome.faults.total() > 0


def send_before_the_commit(patch):
    save = scheduler.Scheduler._save

    def save_and_send(self, changes):
        save(self, changes)
        self.launcher.send_launch_requests(self.config)
        self.node_manager.flush()

    patch.setattr(scheduler.Scheduler, "_save", save_and_send)
    patch.setattr(faults, "FAULTS", {faults.crash_loop: 1})


def miss_the_last_charge_of_a_pass(patch):
    charge = ledger.charge
    patch.setattr(ledger, "charge", lambda ended: charge(ended[:-1]))


def relaunch_what_a_rebooted_node_lacks(patch):
    reconcile = AgentReportHandler.reconcile

    def ignore_the_reboot(handler, changes, node_id, welcome):
        for attempt in handler.active_jobs.attempts_on_node(node_id):
            attempt.started_at = None
            for part in attempt.placement:
                part["incarnation"] = welcome["incarnation"]
        return reconcile(handler, changes, node_id, welcome)

    def empty_a_spool(world):
        for node in [node for node in world.nodes.values() if node.runs][:1]:
            node.restart(keeps_spool=False)

    patch.setattr(AgentReportHandler, "reconcile", ignore_the_reboot)
    patch.setattr(faults, "FAULTS", {empty_a_spool: 1})


def allow_one_job_too_many(patch):
    of_job = limits.LimitUsage.of_job

    class WithoutTheNewJob(limits.LimitUsage):
        @classmethod
        def of_job(cls, *arguments):
            return of_job(*arguments)._replace(jobs=0)

    patch.setattr(limits, "LimitUsage", WithoutTheNewJob)
    limit = {"name": "two", "running_jobs": 2}
    patch.setattr(faults, "FAULTS", {lambda world: admins.apply(world, limits=[limit]): 1})


def lose_a_row_of_the_inbox(patch):
    patch.setattr(scheduler, "empty_inbox", lambda: transactions.empty_inbox()[1:])


def run_seeds(profile, seeds):
    for seed in seeds:
        Simulation(seed, profile).run()


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (send_before_the_commit, "never committed|launched twice"),
        (miss_the_last_charge_of_a_pass, "has been charged"),
        (relaunch_what_a_rebooted_node_lacks, "launched twice"),
        (allow_one_job_too_many, "is over Limit"),
        (lose_a_row_of_the_inbox, "in memory and in the database differ"),
    ],
)
def test_a_planted_fault_is_caught(db, monkeypatch, plant, complaint):
    plant(monkeypatch)

    with pytest.raises(SeedFailedError, match=complaint) as failure:
        run_seeds(PLAIN, range(5))

    assert re.search(r"fails at step \d+.*Its last actions.*--seed \d", str(failure.value), re.S)


@pytest.mark.slow
def test_a_seed_replays_exactly_in_another_process():
    def actions(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--profile=small", "--seeds=2", "-v"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "FAIRWAY_TEST_DATABASE": ""}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return [line for line in done.stdout.splitlines() if "CPU time" not in line]

    first = actions("1")

    assert sum("trace" in line for line in first) == 2
    assert first == actions("2")
