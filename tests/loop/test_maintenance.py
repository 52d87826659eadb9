"""Maintenance windows: over any nodes, past running jobs, and changed afterwards."""

import pytest

from scheduling.models import Reservation
from tests.loop.test_charging import HOUR
from tests.portal.test_console import edit
from tests.support.history import command

SIZE = {"local": True, "cpus": 4, "mem": "8GB"}


def create(terms, user="boss"):
    return command(user, f"scontrol create reservation ReservationName=w {terms}")


def update(terms, user="boss"):
    return command(user, f"scontrol update ReservationName=w {terms}")


@pytest.fixture(autouse=True)
def queues_that_share_no_node(loop):
    loop.apply(
        nodes=[{"name": "g1", "gpus": 2, **SIZE}, {"name": "spare", **SIZE}],
        queues=[{"name": "cpu", "nodes": ["n01"]}, {"name": "gpu", "nodes": ["g1"]}],
    )


def test_a_window_holds_every_node_even_one_that_was_never_reached(loop):
    loop.apply(nodes=[{"name": "new", "local": True}], queues=[{"name": "all"}])
    create("StartTime=now+1hours Duration=60 Users=root Flags=MAINT Nodes=ALL")
    assert sorted(Reservation.objects.get().node_names) == ["g1", "n01", "new", "spare"]
    long = [loop.submit(f"-t 90 {where}") for where in ("-p cpu", "-p gpu", "-p all -w new")]
    short = loop.submit("-t 30")
    admins = loop.submit("--reservation w -t 10 -A ocean -w spare", "boss")
    assert loop.states(*long, short, admins) == ["queued"] * 3 + ["running", "queued"]
    loop.advance(HOUR + 1)
    assert loop.states(*long, admins) == ["queued"] * 3 + ["running"]
    loop.advance(HOUR)
    assert loop.states(*long) == ["running"] * 3


def test_ignored_jobs_run_on_and_nothing_starts_on_top_of_them(loop):
    endless = loop.submit("-c 4")
    loop.run_until_idle()
    with pytest.raises(AssertionError, match=f"job {endless}, which has no walltime"):
        create("StartTime=now+1hours Duration=60 Flags=MAINT Nodes=ALL")
    with pytest.raises(AssertionError, match="only admins"):
        create("StartTime=now+1hours Duration=60 Flags=IGNORE_JOBS CoreCnt=1", "lead")
    create("StartTime=now+1hours Duration=60 Flags=MAINT,IGNORE_JOBS Nodes=ALL")
    assert "Flags=MAINT,IGNORE_JOBS" in command("boss", "scontrol show res")
    inside = loop.submit("--reservation w -t 10 -A ocean -w n01", "boss")
    outside = loop.submit("-t 90")
    loop.advance(HOUR + 60)
    loop.update_estimates()
    assert loop.states(endless, inside, outside) == ["running", "queued", "queued"]
    loop.end(endless)
    assert loop.states(inside, outside) == ["running", "queued"]


def test_moving_a_window_or_its_nodes_frees_what_waited_for_it(loop):
    create("StartTime=now+1hours Duration=60 Flags=MAINT Nodes=ALL")
    jobs = loop.submit("-t 90"), loop.submit("-t 600 -p gpu")
    assert loop.states(*jobs) == ["queued", "queued"]
    update("StartTime=now+2hours")
    assert loop.states(*jobs) == ["running", "queued"]
    update("Nodes-=g1")
    assert loop.states(*jobs) == ["running", "running"]
    before = command("boss", "scontrol show res")
    for terms, error in {
        "Nodes+=g1": f"conflicts with job {jobs[1]}",
        "StartTime=now+1hours": f"conflicts with job {jobs[0]}",
        "Duration-=60": "must end after",
        "Colour=red": "not supported",
    }.items():
        with pytest.raises(AssertionError, match=error):
            update(terms)
    with pytest.raises(AssertionError, match="only an admin"):
        update("Duration=5", "lead")
    assert command("boss", "scontrol show res") == before
    update("Nodes=ALL Flags+=IGNORE_JOBS")
    assert len(Reservation.objects.get().placement) == 3


def test_a_window_that_has_begun_can_be_lengthened_and_shortened_around_its_jobs(loop):
    create("StartTime=now Duration=60 Flags=MAINT Nodes=n01,g1")
    inside = loop.submit("--reservation w -t 50 -A ocean -w n01", "boss")
    outside = loop.submit("-t 10")
    loop.advance(600)
    with pytest.raises(AssertionError, match=f"job {inside} runs in it on n01"):
        update("Nodes=g1")
    with pytest.raises(AssertionError, match="has begun"):
        update("StartTime=now+1hours")
    update("Duration+=60")
    later = loop.submit("--reservation w -t 100 -A ocean -w g1", "boss")
    assert loop.states(inside, later) == ["running", "running"]
    loop.advance(HOUR)
    assert loop.states(later, outside) == ["running", "queued"]
    update("EndTime=now+5minutes")
    loop.advance(301, 60)
    assert loop.states(later, outside) == ["cancelled", "running"]


def test_the_api_and_the_admin_change_it_too(loop, api, as_):
    body = {"nodes": "n01,g1", "maintenance": True, "ignores_jobs": True, "duration": "01:00:00"}
    made = api("post", "reservations/", body | {"users": ["owner"]}).json()
    path = f"reservations/{made['id']}/"
    assert api("patch", path, {"duration": "02:00:00"}, user="lead").status_code == 403
    changed = api("patch", path, {"duration": "02:00:00", "nodes": "g1"}).json()
    kept = {"users": ["owner"], "maintenance": True, "ignores_jobs": True}
    assert changed.items() >= (kept | {"duration_seconds": 2 * HOUR, "nodes": ["g1"]}).items()
    window = Reservation.objects.get()
    assert "cannot be changed" in edit(as_("boss"), window, new_length="00:00:00").text
    edit(as_("boss"), window, new_length="03:00:00", new_nodes="n01,spare")
    window.refresh_from_db()
    assert (window.duration_seconds, window.node_names) == (3 * HOUR, ["n01", "spare"])
