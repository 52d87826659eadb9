"""Installing the client over an earlier version, from which commands may still be running."""

import subprocess

from portal.client import installer

# Like srun, it imports the rest of its code only after its wait in the queue.
WAITING_MAIN = """
def main(sockets):
    print("waiting", flush=True)
    input()
    from . import session
    print(session.VERSION)
"""


def test_a_command_that_waits_across_an_upgrade_keeps_its_own_modules(tmp_path, monkeypatch):
    def install(version):
        modules = {"__init__.py": "", "main.py": WAITING_MAIN, "session.py": f"VERSION = {version}"}
        monkeypatch.setattr(installer, "sources", lambda: modules)
        installer.install(tmp_path, "commands", "streams")

    install(1)
    srun, pipe = tmp_path / "bin" / "srun", subprocess.PIPE
    with subprocess.Popen([srun], stdin=pipe, stdout=pipe, text=True) as waiting:
        assert waiting.stdout.readline() == "waiting\n"
        install(2)
        assert waiting.communicate("\n")[0] == "1\n"
    assert subprocess.check_output([srun], input="\n", text=True) == "waiting\n2\n"
