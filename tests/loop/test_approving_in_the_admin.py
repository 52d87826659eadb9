"""An admin approves a reservation from its own page."""

from scheduling.models import Reservation
from tests.loop.test_reservations import reserve
from tests.support.forms import form_with


def test_a_reservation_that_waits_has_a_button_that_approves_it(loop, as_):
    loop.apply(site={"lead_reservation_core_hours": 1})
    reserve("StartTime=now+6hours Duration=10:00:00 CoreCnt=2 Accounts=ocean")
    client, waiting = as_("boss"), Reservation.objects.get(approved=False)
    form = form_with(client.get(f"/admin/scheduling/reservation/{waiting.pk}/change/"), "_approve")
    text = client.get(form.send(_approve="Approve").url).text
    assert f"{waiting} is approved" in text and "_approve" not in text
    assert Reservation.objects.get().approved
