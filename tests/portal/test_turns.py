"""A web worker's turns: fair between users, and given up by a waiting or abandoned request."""

import socket
import threading
from concurrent.futures import wait

import pytest

from portal.server import served_request, turns
from portal.server.turns import TurnQueue
from portal.server.worker_pool import RequestThreadPool
from scheduling.db.slices import ClientGoneError, check_client, watching_client
from tests.support.waiting import until


@pytest.fixture
def serve(monkeypatch):
    """Serve a user's request in a pool of six slots, and return its future and client socket."""
    monkeypatch.setattr(turns, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(served_request, "POLL_SECONDS", 0.05)
    pool = RequestThreadPool(6)
    started = []

    def start(user, work):
        ours, theirs = socket.socketpair()

        def handle():
            with ours, served_request.serving(ours):
                served_request.take_turn(user)
                return work(ours)

        started.append((pool.submit(handle), theirs))
        return started[-1]

    yield start
    for _, client in started:
        client.close()
    assert not wait([future for future, _ in started], 30).not_done


def endless_listing(connection):
    served_request.begin_listing()
    while True:
        served_request.write(connection.sendall, bytes(50_000))


def small_listing(connection):
    served_request.begin_listing()
    served_request.between_chunks()
    return "listed"


def test_users_who_wait_are_served_in_rotation():
    queue, order, threads = TurnQueue(total=1, each=1), [], []

    def work(user):
        queue.take(user, lambda: None)
        order.append(user)
        queue.give_back(user)

    assert queue.try_take("first")
    for count, user in enumerate("aaaabbc", 1):
        threads.append(threading.Thread(target=work, args=[user]))
        threads[-1].start()
        until(lambda count=count: sum(map(queue.waiting, "abc")) == count, "it to wait")
    queue.give_back("first")
    for thread in threads:
        thread.join()
    assert "".join(order) == "abcabaa"


def test_the_last_turns_are_kept_for_users_who_have_none():
    queue = TurnQueue(total=5, each=2, kept_free=2)
    assert "".join(user for user in "aaabbccde" if queue.try_take(user)) == "aabcd"


def test_a_hundred_requests_of_one_user_take_a_share_and_all_are_served(serve):
    gate, begun = threading.Event(), []
    storm = [serve("greedy", lambda _: begun.append(1) or gate.wait(30))[0] for _ in range(100)]
    assert serve("other", lambda _: "served")[0].result(10) == "served"
    until(lambda: served_request.request_turns.waiting("greedy") == 98, "the rest to wait")
    assert len(begun) <= 2
    gate.set()
    assert all(future.result(10) for future in storm)


def test_a_waiting_request_whose_client_has_gone_never_runs_and_a_running_one_stops(serve):
    gate, begun = threading.Event(), []

    def work(_):
        begun.append(1)
        gate.wait(30)
        check_client()

    running = [serve("user", work) for _ in range(2)]
    until(lambda: len(begun) == 2, "two to begin")
    waiting, client = serve("user", work)
    client.close()
    assert isinstance(waiting.exception(10), ClientGoneError)
    running[0][1].close()
    gate.set()
    assert isinstance(running[0][0].exception(10), ClientGoneError)
    assert (running[1][0].exception(10), len(begun)) == (None, 2)


def test_stopped_readers_hold_nothing_that_others_need(serve):
    stopped = [serve(user, endless_listing) for user in "abcdefgh" for _ in range(3)]
    for _, client in stopped:
        assert client.recv(1)
    for user in ("a", "other"):
        assert serve(user, small_listing)[0].result(10) == "listed"


def test_a_stopped_reader_gives_way_when_its_user_has_no_place_left(serve, monkeypatch):
    monkeypatch.setattr(served_request, "STALL_SECONDS", 0)
    monkeypatch.setattr(served_request, "listing_places", TurnQueue(total=10, each=1))
    stopped, client = serve("user", endless_listing)
    assert client.recv(1)
    assert serve("user", small_listing)[0].result(10) == "listed"
    assert isinstance(stopped.exception(10), ClientGoneError)


def test_pages_and_the_api_take_the_same_users_turn_and_end_quietly(as_, api, monkeypatch):
    users = []

    def take_turn(user):
        users.append(user)
        check_client()

    monkeypatch.setattr(served_request, "take_turn", take_turn)
    with watching_client(lambda: True):
        answers = [
            api("get", "jobs/", user="owner"),
            as_("owner").get("/jobs/"),
            api("get", "jobs/"),
        ]
        assert as_("owner").get("/health").status_code != 499
    assert [answer.status_code for answer in answers] == [499] * 3
    assert users[0] == users[1] != users[2]
