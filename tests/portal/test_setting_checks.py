"""Every way of changing a setting has the same checks. No loop runs here."""

from argparse import Namespace

import pytest
import tomli_w

from portal.cli import CommandError
from portal.cli import admin as command
from scheduling import models as m
from tests.portal.test_console import apply, edit, queue, submit

NO_JOBS = "refuses every job in cpu"


@pytest.fixture
def site_apply(as_, tmp_path, monkeypatch):
    def run(**tables):
        (path := tmp_path / "site.toml").write_text(tomli_w.dumps(tables))
        command.apply_site(Namespace(file=path, prune=False, dry_run=False))

    monkeypatch.setattr(command, "migrate", lambda: None)
    return run


@pytest.mark.parametrize("cap", ["cores", "running_jobs"])
def test_a_cap_of_0_on_a_queue_is_refused_whichever_way_it_comes(as_, api, site_apply, cap):
    client, limits = as_("boss"), [{"name": "a", "queue": "cpu", cap: 0}]
    assert NO_JOBS in edit(client, m.Limit, name="a", queue=queue("cpu").pk, **{cap: 0}).text
    assert NO_JOBS in client.post("/admin/what-if/", {f"queue:cpu:{cap}": 0}).text
    change = {"kind": "queue", "name": "cpu", "setting": cap, "new": 0, "old": None}
    replay = m.Replay.objects.create(author="boss", changes=[change], state="done")
    assert NO_JOBS in client.post(replay.get_absolute_url(), {"save": ""}, follow=True).text
    answer = api("patch", "site/", {"limits": limits})
    assert (answer.status_code, NO_JOBS in answer.json()["detail"]) == (400, True)
    with pytest.raises(CommandError, match=NO_JOBS):
        site_apply(limits=limits)
    assert (m.Limit.objects.count(), m.Replay.objects.get().saved_at) == (0, None)


def test_a_what_if_and_the_api_refuse_a_route_that_no_job_could_take(as_, api):
    apply(queues=[{"name": "entry", "min_walltime": "02:00:00"}])
    page = as_("boss").post("/admin/what-if/", {"queue:cpu:max_walltime_seconds": "01:00:00"})
    answer = api("patch", "site/", {"queues": [{"name": "cpu", "max_walltime": "01:00:00"}]})
    assert all("No job could take the route" in each.text for each in (page, answer))
    assert queue("cpu").max_walltime_seconds is None


def test_a_contradiction_that_follows_from_another_change_only_warns(api):
    narrow = {"name": "narrow", "user": "owner", "cores": 3}
    apply(limits=[narrow])
    answer = api("patch", "site/", {"limits": [narrow, {"name": "wide", "cores": 2}]})
    assert "narrow can never bind" in answer.json()["warnings"][0]


def test_a_site_file_is_refused_only_for_a_new_contradiction_that_stops_jobs(
    as_, site_apply, capsys
):
    apply(limits=(old := [{"name": "old", "queued_jobs": 9, "cores": 0}]))
    site_apply(limits=old, queues=[{"name": "entry", "nodes": ["n01"]}, {"name": "spare"}])
    assert "either nodes or routes" in capsys.readouterr().err
    m.Limit.objects.all().delete()
    submit(as_)
    with pytest.raises(CommandError, match="has unfinished jobs"):
        site_apply(queues=[{"name": "cpu", "route_to": ["spare"]}])
