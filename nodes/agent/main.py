"""The archive's entry point: `link SPOOL` or `read`."""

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
    else:
        from .files import serve

        serve()
