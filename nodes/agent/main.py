"""The archive's entry point. `link`, `gate`, `inventory` and `memory` also take the spool."""

from __future__ import annotations

import os
import sys


def main() -> None:
    if sys.argv[1] == "link":
        from .daemon.link import join

        join(sys.argv[2], build=os.path.basename(sys.argv[0]))
    elif sys.argv[1] == "survey":
        from . import preflight

        preflight.serve()
    elif sys.argv[1] == "gate":
        from .tunnel import endpoint

        endpoint.serve(sys.argv[2])
    elif sys.argv[1] == "inventory":
        from .state import inventory

        inventory.serve(sys.argv[2])
    elif sys.argv[1] == "memory":
        from .state import attempt_history

        attempt_history.serve(sys.argv[2], int(sys.argv[3]))
    elif sys.argv[1] == "sftp":
        from .file_ops.server import serve_sftp

        serve_sftp()
    else:
        from .file_ops.server import serve

        serve()
