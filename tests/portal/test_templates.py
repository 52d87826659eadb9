"""Templates, and who may see and change them. No loop runs here."""

import subprocess

import pytest
from django.contrib.auth.models import User

from portal.composer.built_in import BUILT_IN
from scheduling.dialects import DIALECTS, template_parameters
from scheduling.models import Job, Preferences, Project, Template
from tests.portal.test_composer import api, opened
from tests.support.forms import form_with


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
    known = template_parameters.from_lines("\ufeffA = 'x y' # A label\r\n\r\n")
    assert known == [{"name": "A", "default": "x y", "label": "A label"}]
    assert template_parameters.from_lines(template_parameters.as_lines(known)) == known
    script = template_parameters.fill(
        f'#!/bin/sh\n#$ -N a\n{top}printf %s "$A"\n', known, {"A": value}
    )
    assert subprocess.check_output(["sh", "-c", script], text=True) == value
    with pytest.raises(ValueError, match="one line"):
        template_parameters.fill(script, known, {"A": f"{value}\n#$ -h"})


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


def test_a_saved_job_is_the_same_job_when_the_template_is_used(as_):
    def job_of(form):
        job = Job.objects.get(pk=form.send().url.split("/")[-2])
        return job.spec, job.payload.script, job.payload.launch["arguments"]

    client = as_("owner")
    Preferences.objects.create(user=User.objects.get(username="owner"), mail_events="be")
    composer = form_with(client.get("/jobs/new/"), "script")
    composer.data |= {"workdir": "/data/a b", "arguments": "'x y' '' ' z'", "name": "tide"}
    composer.data |= {"cores": "2", "memory": "1GB", "mail": ["a"]}
    wanted = job_of(composer)
    composer.action = "/templates/new/"
    refused = composer.send(memory="lots", arguments="'open")
    assert "The template was not made: Arguments" in refused.text
    assert set(refused.context["form"].errors) == {"memory", "arguments"}
    assert form_with(refused, "script").data["workdir"] == ["/data/a b"]
    address = form_with(composer.send(), "script").send().url
    assert (
        job_of(form_with(client.get(f"/jobs/new/?template={address.split('/')[2]}"), "script"))
        == wanted
    )

    stored = api(client, address[1:], method="get").json()
    made = api(client, "templates/", stored).json()
    filled = api(client, f"templates/{made['id']}/script/", {}).json()
    body = {name: filled[name] for name in ("script", "workdir", "arguments")}
    job = Job.objects.get(pk=api(client, "jobs/", body).json()["id"])
    assert (job.spec, job.payload.script, job.payload.launch["arguments"]) == wanted


ASSIGNMENTS = [
    "A=old",
    "export A=old B=1",
    'export "A=old"',
    "declare -x A='old one'",
    'readonly A="$HOME/old.csv"  # it\'s the input',
    "typeset A=$(echo old | tr ')' x)",
    "B=1; A=`echo old`; B=2",
    "true && A=${1:-old}",
    "A=${A:-old}",
    "if true; then A=old; fi",
    "if false; then\n  A=old\nfi",
    "case x in x) A=old ;; esac",
    "f() { A=old; }; f",
    "function f { A=old; }; f",
    "A='old\nA=older'",
    "export \\\n  A=old\\ one",
    "2>/dev/null A=old",
    "A=$'o\\'ld'",
    'B=$(A=old; printf %s "$A"); A=$A; [ "$B" = "$A" ]',
]


@pytest.mark.parametrize("assignment", ASSIGNMENTS)
def test_a_parameter_has_its_value_wherever_the_script_assigns_it(assignment):
    known = template_parameters.from_lines("A=default")
    for before in ("", "set -e\n", "cat >/dev/null <<-'E'\n\tit's\n\tE\n: $((1 << 2)) \"#\" # '\n"):
        for value in ("new.csv", 'it\'s $A; "x"', ""):
            script = f'#!/bin/bash\n{before}{assignment}\nprintf %s "$A"\n'
            for given in ("earlier", value):  # A filled script may be saved as a template again.
                script = template_parameters.fill(script, known, {"A": given})
            assert subprocess.check_output(["bash", "-c", script], text=True) == value, script


def test_text_and_assignments_that_build_on_the_value_stay():
    body = 'set -u\nA="$A.gz"\nAB=1\necho A=1 "\nA=2" "$A"\ncat <<E\nA=3\nE\n# A=4\n'
    assert (
        template_parameters.fill(body, template_parameters.from_lines("A=x"), {}) == f"A=x\n{body}"
    )


@pytest.mark.parametrize(
    "script",
    [
        "#!/bin/tcsh\nset A = old",
        "#!/usr/bin/env python3\nA = 'old'",
        "#!/bin/sh\n#PBS -N a -S /bin/csh\nset A = old",
        "#$ -S /usr/bin/perl\n$A = 1",
        "setenv A old",
        "set A = old",
        "for A in a b; do :; done",
        "read -r A < list",
        "A=(a b)",
        "eval 'A=old'",
        "((A = 3))",
    ],
)
def test_a_script_in_which_a_parameter_could_not_keep_its_value_is_refused(script):
    known = template_parameters.from_lines("A=new")
    with pytest.raises(ValueError, match=r"sh or bash|line 1 of the script sets A"):
        template_parameters.check(known, script)
    with pytest.raises(ValueError, match=r"sh or bash|line 1 of the script sets A"):
        template_parameters.fill(script, known, {})
