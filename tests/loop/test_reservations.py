"""A lead's reservation keeps to their queues, limits and balance, and is paid for."""

from datetime import date

import pytest
from django.urls import reverse

from scheduling.core.errors import RequestError
from scheduling.models import Allocation, Mail, Reservation
from tests.loop.test_charging import DAY, HOUR, by_day, cores
from tests.support.history import command

GPU_NODE = {"name": "g01", "local": True, "cpus": 4, "mem": "8GB", "gpus": 2}


def reserve(terms, user="lead"):
    return command(user, f"scontrol create reservation ReservationName=r {terms}")


def test_a_year_of_the_whole_cluster_is_refused_to_a_project_with_one_hour(loop):
    loop.apply(projects=[{"name": "ocean", "core_hours": 1}])
    with pytest.raises(AssertionError, match="costs 35,040 core-hours, and ocean has 1 left"):
        reserve("StartTime=now Duration=365-00:00:00 Nodes=ALL")
    assert not Reservation.objects.exists()


def test_the_project_pays_once_for_all_that_was_held(loop, as_):
    loop.apply(projects=[{"name": "ocean", "core_hours": 40}])
    reserve("StartTime=now+6hours Duration=10:00:00 CoreCnt=4 Accounts=ocean")
    assert (cores().reserved, cores().left) == (40 * HOUR, 0)
    inside, outside = loop.submit("--reservation r -c 3"), loop.submit("-t 10")
    loop.advance(7 * HOUR, HOUR)
    assert loop.states(inside, outside) == ["running", "queued"]
    loop.end(inside)
    assert (cores().used, cores().left) == (3 * HOUR, 0)
    loop.advance(6 * HOUR, HOUR)
    assert (by_day(), cores().left) == ({"01-31": 24}, 0)
    loop.advance(DAY, HOUR)
    assert (by_day(), cores().reserved) == ({"01-31": 24, "02-01": 16}, 0)
    assert "Reserved as r, and used by no job" in as_("lead").get("/projects/ocean/ledger/").text


def test_a_job_that_runs_to_its_end_is_covered_until_it_is_charged(loop):
    loop.apply(projects=[{"name": "ocean", "core_hours": 4}])
    reserve("StartTime=now Duration=60 CoreCnt=4 Accounts=ocean")
    jobs = loop.submit("--reservation r -c 4"), loop.submit("-t 10")
    loop.advance(HOUR)
    assert (loop.states(*jobs), cores().left) == (["failed", "queued"], 0)


def test_another_projects_job_in_it_pays_for_its_own_part(loop, api):
    loop.apply(projects=[{"name": "ice", "members": ["outsider"]}])
    reserve("StartTime=now Duration=02:00:00 CoreCnt=4 Users=outsider")
    loop.submit("--reservation r -c 1 -t 60", "outsider")
    loop.advance(3 * HOUR, HOUR)
    used = [api("get", f"projects/{name}/usage/").json()["total"] for name in ("ocean", "ice")]
    assert [each["core_seconds"] / HOUR for each in used] == [7, 1]


@pytest.mark.parametrize("way", ["command", "admin"])
def test_deleting_it_charges_what_has_passed_and_gives_back_the_rest(loop, as_, way):
    reserve("StartTime=now Duration=10:00:00 CoreCnt=2")
    loop.advance(HOUR)
    if way == "command":
        command("lead", "scontrol delete ReservationName=r")
    else:
        page = reverse("admin:scheduling_reservation_delete", args=[Reservation.objects.get().pk])
        as_("boss").post(page, {"post": "yes"})
    assert (by_day(), cores().reserved) == ({"01-31": 2}, 0)


def test_an_admins_is_free_and_needs_no_approval(loop):
    assert "created" in reserve("StartTime=now Duration=30-00:00:00 Nodes=ALL", "boss")
    loop.advance(2 * DAY, DAY)
    assert by_day() == {}


def test_it_needs_an_allocation_for_each_of_its_days(loop):
    Allocation.objects.update(ends_on=date(2031, 1, 31))
    with pytest.raises(
        AssertionError, match="no allocation of the project ocean covers 2031-02-01"
    ):
        reserve("StartTime=now+11hours Duration=120 CoreCnt=1")
    later = {"core_hours": 2, "starts_on": "2031-02-01"}
    loop.apply(projects=[{"name": "ocean", "allocations": [later]}])
    reserve("StartTime=now+11hours Duration=180 CoreCnt=1")
    assert cores().reserved == HOUR


def test_it_keeps_to_the_leads_queues_and_opens_them_to_nobody_else(loop):
    queues = [
        {"name": "cpu", "nodes": ["n01"]},
        {"name": "gpu", "nodes": ["g01"], "users": ["boss"]},
    ]
    loop.apply(nodes=[GPU_NODE], queues=queues)
    for terms in ("Nodes=g01", "Nodes=g01 CoreCnt=1"):
        with pytest.raises(AssertionError, match="no queue that has those nodes is open to lead"):
            reserve(f"StartTime=now Duration=60 {terms}")
    loop.apply(queues=[{"name": "gpu", "users": ["lead"]}])
    reserve("StartTime=now Duration=60 Nodes=g01 Users=owner")
    with pytest.raises(RequestError, match="the queue gpu is not open to owner"):
        loop.submit("--reservation r")
    assert loop.states(loop.submit("--reservation r --gpus 2", "lead")) == ["running"]


