"""The file in which the agent travels."""

import marshal
import subprocess
import sys
import zipfile
from importlib.util import MAGIC_NUMBER

import pytest

from nodes.ssh import agent_package
from tests.support import needs


@pytest.fixture
def packed(tmp_path):
    (path := tmp_path / "agent.pyz").write_bytes(agent_package.agent_archive().content)
    return path


def test_each_module_comes_with_its_own_bytecode(packed):
    with zipfile.ZipFile(packed) as files:
        names = [name for name in files.namelist() if "/" in name and name.endswith(".py")]
        assert "fairway_agent/daemon/server.py" in names
        for name in names:
            code = marshal.loads(files.read(f"{name}c")[16:])
            assert (code, code.co_filename) == (compile(files.read(name), name, "exec"), name)


@pytest.mark.parametrize(
    "version", ["own", pytest.param("3.9", marks=pytest.mark.needs("python3.9"))]
)
def test_only_the_python_that_made_the_bytecode_uses_it(packed, version):
    python = needs.python("3.9") if version == "3.9" else sys.executable
    code = "import sys; sys.path[:0] = sys.argv[1:]; from fairway_agent.daemon import server as d; "
    command = [python, "-IS", "-c", code + "print(d.__file__)", packed]
    found = subprocess.check_output(command, text=True)
    assert found == f"{packed}/fairway_agent/daemon/server.{'py' if version == '3.9' else 'pyc'}\n"


def test_controllers_with_different_pythons_give_it_one_name(monkeypatch):
    """Or each would replace the other's agents on taking over."""
    ours = agent_package.agent_archive()
    monkeypatch.setattr(agent_package, "MAGIC_NUMBER", MAGIC_NUMBER[::-1])
    theirs = agent_package.agent_archive.__wrapped__()
    assert theirs.name == ours.name and theirs.content != ours.content
