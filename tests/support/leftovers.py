"""What jobs may leave behind on a node."""

import fnmatch
import json
import os
from contextlib import suppress
from pathlib import Path


def leftovers(spool, scratch):
    """Jobs' journals, TMPDIRs, cgroups and processes. There are none once every job has ended."""
    found = [*spool.glob("attempts/*"), *scratch.iterdir()]
    name = f"fairway-{json.loads((spool / 'identity').read_text())['id']}-[0-9]*"
    for directory, names, _ in os.walk("/sys/fs/cgroup"):
        found += [Path(directory, own) for own in fnmatch.filter(names, name)]
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"FAIRWAY_JOB_DIR={scratch}/".encode() in (process / "environ").read_bytes():
                found.append(process)
    return found
