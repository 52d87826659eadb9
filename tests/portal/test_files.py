"""Files through the API, with a real agent."""

import io
import os
import pwd
import tarfile
import zipfile
from urllib.parse import urlencode

import pytest
from django.contrib.auth.models import User
from hypothesis import given
from hypothesis import strategies as st

from portal.files import user_files
from scheduling.core.errors import RequestError
from scheduling.models import Profile, Token
from tests.support.servers import ME

UPLOAD = "ab" * 16
MB = 1 << 20


@pytest.fixture
def owner(as_, world):
    """A user who runs as an ordinary account."""
    user = User.objects.get(username="owner")
    account = ME if os.getuid() else world.guest().name
    Profile.objects.update_or_create(user=user, defaults={"account": account})
    return User.objects.get(pk=user.pk)


@pytest.fixture
def here(world, owner):
    return owned(world.directory(), owner)


def owned(top, user):
    entry = pwd.getpwnam(user.profile.account)
    for path in [top, *top.rglob("*")]:
        os.lchown(path, entry.pw_uid, entry.pw_gid)
    return top


@pytest.fixture
def api(client, owner):
    token = {"Authorization": f"Bearer {Token.issue(owner)}"}

    def api(method, route="", body=b"", headers=None, **query):
        if isinstance(body, dict):
            body = {name: str(v) if isinstance(v, os.PathLike) else v for name, v in body.items()}
        kind = "application/json" if isinstance(body, dict) else "application/octet-stream"
        url, headers = f"/api/v1/files/{route}?{urlencode(query)}", token | (headers or {})
        if method == "get":
            return client.get(url, headers=headers)
        return getattr(client, method)(url, body, kind, headers=headers)

    return api


def names(api, path, **query):
    return [entry["name"] for entry in api("get", "entries/", path=path, **query).json()]


@given(st.lists(st.sampled_from([b"\\", b"x", b"5c", b"e9", b"\xc3", b"\xa9", b"\n", b"\xc2\x85"])))
def test_any_name_has_a_printable_spelling_that_leads_back_to_it(parts):
    name = os.fsdecode(b"".join(parts))
    assert user_files.escape_path(name).isprintable()
    assert user_files.unescape_path(user_files.escape_path(name)) == name


def test_a_listing_is_sorted_searched_and_paged(api, here):
    for name, size in {"run10": 1, "Run2": 3, ".secret": 0, "caf\udce9\n": 2}.items():
        (here / name).write_bytes(b"x" * size)
    (here / "zoo").mkdir()
    odd = r"caf\xe9\x0a"
    assert names(api, here) == ["zoo", odd, "Run2", "run10"]
    assert names(api, here, sort="-size", hidden=1) == ["zoo", "Run2", odd, "run10", ".secret"]
    assert names(api, here, search="RUN", offset=1) == ["run10"]
    first = api("get", "entries/", path=here, limit=3)
    assert first["X-Total"] == "4" and "offset=3" in first["Link"]
    assert api("get", "content/", path=here / odd).getvalue() == b"xx"


def test_pipes_devices_and_broken_links_are_shown_but_not_opened(api, here, as_):
    os.mkfifo(here / "pipe")
    (here / "loop").symlink_to("loop")
    (here / "zero").symlink_to("/dev/zero")
    assert [e["kind"] for e in api("get", "entries/", path=here).json()] == [
        *("link", "special", "link")
    ]
    for name in ("pipe", "loop", "zero"):
        assert api("get", "text/", path=here / name).status_code == 400
        assert api("get", "content/", path=here / name).status_code == 400
        assert as_("owner").get("/files/", {"path": here / name}).status_code == 200


def test_an_upload_appears_whole_and_replaces_only_when_told_to(api, here):
    data, path = os.urandom(3 * MB), here / "input"
    part = {"path": path, "upload": UPLOAD, "size": len(data)}
    for _ in range(2):
        assert not api("put", "content/", data[:9], **part).json()["done"]
    assert not api("put", "content/", data[9 : 2 * MB], offset=9, **part).json()["done"]
    assert not path.exists()
    assert api("put", "content/", data[MB:], offset=MB, **part).json()["done"]
    path.chmod(0o750)
    assert api("put", "content/", b"new", path=path).json()["code"] == "exists"
    assert path.read_bytes() == data
    api("put", "content/", b"new", path=path, replace=1)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o750)
    api("put", "content", b"", path=here / "empty")
    assert sorted(os.listdir(here)) == ["empty", "input"]


