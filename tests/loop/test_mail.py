"""Mail is fair between users, and in order for each."""

import os
import smtplib
import threading

import pytest
from django.core.mail.backends import locmem

from scheduling.mail import outbox, sender
from scheduling.models import Mail
from tests.support.mail import send_due_mail
from tests.support.waiting import until


def enqueue(key, address, *subjects):
    outbox.enqueue([Mail(fairness_key=key, recipients=[address], subject=s) for s in subjects])


def test_a_jobs_mail_is_in_its_owners_queue_whoever_receives_it(loop):
    for user in ("owner", "lead", "owner"):
        loop.submit("--mail-type=BEGIN --mail-user=same@example.org", user)
    loop.run_until_idle()
    firsts = [outbox.next_due(key).job_id for key in outbox.fairness_keys()]
    assert sorted(firsts) == [1, 2]


@pytest.mark.parametrize("backlog", [2, 200])
def test_finding_whose_turn_it_is_costs_the_same_behind_any_backlog(
    db, django_assert_num_queries, backlog
):
    enqueue("1", "flood@example.org", *map(str, range(backlog)))
    enqueue("2", "other@example.org", "only")
    with django_assert_num_queries(5):
        assert [outbox.next_due(key).subject for key in outbox.fairness_keys()] == ["0", "only"]


@pytest.mark.parametrize(("code", "later"), [(450, ["a1", "a2", "a3"]), (550, [])])
def test_a_refused_address_holds_back_only_its_own_mail_and_keeps_its_order(
    loop, monkeypatch, mailoutbox, code, later
):
    def refuse(backend, messages):
        if messages[0].to == ["a@example.org"]:
            raise smtplib.SMTPRecipientsRefused({"a@example.org": (code, b"no")})
        return send(backend, messages)

    send = locmem.EmailBackend.send_messages
    enqueue("1", "a@example.org", "a1", "a2")
    enqueue("1", "b@example.org", "b1")
    with monkeypatch.context() as patch:
        patch.setattr(locmem.EmailBackend, "send_messages", refuse)
        send_due_mail()
        enqueue("1", "a@example.org", "a3")
        send_due_mail()
    assert [message.subject for message in mailoutbox] == ["b1"]
    loop.advance(5)
    send_due_mail()
    assert [message.subject for message in mailoutbox] == ["b1", *later]


def test_a_user_whose_mail_is_slow_has_one_thread_and_delays_nobody(monkeypatch):
    def send_due(key, should_stop):
        turns.append(key)
        if key == "slow":
            may_finish.wait()

    turns, may_finish = [], threading.Event()
    monkeypatch.setattr(sender, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(sender, "MAX_THREADS", 2)
    monkeypatch.setattr(outbox, "fairness_keys", lambda: ["slow", "ann", "bo"])
    monkeypatch.setattr(outbox, "next_due", bool)
    monkeypatch.setattr(outbox, "send_due", send_due)
    stop_reader, stop_writer = os.pipe()
    thread = threading.Thread(target=sender.Sender().run, args=[stop_reader])
    thread.start()
    try:
        until(lambda: min(turns.count("ann"), turns.count("bo")) >= 3)
        assert turns.count("slow") == 1
    finally:
        os.close(stop_writer)
        may_finish.set()
        thread.join()
        os.close(stop_reader)
