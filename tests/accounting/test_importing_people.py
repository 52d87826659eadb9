"""Users and projects from CSV, and the admin's page for imports."""

from datetime import date

import pytest
from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile

from portal.cli import importing, parser
from scheduling.importing import importer, people, sheets
from scheduling.importing.sources import Source
from scheduling.models import Profile, Project

PROJECTS = (
    "name,description,shares,leads,members,core_hours,starts_on,ends_on\n"
    "reef,Kelp é,3,ann,bo=2 owner,12000,2026-01-01,2026-12-31\n"
    "reef,,,,cy,500,2027-01-01,\n"
)


@pytest.fixture
def load(as_, tmp_path):
    def load(kind, text, **options):
        (path := tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return importer.run(kind, [Source(path, path.name)], **{"apply": True, **options})

    return load


@pytest.mark.parametrize(
    "text",
    [
        PROJECTS,
        "\ufeff" + PROJECTS.replace("\n", "\r\n\r\n").replace(",", " ; "),
        "Our projects\n" + PROJECTS.replace(",", "\t").replace("core_hours", "Core Hours"),
        PROJECTS.replace("name", '"NAME"').replace("12000", '"12,000.00"') + ",,,,,,,\n",
    ],
)
def test_projects_as_spreadsheets_save_them(load, text):
    preview = load("projects", text, apply=False)
    assert not Project.objects.filter(name="reef").exists()
    assert load("projects", text).sections == preview.sections

    reef = Project.objects.get(name="reef", description="Kelp é", shares=3)
    members = set(reef.memberships.values_list("user__username", "lead", "shares"))
    assert members == {("ann", True, 1), ("bo", False, 2), ("owner", False, 1), ("cy", False, 1)}
    assert list(reef.allocations.values_list("core_hours", "starts_on", "ends_on")) == [
        (12000, date(2026, 1, 1), date(2026, 12, 31)),
        (500, date(2027, 1, 1), None),
    ]
    assert not Profile.objects.filter(user__username="ann").exists()
    assert not load("projects", PROJECTS).has_news


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (PROJECTS.replace("12000", "12.000"), 'line 2: core_hours is "12.000": its mark could'),
        (PROJECTS.replace("12000", "12,000"), "line 2: it has 9 cells"),
        (PROJECTS.replace("2027-01-01", "01/02/2027"), "either order"),
        (PROJECTS.replace("2026-12-31", "2025-12-31"), "ends before it starts"),
        (PROJECTS.replace("reef,,,", "reef,,4,"), "line 3: shares is 4 here, and 3 earlier"),
        (PROJECTS.replace("cy", "Owner"), "only in letter case"),
        ("project,user,lead\nreef,ann,yes\n", "this column takes users' names"),
        (PROJECTS.replace("cy", "N/A"), "mark for no value"),
        (PROJECTS.replace("members", "membres"), "did you mean members?"),
        (PROJECTS.replace("Kelp", '"Kelp'), "line 2: its quotes"),
        (PROJECTS + "Total,,,,,12500,,\n", "row of totals"),
        (PROJECTS.encode("cp1252"), "not UTF-8"),
        (PROJECTS.encode("utf-16-le"), "not UTF-8"),
        ("", "no line of headings"),
    ],
)
def test_one_unclear_line_stops_everything(load, text, why):
    [bad] = load("projects", text).bad
    assert why in bad
    assert (Project.objects.count(), User.objects.count()) == (1, 4)


def test_numbers():
    texts = ("1000", "1 000", "1.000.000", "1'000", "1000,00", "1.000,0", "0")
    assert [*map(sheets.parse_count, texts)] == [1000, 1000, 10**6, 1000, 1000, 1000, 0]
    for text in ("1,000", "1.5", "1,00,000", "1e3", "-1", "1.000.0", "1000.500"):
        with pytest.raises(ValueError, match="write"):
            sheets.parse_count(text)


def test_users_get_only_what_the_file_gives(load, tmp_path, capsys):
    User.objects.create_user("gone", is_active=False)
    text = "Login,E-mail,Unix account,admin,Project,Room\nann,a@x.org,a1,no,Ocean,3\nbo,,,,,\n"
    report = load("users", text + "gone,,gone,,,\nowner,o@x.org,,,,\n")

    assert report.sections["Passed over"] == ["a.csv: the column Room"]
    assert report.sections["Changed users"] == [
        "gone: account from none to gone, active from no to yes",
        "owner: email from none to o@x.org",
    ]
    ann, bo = User.objects.filter(username__in=("ann", "bo")).order_by("username")
    assert (ann.profile.account, ann.memberships.get().project.name) == ("a1", "ocean")
    assert not (hasattr(bo, "profile") or bo.has_usable_password() or bo.is_staff)

    words = ["import", "users", str(tmp_path / "a.csv"), "--bind", "--apply"]
    importing.run(parser.build()[0].parse_args(words))
    assert "bo: account from none to bo\n\nImported." in capsys.readouterr().out
    assert Profile.objects.get(user=ann).account == "a1"


def test_the_page_previews_and_then_imports_once(as_):
    def upload(user):
        file = SimpleUploadedFile("p.csv", PROJECTS.replace("Kelp", "<b>").encode())
        return as_(user).post("/admin/import/", {"kind": "projects", "files": [file]})

    User.objects.filter(username="lead").update(is_staff=True)
    assert upload("lead").status_code == 403
    preview = upload("boss")
    assert "reef: description &lt;b&gt;" in preview.text
    assert not Project.objects.filter(name="reef").exists()

    confirm = {"token": preview.context["pending"]["token"]}
    assert "Imported." in preview.client.post("/admin/import/", confirm).text
    assert Project.objects.get(name="reef").allocations.count() == 2
    assert "out of date" in preview.client.post("/admin/import/", confirm, follow=True).text


@pytest.mark.parametrize("stop_after", [2, 6, 8])
def test_an_import_that_is_cut_short_says_how_far_it_got_and_can_be_repeated(
    load, monkeypatch, caplog, stop_after
):
    def stop(records):
        if records == stop_after:
            raise KeyboardInterrupt

    monkeypatch.setattr(people, "SLICE_SIZE", 2)
    text = "name,leads,members,core_hours\nreef,u4,u0 u1=3 u2 u3,100\n"
    with pytest.raises(KeyboardInterrupt):
        load("projects", text, progress=stop)
    assert f"stopped after {stop_after} records" in caplog.text
    assert User.objects.filter(username__startswith="u").count() == min(stop_after, 5)

    assert load("projects", text).verdict == "Imported."
    reef = Project.objects.get(name="reef")
    assert reef.allocations.get().core_hours == 100
    assert reef.memberships.count() == 5
    assert reef.memberships.get(lead=True).user.username == "u4"
    assert reef.memberships.get(shares=3).user.username == "u1"


def test_users_in_different_slices_can_exchange_accounts(load, monkeypatch):
    monkeypatch.setattr(people, "SLICE_SIZE", 1)
    load("users", "name,account\nann,a\nbo,b\n")
    assert load("users", "name,account\nann,b\ncy,c\nbo,a\n").verdict == "Imported."
    accounts = dict(Profile.objects.values_list("user__username", "account"))
    assert [accounts[name] for name in ("ann", "bo", "cy")] == ["b", "a", "c"]
