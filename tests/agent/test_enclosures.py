"""Each kind of enclosure that this machine has, on the newest Python and on the oldest."""

import subprocess
import sys
from pathlib import Path

import pytest

from nodes.agent import confinement
from nodes.agent.daemon import systemd_scope
from nodes.ssh.agent_package import agent_archive
from tests.agent import trials
from tests.support import needs

CASES = [("none", trial.__name__) for trial in trials.FOR_ALL] + [
    pytest.param("cgroup", trial.__name__, marks=pytest.mark.needs("cgroups", "root"))
    for trial in trials.FOR_ALL + trials.FOR_CGROUPS
]


@pytest.mark.parametrize(
    "version", ["own", pytest.param("3.9", marks=pytest.mark.needs("python3.9"))]
)
@pytest.mark.parametrize(("kind", "trial"), CASES)
def test_an_enclosure(tmp_path, kind, trial, version):
    (archive := tmp_path / "agent.pyz").write_bytes(agent_archive().content)
    python = needs.python("3.9") if version == "3.9" else sys.executable
    command = [python, "-IS", trials.__file__, archive, kind]
    if kind != "none" and systemd_scope.is_offered():
        command = ["systemd-run", "--scope", "--quiet", "-pDelegate=yes", *command, "--in-scope"]
    done = subprocess.run([*command, trial], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{trial}\n"), done.stderr


def test_finding_the_best_confinement_moves_nobody():
    before = Path("/proc/self/cgroup").read_text()
    confinement.best(f"fairway-probe-{id(before)}")
    assert Path("/proc/self/cgroup").read_text() == before
