"""A copy of Fairway with shorter timers, for tests that wait for a failure to be noticed.

The timers are constants, and the agent's travel to the nodes as source, so they are changed in a
copy of the source. They keep their proportions, and leave a margin for a busy machine.
"""

import re
import shutil
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
SHORT_TIMERS = {
    "nodes/agent/protocol.py": {
        "PING_SECONDS": 1,
        "SILENCE_SECONDS": 12,
        "CUT_OFF_SECONDS": 4,
        "STOP_FILE_SECONDS": 4,
    },
    "nodes/agent/job/fencing.py": {"POLL_SECONDS": 0.5, "ANSWER_SECONDS": 3},
    "nodes/control/links.py": {"MAX_RETRY_SECONDS": 1},
    "portal/cli/doctor.py": {"RECHECK_SECONDS": 0.5},
    "portal/cli/services/watchdog.py": {"POLL_SECONDS": 0.5},
    "portal/monitoring/lock_monitor.py": {"PUBLISH_SECONDS": 1},
    "portal/server/schema_upgrade.py": {"SHUTDOWN_SECONDS": 0.5},
    "scheduling/db/election.py": {"HUNG_SECONDS": 7},
    "scheduling/loop/scheduler.py": {"HEARTBEAT_SECONDS": 1},
}


def copy_source(directory):
    """Copy what `fairway` needs, with its bytecode, and return the path of the copy's manage.py."""
    for name in ("portal", "scheduling", "nodes", "templates", "static"):
        shutil.copytree(CHECKOUT / name, directory / name)
    return shutil.copy(CHECKOUT / "manage.py", directory)


def shortened_source(path):
    """The text of one of the files in SHORT_TIMERS, with its timers changed."""
    source = (CHECKOUT / path).read_text()
    for name, seconds in SHORT_TIMERS[path].items():
        source, count = re.subn(rf"(?m)^{name} = [\d.]+\b", f"{name} = {seconds}", source)
        assert count == 1, f"{path} no longer sets {name}: change SHORT_TIMERS in {__file__}"
    return source


def source_with_short_timers(parent):
    """The copy's directory, in `parent`. The first call for that parent makes it."""
    directory = parent / "short-timers"
    if not directory.exists():
        sources = {path: shortened_source(path) for path in SHORT_TIMERS}
        copy_source(directory)
        for path, source in sources.items():
            (directory / path).write_text(source)
    return directory