def test_an_upload_with_a_gap_or_that_is_cancelled_leaves_nothing(api, here):
    part = {"path": here / "input", "upload": UPLOAD, "size": 9}
    api("put", "content/", b"123", **part)
    assert api("put", "content/", b"789", offset=6, **part).status_code == 409
    assert api("put", "content/", b"0123456789", **part).status_code == 400
    chunked = {"Transfer-Encoding": "chunked"}
    assert api("put", "content/", b"", chunked, path=here / "input").status_code == 400
    api("put", "content/", b"123", **part)
    assert api("delete", "content/", **part).status_code == 204
    assert os.listdir(here) == []


def test_a_download_is_an_attachment_and_takes_a_range(api, here):
    (path := here / 'a"b.html').write_text("0123456789")
    whole = api("get", "content/", path=path, headers={"Accept": "application/octet-stream"})
    assert whole.getvalue() == b"0123456789"
    assert whole["Content-Disposition"] == r'attachment; filename="a\"b.html"'
    assert whole["X-Content-Type-Options"] == "nosniff" and "html" not in whole["Content-Type"]
    for byte_range, tag, status, data in [
        ("2-4", whole["ETag"], 206, b"234"),
        ("-3", whole["ETag"], 206, b"789"),
        ("8-99", whole["ETag"], 206, b"89"),
        ("10-", whole["ETag"], 416, b""),
        ("2-4", '"older"', 200, b"0123456789"),
    ]:
        got = api(
            "get", "content/", path=path, headers={"Range": f"bytes={byte_range}", "If-Range": tag}
        )
        assert (got.status_code, got.getvalue()) == (status, data)


def test_a_download_of_a_file_that_shrinks_breaks_off(api, here):
    (path := here / "big").write_bytes(bytes(20 * MB))
    answer = api("get", "content/", path=path)
    os.truncate(path, 0)
    with pytest.raises(ConnectionResetError, match="shorter"):
        answer.getvalue()


def test_an_archive_keeps_links_and_names_what_it_left_out(api, here):
    (top := here / "run" / "empty").mkdir(parents=True)
    top = top.parent
    (top / "é\udcff").write_text("result")
    (top / "link").symlink_to("/etc")
    (top / "closed").touch(0)
    os.mkfifo(top / "pipe")
    with zipfile.ZipFile(io.BytesIO(api("get", "content/", path=top).getvalue())) as archive:
        assert (archive.read("run/é%xff"), archive.read("run/link")) == (b"result", b"/etc")
        assert "run/empty/" in archive.namelist()
        assert archive.read("NOT-INCLUDED.txt").startswith(b"run/closed: Permission denied\nrun/pi")
    packed = io.BytesIO(api("get", "content/", path=top, archive="tar").getvalue())
    with tarfile.open(fileobj=packed) as archive:
        assert archive.extractfile("run/é\udcff").read() == b"result"
        assert archive.getmember("run/link").linkname == "/etc"
    top.chmod(0)
    assert api("get", "content/", path=top).status_code == 403
    top.chmod(0o755)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\nb", b"new\na\nb"),
        (b"\xef\xbb\xbfa\r\nb\r\n", b"\xef\xbb\xbfnew\r\na\r\nb\r\n"),
        (b"a\r\nb\nc\r\n", b"new\r\na\r\nb\nc\r\n"),
    ],
)
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_saving_keeps_mode_line_ends_and_links(api, here, owner, before, after, link):
    (path := here / "job.sh").write_bytes(before)
    path.chmod(0o750)
    link(path, other := here / "other")
    owned(here, owner)
    opened = api("get", "text/", path=other).json()
    assert opened["text"].startswith("a\nb") and user_files.read_text(owner, str(path))[0] == "a"
    assert api("put", "text/", opened | {"text": "new\n" + opened["text"]}).status_code == 200
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (after, 0o750)
    assert "has been changed" in api("put", "text/", opened).json()["detail"]
    assert other.read_bytes() == after and len(os.listdir(here)) == 2


