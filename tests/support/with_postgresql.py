"""Runs a command with a throwaway PostgreSQL server as the database of in-process tests.

python -m tests.support.with_postgresql .venv/bin/pytest tests/loop
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import needs
from tests.support.servers import Postgres


def main(command):
    if not needs.has("postgresql"):
        print("The in-process tests on PostgreSQL are left out: install postgresql")
        return 0
    with tempfile.TemporaryDirectory(prefix="fairway-") as directory:
        os.chmod(directory, 0o755)  # Under root, the server runs as another user.
        server = Postgres(Path(directory, "postgresql"), durable=False)
        try:
            environment = os.environ | {"FAIRWAY_TEST_DATABASE": server.new_database()}
            return subprocess.run(command, env=environment).returncode
        finally:
            server.stop()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
