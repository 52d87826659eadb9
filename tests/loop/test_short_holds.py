"""Work that grows with the site is done outside the scheduler lock, or a bounded part at a time."""

import threading

import pytest
from django.utils import timezone

from scheduling import planner_input, reservations
from scheduling.db import lock_holds
from scheduling.lifecycle import environments
from scheduling.loop import daily_charges
from scheduling.models import Charge, Payload, Reservation
from tests.support.history import command

RESERVE = "scontrol create reservation StartTime=now+30minutes Duration=60 CoreCnt={}"


def is_locked():
    return threading.get_ident() in lock_holds.holds_by_thread


def once_after_placing(monkeypatch, action):
    real, actions = reservations._place, [action]

    def place(*arguments):
        real(*arguments)
        if actions:
            assert not is_locked()
            actions.pop()()

    monkeypatch.setattr(reservations, "_place", place)


def test_a_reservation_reads_the_running_jobs_before_it_takes_the_lock(loop, monkeypatch):
    assert loop.states(loop.submit("-a 1-3 -t 600")) == ["running"]
    real, reads = planner_input.to_running_job, []
    monkeypatch.setattr(
        planner_input, "to_running_job", lambda *given: reads.append(is_locked()) or real(*given)
    )
    command("boss", RESERVE.format(1))
    assert (reads, Reservation.objects.count()) == ([False] * 3, 1)


def test_a_reservation_yields_to_a_job_that_starts_meanwhile(loop, monkeypatch):
    loop.states(loop.submit("-t 5"))
    once_after_placing(monkeypatch, lambda: loop.states(loop.submit("-c 3 -t 600")))
    with pytest.raises(AssertionError, match="conflicts with job 2"):
        command("boss", RESERVE.format(2))
    assert not Reservation.objects.exists()


def test_a_reservation_yields_to_another_that_is_made_meanwhile(loop, monkeypatch):
    once_after_placing(monkeypatch, lambda: command("boss", RESERVE.format(3)))
    with pytest.raises(AssertionError, match="conflicts with the reservation"):
        command("boss", RESERVE.format(2))
    assert Reservation.objects.count() == 1


@pytest.mark.parametrize("bound", ["MAX_ATTEMPTS_PER_PASS", "MAX_CHANGES_PER_PASS"])
def test_midnight_charges_a_bounded_number_of_runs_in_each_pass(loop, monkeypatch, bound):
    monkeypatch.setattr(daily_charges, bound, 1)
    real, counts = daily_charges.ledger.charge_so_far, []
    monkeypatch.setattr(
        daily_charges.ledger,
        "charge_so_far",
        lambda charges, until: (counts.append(len(charges)), real(charges, until)),
    )
    loop.submit("-a 1-4 -t 1500")
    loop.advance(86400)
    for _ in range(4):
        loop.advance(1)
    assert (max(counts), Charge.objects.count()) == (1, 4)


def test_large_payloads_are_erased_few_at_a_time(loop, monkeypatch):
    monkeypatch.setattr(environments, "BATCH_CHARACTERS", 15_000)
    command("owner", "scancel " + " ".join(str(loop.submit("-H")) for _ in range(5)))
    Payload.objects.update(script="#" * 10_000)
    loop.advance(1)
    erased = Payload.objects.exclude(erased_at=None)
    assert [erased.count() for _ in environments.erase_ended_before(timezone.now())] == [2, 4, 5]