def test_what_is_not_small_text_is_refused_by_name(here, owner):
    cases = {b"\x7fELF\0": "not a text file", b"caf\xe9": "not UTF-8", b"x" * 3 * MB: "over 2 MB"}
    for data, words in cases.items():
        (here / "file").write_bytes(data)
        with pytest.raises(RequestError, match=words):
            user_files.read_text(owner, f"{here}/file")
    for path in ("a\0", r"a\x00", "\ud800", "x" * 5000, "x" * 300, "~/nothing"):
        with pytest.raises(RequestError):
            user_files.read_text(owner, path)


def test_moving_replaces_nothing_unasked(api, here):
    for name in ("a", "b", "box"):
        assert api("post", "", {"path": here / name, "directory": name == "box"}).status_code == 201

    def move(name, to, **more):
        return api("post", "move/", {"path": here / name, "to": to, **more}).json()

    assert (
        move("a", "b")["code"] == api("post", "", {"path": here / "a"}).json()["code"] == "exists"
    )
    assert move("a", "nowhere/")["code"] == "no_file"
    assert "inside itself" in move("box", "box/in")["detail"]
    assert move("a", "b", replace=True) == {"path": f"{here}/b"}
    assert move("b", "box") == {"path": f"{here}/box/b"}
    assert move("box/b", "../c") == {"path": f"{here}/c"}


def test_deleting_follows_no_link(api, here, owner):
    for name in ("kept", "gone/deep"):
        (here / name).mkdir(parents=True)
        (here / name / "file").touch()
    for name in ("link", "gone/link"):
        (here / name).symlink_to(here / "kept")
    owned(here, owner)
    assert api("delete", path=here / "gone").status_code == 409
    for name in ("gone", "link/"):
        assert api("delete", path=f"{here}/{name}", recursive=1).status_code == 204
    assert sorted(path.name for path in here.rglob("*")) == ["file", "kept"]
    assert "home directory" in api("delete", path="~").json()["detail"]


def test_the_pages_calls_need_the_csrf_token(as_, here):
    (client := as_("owner")).handler.enforce_csrf_checks = True
    url = f"/files/do/content/?path={here}/new"
    assert client.put(url, b"x").status_code == 403
    token = str(client.get("/files/", {"path": here}).context["csrf_token"])
    assert client.put(url, b"x", headers={"X-CSRFToken": token}).status_code == 200


def test_only_the_users_own_rights_count(guest, sh):
    """On a real site, over SSH too."""

    def api(method, route, path, body=None, data=None, **query):
        options = {"params": {"path": str(path), **query}, "data": data}
        options["json"] = body and {"path": str(path), **body}
        return sh.site.api(method, f"files/{route}", guest.account, **options)

    (secret := sh.write("secret", "admin's")).chmod(0o600)
    public, link = sh.write("public", "text"), guest.directory / "link"
    (closed := sh.directory / "closed").mkdir(0o700)
    link.symlink_to(secret)
    version = api("GET", "text/", public).json()["version"]
    for answer in [
        *(api("GET", route, path) for route in ("text/", "content/") for path in (secret, link)),
        *(api("GET", route, closed) for route in ("entries/", "content/")),
        api("PUT", "text/", public, {"text": "mine", "version": version}),
        api("PUT", "content/", public, data=b"mine", replace=1),
        api("POST", "", sh.directory / "new", {"directory": True}),
        api("POST", "move/", public, {"to": str(guest.directory)}),
        api("DELETE", "", public),
        api("DELETE", "", sh.directory, recursive=1),
    ]:
        assert answer.status_code == 403, answer.text
    assert sorted(os.listdir(sh.directory)) == ["closed", "public", "secret"]
    assert public.read_text() == "text"
    data = os.urandom(5 * MB)
    assert api("PUT", "content/", mine := guest.directory / "mine", data=data).json()["done"]
    assert mine.owner() == guest.account and api("GET", "content/", mine).content == data
    assert api("GET", "", "~").json()["path"] == str(guest.home)


def test_a_save_that_is_sent_twice_gets_the_same_answer_and_is_no_conflict(sh):
    (path := sh.directory / "notes").write_bytes(b"old\r\n")
    version = sh.site.api("GET", "files/text/", params={"path": path}).json()["version"]
    body = {"path": str(path), "text": "new\n", "version": version}
    first, second = (sh.site.api("PUT", "files/text/", json=body) for _ in range(2))
    assert (second.status_code, second.json(), path.read_bytes()) == (200, first.json(), b"new\r\n")
    assert sh.site.api("PUT", "files/text/", json=body | {"text": "other\n"}).status_code == 409
