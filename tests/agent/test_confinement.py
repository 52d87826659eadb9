"""Each cgroup backend that this machine has, on the agent's oldest Python if that is installed.

The tests that run whole jobs use the same backends on newer Pythons.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from nodes.agent import confinement
from nodes.agent.daemon import systemd_scope
from nodes.ssh.agent_package import agent_archive
from tests.agent import cgroup_checks
from tests.support import needs

CASES = [("none", check.__name__) for check in cgroup_checks.FOR_ALL] + [
    pytest.param("cgroup", check.__name__, marks=pytest.mark.needs("cgroups", "root"))
    for check in cgroup_checks.FOR_ALL + cgroup_checks.FOR_CGROUPS
]


@pytest.mark.parametrize(("kind", "check"), CASES)
def test_a_cgroup_backend(tmp_path, kind, check):
    (archive := tmp_path / "agent.pyz").write_bytes(agent_archive().content)
    python = needs.python("3.9") or sys.executable
    command = [python, "-IS", cgroup_checks.__file__, archive, kind]
    if kind != "none" and systemd_scope.is_offered():
        command = ["systemd-run", "--scope", "--quiet", "-pDelegate=yes", *command, "--in-scope"]
    done = subprocess.run([*command, check], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{check}\n"), done.stderr


def test_finding_the_best_confinement_moves_nobody():
    before = Path("/proc/self/cgroup").read_text()
    confinement.detect_backend(f"fairway-probe-{id(before)}")
    assert Path("/proc/self/cgroup").read_text() == before
