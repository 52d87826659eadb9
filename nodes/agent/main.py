"""The archive's entry point. `link`, `gate`, `inventory` and `memory` also take the spool."""

from __future__ import annotations

import os
import sys


def main() -> None:
    if sys.argv[1] == "link":
        from .link import join

        join(sys.argv[2], build=os.path.basename(sys.argv[0]))
    elif sys.argv[1] == "survey":
        from . import survey

        survey.serve()
    elif sys.argv[1] == "gate":
        from . import gate

        gate.serve(sys.argv[2])
    elif sys.argv[1] == "inventory":
        from . import inventory

        inventory.serve(sys.argv[2])
    elif sys.argv[1] == "memory":
        from . import memory

        memory.serve(sys.argv[2], int(sys.argv[3]))
    elif sys.argv[1] == "sftp":
        from .files import serve_sftp

        serve_sftp()
    else:
        from .files import serve

        serve()
