"""Reservations by the API. No loop runs here."""

from datetime import datetime, timedelta

from django.utils import timezone

from scheduling.config import cluster_config
from scheduling.models import Job, Profile, Queue, Reservation

LATER = {"starts_at": "2099-01-05T08:00:00Z", "duration": "04:00:00"}


def test_a_lead_reserves_cores_for_others_and_gives_them_back(api):
    Queue.objects.filter(name="cpu").update(max_walltime_seconds=86400)
    cluster_config.announce_change()
    Profile.objects.filter(user__username="owner").update(account="u1042")
    body = {"name": "class", "cores": 3, "users": ["owner"], "projects": ["ocean"]}
    body["recurrence"] = "FREQ=WEEKLY;COUNT=2"
    answer = api("post", "reservations/", body | LATER, user="lead")
    assert answer.status_code == 201
    made = answer.json()
    path = f"reservations/{made['id']}/"
    assert made.items() >= (body | {"owner": "lead", "nodes": ["n01"]}).items()
    first = datetime.fromisoformat(LATER["starts_at"])
    assert [[*map(datetime.fromisoformat, time.values())] for time in made["occurrences"]] == [
        [first + timedelta(days, hours=hours) for hours in (0, 4)] for days in (0, 7)
    ]
    assert api("get", "reservations/", user="outsider").json() == [made]
    assert api("get", path, user="outsider").json() == made

    job = {"script": "#!/bin/sh\ntrue\n", "reservation": "class", "walltime": "00:10:00"}
    assert api("post", "jobs/", job, user="owner").status_code == 201
    assert Job.objects.get().spec.reservation == str(made["id"])

    whole = {"nodes": "n01,n01", "maintenance": True, "duration": "01:00:00"}
    whole["starts_at"] = "2099-01-12T12:30:00+01:00"
    assert "conflicts with the reservation" in api("post", "reservations/", whole).json()["detail"]
    assert api("delete", path, user="owner").status_code == 403
    assert [api("delete", path, user="lead").status_code for _ in range(2)] == [204, 404]
    assert api("post", "reservations/", whole, user="lead").status_code == 403
    assert api("post", "reservations/", whole).json()["cores"] == 4


def test_a_reservation_starts_now_unless_told_and_is_not_listed_once_it_has_ended(api):
    before = timezone.now().replace(microsecond=0)
    made = api("post", "reservations/", {"cores": 1, "duration": "00:10:00"}).json()
    assert before <= datetime.fromisoformat(made["occurrences"][0]["starts_at"]) <= timezone.now()
    Reservation.objects.update(ends_at=before)
    assert api("get", "reservations/").json() == []


def test_a_wrong_reservation_is_refused_with_its_cause(api):
    for wrong, words in (
        ({"cores": 5}, "5 cores"),
        ({"nodes": "n01,n1"}, "there is no node n1; did you mean n01"),
        ({"nodes": "n[1-999999999]"}, "at most"),
        ({"node": "n01"}, "not a field of a reservation; did you mean nodes"),
        ({"duration": "soon"}, "duration"),
        ({"starts_at": "2001-01-01T00:00:00Z"}, "its start has passed"),
        ({"starts_at": "9999-12-31T23:00:00Z"}, "times are wrong"),
        ({"recurrence": "FREQ=DAILY"}, "COUNT or UNTIL"),
        ({"name": "R7"}, "like an id"),
        ({"users": ["nobody here"]}, "no user or project nobody here"),
        ({"users": ["a\0"]}, "Null characters"),
        ({"projects": ["\ud800"]}, "Surrogate"),
    ):
        answer = api("post", "reservations/", {"cores": 1} | LATER | wrong)
        assert (answer.status_code, words in answer.text) == (400, True), answer.text
    assert "Give nodes, or a number of cores" in api("post", "reservations/", LATER).text
    assert "required" in api("post", "reservations/", {"cores": 1}).json()["duration"][0]
    assert api("post", "reservations/", {"cores": 1} | LATER, user="owner").status_code == 403
    assert not Reservation.objects.exists()