def test_gpus_are_paid_for_too(loop):
    loop.apply(nodes=[GPU_NODE])
    Allocation.objects.update(gpu_hours=3)
    with pytest.raises(AssertionError, match="costs 4 GPU-hours, and ocean has 3 left"):
        reserve("StartTime=now Duration=120 Nodes=g01")


def test_it_counts_against_limits_beside_jobs_and_other_reservations(loop):
    loop.apply(limits=[{"name": "each", "per": "project", "cores": 3}])
    with pytest.raises(AssertionError, match="pass the limit of 3 cores in the project ocean"):
        reserve("StartTime=now Duration=60 CoreCnt=4")
    reserve("StartTime=now+1hours Duration=60 CoreCnt=2 Accounts=ocean")
    with pytest.raises(AssertionError, match="of which 2 may be in use then"):
        command("lead", "scontrol create reservation StartTime=now+90minutes Duration=60 CoreCnt=2")
    long, short = loop.submit("-c 2 -t 90"), loop.submit("-c 2 -t 30")
    assert loop.states(long, short) == ["queued", "running"]
    command("owner", f"scancel {long}")
    loop.advance(HOUR)
    jobs = loop.submit("--reservation r -c 2"), loop.submit("-c 1"), loop.submit("-c 1")
    assert loop.states(*jobs) == ["running", "running", "queued"]


def test_a_large_one_holds_nothing_until_an_admin_approves_it(loop, api, as_):
    assert reserve("StartTime=now Duration=2-00:00:00 Nodes=ALL") == "Reservation requested: r\n"
    number = Reservation.objects.get().pk
    assert "ocean asks for the reservation" in Mail.objects.get().subject
    assert "State=PENDING" in command("owner", "scontrol show reservation r")
    assert "RESV_UNCONFIRMED" in command("owner", f"pbs_rstat -f R{number}")
    with pytest.raises(RequestError, match="waits for an admin's approval"):
        loop.submit("--reservation r", "lead")
    other = loop.submit("-t 60")
    assert (loop.states(other), cores().reserved) == (["running"], HOUR)
    assert api("post", f"reservations/{number}/approve/", user="lead").status_code == 403
    assert f"job {other}" in api("post", f"reservations/{number}/approve/").json()["detail"]
    loop.advance(HOUR)
    form = {"action": "approve", "_selected_action": number}
    as_("boss").post(reverse("admin:scheduling_reservation_changelist"), form)
    assert Mail.objects.latest("id").subject == "The reservation r is approved"
    assert api("get", f"reservations/{number}/").json()["paid_by"] == "ocean"
    assert cores().reserved == 47 * 4 * HOUR
    assert loop.states(loop.submit("--reservation r", "lead")) == ["running"]


def test_neither_splitting_nor_taking_only_memory_gets_round_approval(loop):
    loop.apply(site={"lead_reservation_core_hours": 10})
    for terms, state in (
        ("-R 02010000 -D 3:00:00 -l select=1:ncpus=1:mem=8gb", "UNCONFIRMED"),
        ("-R 02020000 -D 3:00:00 -l select=1:ncpus=2", "CONFIRMED"),
        ("-R 02030000 -D 3:00:00 -l select=1:ncpus=2", "UNCONFIRMED"),
    ):
        assert command("lead", f"pbs_rsub {terms}").split()[1] == state


@pytest.mark.parametrize(
    ("terms", "max_walltime", "state"),
    [
        ("-R 209901050900 -D 60", None, "UNCONFIRMED"),
        ("-R 209901050900 -D 60", "24:00:00", "CONFIRMED"),
        ("-R 02010900 -D 60", None, "CONFIRMED"),
        ("-R 02010900 -D 60 -r FREQ=HOURLY;COUNT=360", "24:00:00", "UNCONFIRMED"),
    ],
)
def test_a_short_one_that_keeps_long_jobs_out_for_days_needs_approval(
    loop, terms, max_walltime, state
):
    if max_walltime:
        loop.apply(queues=[{"name": "cpu", "max_walltime": max_walltime}])
    assert command("lead", f"pbs_rsub {terms} -l select=1:ncpus=4").split()[1] == state


def test_a_nodes_whole_memory_costs_its_cores_and_the_admin_is_told_of_it(loop):
    command("lead", "pbs_rsub -R 01311300 -D 2:00:00 -l select=1:ncpus=1:mem=8gb")
    assert cores().reserved == 2 * 4 * HOUR
    command("lead", "pbs_rsub -R 02010000 -D 20:00:00 -l select=1:ncpus=1:mem=8gb")
    assert "1 core and 8 GB of memory on n01" in Mail.objects.get().body
    loop.advance(4 * HOUR, HOUR)
    assert by_day() == {"01-31": 8}
