"""Admin forms that validate a change by making it show why it is refused, and store nothing."""

import pytest
from django.contrib.auth.models import User

from nodes.models import Node
from scheduling.models import Charge, Project, Reservation


def test_a_correction_is_refused_with_its_reason_or_entered_once(as_):
    def post(**fields):
        return as_("boss").post("/admin/scheduling/charge/add/", {"reason": "Lost", **fields})

    assert "Nothing was entered: give either a job" in post(core_hours=2).text
    assert "There is no such job" in post(refund=99).text
    assert not Charge.objects.exists()

    project = Project.objects.get(name="ocean")
    owner = User.objects.get(username="owner")
    assert post(project=project.pk, user=owner.pk, core_hours=2).status_code == 302
    assert list(Charge.objects.values_list("core_seconds", "author")) == [(7200, "boss")]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "Choose nodes, or give a number of cores."),
        ({"cores": 5}, "It cannot be made: "),
        ({"cores": 1, "starts_at_0": "2020-01-01"}, "its start has passed"),
        ({"cores": 1, "duration_seconds": ""}, "This field is required."),
    ],
)
def test_a_reservation_is_refused_with_its_reason(as_, fields, message):
    address = "/admin/scheduling/reservation/add/"
    times = {"starts_at_0": "2027-01-01", "starts_at_1": "09:00", "duration_seconds": "01:00:00"}
    assert message not in as_("boss").get(address).text
    assert message in as_("boss").post(address, times | fields).text
    assert not Reservation.objects.exists()

    node = Node.objects.get()
    assert as_("boss").post(address, times | {"nodes": [node.pk]}).status_code == 302
    assert Reservation.objects.get().node_names == [node.name]
