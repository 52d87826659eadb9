"""The entry point of the agent's archive: `python3 agent-HASH.pyz COMMAND [ARGUMENT ...]`.

The controller always runs the archive of its own build, so these commands are not a stable
interface. Each command imports only what it needs, so that it starts quickly.
"""

from __future__ import annotations

import os
import sys


def main() -> None:
    command, *arguments = sys.argv[1:]
    if command == "link":
        from .daemon.link import connect_to_daemon

        connect_to_daemon(spool_path=arguments[0], build=os.path.basename(sys.argv[0]))
    elif command == "preflight":
        from . import preflight

        preflight.serve()
    elif command == "tunnel":
        from .tunnel import endpoint

        endpoint.serve(spool_path=arguments[0])
    elif command == "inventory":
        from .state import inventory

        inventory.serve(spool_path=arguments[0])
    elif command == "history":
        from .state import attempt_history

        attempt_history.serve(spool_path=arguments[0], after_attempt=int(arguments[1]))
    elif command == "pam":
        from .ssh_access import login

        login.serve(spool_path=arguments[0], stage=arguments[1])
    elif command == "sftp":
        from .file_ops.server import serve_sftp

        serve_sftp()
    elif command == "files":
        from .file_ops.server import serve

        serve()
    else:
        sys.exit(f"the agent has no command {command}")
