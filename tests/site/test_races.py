"""Cancel, hold, release and requeue, at the same jobs as they start and finish."""

import json
import random
from collections import Counter

import pytest

from scheduling.core.states import ACTIVE, FINISHED, WAITING, State, check_transition
from tests.support.leftovers import leftovers
from tests.support.waiting import until

JOBS, USERS, ROUNDS = 4, 3, 8
COMMANDS = ["scontrol hold", "scontrol release", "scontrol requeue"] * 2 + ["scancel", "qrerun"]
# It leaves a process and a file for the node to clear away.
SCRIPT = """#!/bin/sh
echo $FAIRWAY_JOB_ATTEMPT >> ran; : > $TMPDIR/left; sleep 999 &
sleep 0.$((SLURM_JOB_ID % 4))"""
READ_RECORDS = """
import json
from scheduling.models import Attempt, Event, Task, Usage
own, fields = {{"job__in": {jobs}}}, ("id", "ncpus", "running_seconds", "cause", "started_at")
print(json.dumps({{
    "charged": sum(map(sum, Usage.objects.values_list("core_seconds", "runs"))),
    "attempts": list(Attempt.objects.filter(**own).values(*fields)),
    "events": list(Event.objects.filter(**own).values_list("job", "kind", "text")),
    "states": list(Task.objects.filter(**own).values_list("job", "state")),
}}, default=str))"""


def records(site, jobs):
    return json.loads(site.fairway("shell", "-v0", "-c", READ_RECORDS.format(jobs=jobs)).stdout)


def replay(events):
    """The state that a job's history leads to, by legal moves alone."""
    state, is_held, is_cancelled = State.QUEUED, False, False
    for (kind, text), (following, _) in zip(events, [*events[1:], ("", "")], strict=True):
        old = state
        if kind in ("held", "released"):
            assert old not in FINISHED
            is_held = kind == "held"
        waiting = State.HELD if is_held else State.QUEUED
        match kind:
            case "held" | "released" if old in WAITING:
                state = waiting
            case "dispatched":
                assert (old, is_cancelled) == (State.QUEUED, False)
                state = State.STARTING
            case "started":
                assert old in (State.STARTING, State.EXITING)
                state = State.RUNNING if old == State.STARTING else old
            case "cancelled":
                state, is_cancelled = State.EXITING if old in ACTIVE else State.CANCELLED, True
                assert old not in FINISHED
            case "requeue":
                assert (old in ACTIVE, is_cancelled) == (True, False)
                state = State.EXITING
            case "ended":
                assert old in ACTIVE
                if text.endswith("to be run again") and not is_cancelled:
                    assert following == "requeued"
                else:
                    state = State.COMPLETED if text == "Exited with status 0" else State.CANCELLED
                    assert is_cancelled or state == State.COMPLETED
            case "requeued":
                assert old in (State.EXITING, *FINISHED)
                state, is_cancelled = waiting, False
        if state != old:
            check_transition(old, state)
    return state


@pytest.mark.both_setups
def test_racing_commands_leave_legal_histories_true_charges_and_nothing_else(site, sh):
    rng, jobs, before = random.Random(6), [], records(site, [])["charged"]
    for _ in range(ROUNDS):
        fresh = [sh.submit("sbatch --hold --mem 100M -o /dev/null", SCRIPT) for _ in range(JOBS)]
        lines = [f"scontrol release {','.join(map(str, fresh))}"]
        for _ in range(USERS):
            lines += [";".join(f"{rng.choice(COMMANDS)} {rng.choice(fresh)}" for _ in range(6))]
        said = sh.run(" ".join(f"({line}) &" for line in lines) + " wait").stderr
        assert "Fairway could not" not in said
        jobs += fresh
    sh.run(f"scontrol release {','.join(map(str, jobs))}")
    for job_id in jobs:
        site.wait(job_id)

    found = records(site, jobs)
    for job_id, state in found["states"]:
        events = [(kind, text) for job, kind, text in found["events"] if job == job_id]
        assert replay(events) == state, events
    kinds = {kind for _, kind, _ in found["events"]}
    assert kinds >= {"held", "released", "requeued", "cancelled", "started", "ended"}
    attempts, runs = found["attempts"], Counter(map(int, sh.read("ran").split()))
    assert set(runs.values()) == {1}
    assert {a["id"] for a in attempts if a["cause"] == "exit"} <= runs.keys()
    assert runs.keys() <= {a["id"] for a in attempts if a["cause"]}
    used = sum(a["ncpus"] * int(a["running_seconds"]) + bool(a["started_at"]) for a in attempts)
    assert found["charged"] - before == pytest.approx(used)
    until(
        lambda: not leftovers(site.spool, site.scratch), lambda: leftovers(site.spool, site.scratch)
    )
