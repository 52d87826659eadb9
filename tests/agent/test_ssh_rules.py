"""Who the rules for ssh name, and which PAM configurations count as safe."""

import pytest
from django.core.exceptions import ValidationError

from nodes.agent.ssh_access import pam_setup
from nodes.models import Node
from scheduling.cluster import node_access
from scheduling.models import Site

OWN = {
    kind: f"{kind} required pam_exec.so /bin/sh /etc/security/fairway-pam"
    for kind in ("account", "session")
}
USERS_FILE = "required pam_env.so user_readenv=1"


def test_the_agents_login_is_always_allowed_and_hosts_without_jobs_stay_open():
    site = Site(ssh_needs_job=True, ssh_always_allowed=["@ops"])
    node = Node(ssh="fairway@n01:22")
    assert node_access.ssh_rules(node, site) == {"always_allowed": ["fairway", "@ops"]}
    assert node_access.describe_ssh(node, site).startswith("not in force")
    for other in (Node(ssh="fairway@login", cpus=0), Node(ssh="fairway@desk", harvest=True)):
        assert node_access.ssh_rules(other, site) is None
    assert node_access.ssh_rules(node, Site()) is None


@pytest.mark.parametrize("names", ["ada", [""], ["@"], ["a\nb"], [1], {"ada": 1}])
def test_only_a_list_of_names_is_accepted(names):
    with pytest.raises(ValidationError):
        Site(ssh_always_allowed=names).clean()


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        (["-session optional pam_systemd.so", *OWN.values(), f"session {USERS_FILE}"], ""),
        ([f"# session {USERS_FILE}", *OWN.values()], ""),
        ([OWN["account"]], "lacks the line `session include fairway`"),
        ([f"session {USERS_FILE}", *OWN.values()], "user_readenv"),
        ([*OWN.values(), f"auth {USERS_FILE}"], "user_readenv"),
        (["account sufficient pam_localuser.so", *OWN.values()], "sufficient"),
        ([*OWN.values(), "session substack common"], "pam_systemd"),
        ([*OWN.values(), "@include common"], "pam_systemd"),
    ],
)
def test_the_order_of_pams_lines_is_checked(tmp_path, monkeypatch, lines, problem):
    monkeypatch.setattr(pam_setup, "_PAM_DIRECTORY", str(tmp_path))
    (tmp_path / "common").write_text("-session optional pam_systemd.so\n")
    found = pam_setup._problem_of(lines)
    assert problem in found and bool(found) == bool(problem)
