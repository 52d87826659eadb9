"""What admins do in the admin, done by the API. No loop runs here."""

from auditlog.models import LogEntry

from scheduling.config import cluster_config
from scheduling.models import Allocation, Queue


def test_an_admin_manages_queues_nodes_projects_and_allocations(api):
    grant = {"core_hours": 9, "ends_on": "2999-01-01"}
    wanted = {
        "nodes": [{"name": "n01", "drained": True, "comment": "new disk"}],
        "queues": [{"name": "short", "max_walltime": "01:00:00", "nodes": ["n01"]}],
        "projects": [{"name": "ice", "allocations": [grant], "members": ["owner"]}],
    }
    assert api("patch", "site/", wanted).json() == {"warnings": []}
    assert cluster_config.current().queues["short"].max_walltime_seconds == 3600
    assert api("get", "nodes/").json()[0]["note"] == "new disk"
    entry = LogEntry.objects.get_for_object(Queue.objects.get(name="short")).last()
    assert (entry.additional_data["who"], entry.additional_data["through"]) == ("boss", "API")
    site = api("get", "site/").json()
    assert site["projects"][-1]["allocations"] == [grant]
    assert api("patch", "site/", site).status_code == 200
    assert api("get", "site/").json() == site

    emptied = {"queues": [{"name": "short", "max_walltime": None}]}
    emptied["nodes"] = [{"name": "n01", "drained": None, "comment": None}]
    assert api("patch", "site/", emptied).status_code == 200
    assert cluster_config.current().queues["short"].max_walltime_seconds is None
    assert "There is a route" in api("delete", "site/queues/cpu/").json()["detail"]
    assert api("delete", "site/projects/ice/").status_code == 409
    paths = [f"projects/ice/allocations/{Allocation.objects.last().pk}/", "site/projects/ice/"]
    for path in (*paths, "site/queues/short/"):
        assert api("delete", path, user="lead").status_code == 403
        assert [api("delete", path).status_code for _ in range(2)] == [204, 404]
    assert "short" not in cluster_config.current().queues


def test_bad_settings_and_other_callers_change_nothing(api):
    before = api("get", "site/").json()
    for wrong, words in (
        ({"queues": [{"name": "new"}, {"name": "cpu", "nodes": ["n9"]}]}, "there is no node n9"),
        ({"queues": [{"name": "cpu", "max_waltime": "1:00:00"}]}, "did you mean max_walltime"),
        ({"queues": [{"name": "cpu", "priority": 10**30}]}, "priority"),
        ({"queues": [{"name": None}]}, "name"),
        ({"nodes": [{"name": "n01", "features": ["a\0"]}]}, "NUL"),
        ({"projects": [{"name": "a", "members": ["\ud800"]}]}, 'projects "a"'),
        ({"projects": [{"name": "a", "description": "\ud800"}]}, 'projects "a"'),
        ({"projects": [{"name": "a", "allocations": [{"core_hours": 1, "ends_on": "x"}]}]}, "ends"),
        ([1], "dictionary"),
    ):
        answer = api("patch", "site/", wrong)
        assert (answer.status_code, words in answer.json()["detail"]) == (400, True), answer.json()
    for method in ("get", "patch"):
        assert api(method, "site/", {}, user="lead").status_code == 403
    assert api("get", "site/").json() == before


def test_an_admin_answers_requests_for_hours(api):
    def ask(hours):
        body = {"justification": "Tides", "core_hours": hours}
        asked = api("post", "projects/ocean/requests/", body, user="lead").json()
        return f"projects/ocean/requests/{asked['id']}"

    whole, part, none = ask(100), ask(50), ask(7)
    assert api("post", f"{whole}/approve/", {}, user="lead").status_code == 403
    assert api("post", f"{whole}/approve/", {"hours": 1}).status_code == 400
    assert api("post", f"{whole}/approve/", {}).json()["granted_core_hours"] == 100
    assert api("post", f"{whole}/approve/", {}).status_code == 409
    assert api("post", f"{part}/approve/", {"core_hours": 20}).json()["state"] == "approved"
    assert api("post", f"{none}/refuse/", {}).status_code == 400
    assert api("post", f"{none}/refuse/", {"note": "Next year"}).json()["state"] == "refused"
    assert Allocation.objects.get().core_hours == 5120
