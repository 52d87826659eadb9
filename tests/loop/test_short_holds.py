"""Work that grows with the site is done outside the scheduler lock, or a bounded part at a time."""

import threading
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.utils import timezone

from nodes.models import Node
from scheduling import planner_input, reservations
from scheduling.accounting import corrections
from scheduling.cluster import draining
from scheduling.core.errors import RequestError
from scheduling.db import lock_holds, slices
from scheduling.lifecycle import environments
from scheduling.loop import daily_charges
from scheduling.models import Charge, Payload, Reservation, Template
from tests.support.forms import form_with
from tests.support.history import command

RESERVE = "scontrol create reservation StartTime=now+30minutes Duration=60 CoreCnt={}"


def is_locked():
    return threading.get_ident() in lock_holds.holds_by_thread


def once_after_placing(monkeypatch, action):
    real, actions = reservations.place, [action]

    def place(*arguments):
        real(*arguments)
        if actions:
            assert not is_locked()
            actions.pop()()

    monkeypatch.setattr(reservations, "place", place)


@pytest.mark.parametrize("way", ["command", "admin"])
def test_a_reservation_reads_the_running_jobs_before_it_takes_the_lock(loop, as_, monkeypatch, way):
    assert loop.states(loop.submit("-a 1-3 -t 600")) == ["running"]
    real, reads = planner_input.to_running_job, []
    monkeypatch.setattr(
        planner_input, "to_running_job", lambda *given: reads.append(is_locked()) or real(*given)
    )
    if way == "command":
        command("boss", RESERVE.format(1))
    else:
        start = {"starts_at_0": loop.now.date() + timedelta(days=2), "starts_at_1": "12:00"}
        form = start | {"cores": 1, "duration_seconds": "01:00:00"}
        as_("boss").post("/admin/scheduling/reservation/add/", form)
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
    loop.advance(daily_charges.POLL_SECONDS)
    assert (max(counts), Charge.objects.count()) == (1, 4)


def test_large_payloads_are_erased_few_at_a_time(loop, monkeypatch):
    monkeypatch.setattr(environments, "BATCH_CHARACTERS", 15_000)
    command("owner", "scancel " + " ".join(str(loop.submit("-H")) for _ in range(5)))
    Payload.objects.update(script="#" * 10_000)
    loop.advance(1)
    erased = Payload.objects.exclude(erased_at=None)
    assert [erased.count() for _ in environments.erase_ended_before(timezone.now())] == [2, 4, 5]


def test_the_admins_evacuation_works_in_slices_with_no_lock_around_them(loop, as_, monkeypatch):
    loop.apply(nodes=[{"name": f"more{n}", "ssh": f"more{n}", "cpus": 1} for n in range(4)])
    monkeypatch.setattr(draining, "NODES_PER_SLICE", 2)
    seen = []
    monkeypatch.setattr(slices, "between_slices", lambda: seen.append(is_locked()))
    monkeypatch.setattr(draining, "migrate_jobs", lambda *_: seen.append(is_locked()) or [])
    ids = [str(pk) for pk in Node.objects.values_list("pk", flat=True)]
    form = {"action": "evacuate", "_selected_action": ids, "confirmed": ",".join(ids)}
    assert as_("boss").post("/admin/nodes/node/", form).status_code == 302
    assert (seen, Node.objects.filter(drained=True).count()) == ([False] * 3, 5)


def test_a_template_is_checked_outside_its_transaction_and_keeps_a_change_made_meanwhile(
    loop, as_, monkeypatch
):
    def clean(template):
        depths.append(len(connection.savepoint_ids))
        Template.objects.update(description="Theirs")

    address = as_("owner").post("/templates/new/", {"name": "old", "script": "true"}).url
    form, depths = form_with(as_("owner").get(f"{address}edit/"), "script"), []
    monkeypatch.setattr(Template, "clean", clean)
    assert form.send(name="new").status_code == 302
    assert depths == [len(connection.savepoint_ids)] * 2
    assert Template.objects.values_list("name", "description").get() == ("new", "Theirs")


def test_two_refunds_at_once_give_a_charge_back_once(loop, monkeypatch):
    def after_another_refund(*arguments):
        entries = real(*arguments)
        assert not is_locked()
        monkeypatch.setattr(corrections, "_refund_entries", real)
        corrections.refund(job, reason="first", author=boss)
        return entries

    job_id = loop.submit("-t 60")
    loop.advance(60)
    loop.end(job_id)
    job, boss, real = (
        loop.job(job_id),
        User.objects.get(username="boss"),
        corrections._refund_entries,
    )
    monkeypatch.setattr(corrections, "_refund_entries", after_another_refund)
    with pytest.raises(RequestError, match="no charge to give back"):
        corrections.refund(job, reason="second", author=boss)
    assert sorted(Charge.objects.values_list("core_seconds", flat=True)) == [-60, 60]
