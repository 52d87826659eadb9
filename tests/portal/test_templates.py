"""Templates, and who may see and change them. No loop runs here."""

import subprocess

import pytest

from portal.composer.built_in import BUILT_IN
from scheduling.dialects import DIALECTS, parameters
from scheduling.models import Project, Template
from tests.portal.test_composer import api, opened


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_built_in_templates_are_admitted(as_, dialect):
    client = as_("owner")
    for key in BUILT_IN.keys() - {"gpu"}:
        script = api(client, f"templates/{key}/script/", {"dialect": dialect}).json()["script"]
        answer = api(client, "jobs/", {"script": script}).json()
        assert (answer["name"], answer["warnings"]) == (key, [])
        assert answer["ncpus"] == (1 if key in ("serial", "array") else 4)
    gpu = api(client, "templates/gpu/script/", {"dialect": dialect}).json()
    assert (gpu["dialect"], gpu["directives"]["gpus"]) == (dialect, "1")


def test_the_array_template_takes_its_line_of_the_list(as_, tmp_path):
    (tmp_path / "my list").write_bytes(b"a.dat\r\nb c.dat\r\n")
    body = {"dialect": "slurm", "values": {"PROGRAM": "echo", "LIST": "my list"}}
    script = api(as_("owner"), "templates/array/script/", body).json()["script"]
    command = ["env", "SLURM_ARRAY_TASK_ID=2", "bash", "-c", script]
    assert subprocess.check_output(command, cwd=tmp_path) == b"b c.dat\n"


@pytest.mark.parametrize("value", ["$(echo no) `echo no`", 'it\'s "x"; false', "#$ -h \\", ""])
@pytest.mark.parametrize("top", ["", "A='old one'  # set before\n"])
def test_a_value_stays_text(value, top):
    known = parameters.from_lines("\ufeffA = 'x y' # A label\r\n\r\n")
    assert known == [{"name": "A", "default": "x y", "label": "A label"}]
    assert parameters.from_lines(parameters.as_lines(known)) == known
    script = parameters.fill(f'#!/bin/sh\n#$ -N a\n{top}printf %s "$A"\n', known, {"A": value})
    assert subprocess.check_output(["sh", "-c", script], text=True) == value
    with pytest.raises(ValueError, match="one line"):
        parameters.fill(script, known, {"A": f"{value}\n#$ -h"})


def test_a_template_is_seen_by_those_it_is_shared_with_and_changed_by_its_owner(as_):
    def readers():
        names = ("owner", "lead", "outsider")
        seen = [n for n in names if "&lt;Tide" in as_(n).get("/templates/").text]
        for path in (url, f"/jobs/new/?template={template.pk}"):
            assert [n for n in names if as_(n).get(path).status_code == 200] == seen
        assert [n for n in names if api(as_(n), url[1:], method="get").status_code == 200] == seen
        return seen

    form = {"name": "<Tide>", "script": 'echo "$DAY"\r\n', "parameters": "DAY=1 # The day"}
    url = as_("owner").post("/templates/new/", form).url
    template = Template.objects.get()
    assert readers() == ["owner"]
    as_("owner").post(f"{url}edit/", form | {"project": Project.objects.get().pk})
    assert readers() == ["owner", "lead"]
    used = opened(as_("lead"), f"template={template.pk}&p.DAY=a b")
    assert used["script"] == "DAY='a b'\necho \"$DAY\"\n"
    assert as_("lead").post(f"{url}delete/").status_code == 403
    assert api(as_("lead"), url[1:], method="delete").status_code == 403
    assert "Only an admin" in as_("owner").post(f"{url}edit/", form | {"site_wide": "on"}).text
    body = {"name": "b", "script": "true"}
    for more in ({"project": "ocean"}, {"site_wide": True}):
        assert api(as_("outsider"), "templates/", body | more).status_code == 403
    as_("owner").post(f"{url}delete/")
    made = api(as_("boss"), "templates/", body | {"name": "<Tide>", "site_wide": True}).json()
    url, template = f"/templates/{made['id']}/", Template.objects.get()
    assert readers() == ["owner", "lead", "outsider"]


def test_a_wrong_template_is_refused_with_the_cause(as_):
    client, body = as_("owner"), {"name": "a", "script": "#!/usr/bin/python3\n"}
    assert "for sh or bash" in client.post("/templates/new/", body | {"parameters": "A=1"}).text
    refused = api(client, "templates/", body | {"parameters": [{"name": "A;B"}]})
    assert "not a variable's name" in refused.json()["parameters"][0]
    assert not Template.objects.exists()


def test_the_composers_script_is_offered_as_a_template(as_):
    client = as_("owner")
    data = opened(client, "after=3") | {"name": "tide"}
    script = client.post("/templates/new/", data).context["form"]["script"].value()
    assert "-N tide" in script and "afterok" not in script
