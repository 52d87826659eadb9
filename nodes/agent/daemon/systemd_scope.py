"""Starting the daemon in a systemd scope of its own.

The cgroup of an SSH session or of a service belongs to systemd, which may kill everything in it.
The agent may create cgroups in a delegated scope, and the scope lasts until its last process ends.
Each daemon gets a new scope, since the previous daemon's shepherds may keep the old one alive.
"""

from __future__ import annotations

import os
import pwd
import select
import signal
import sys
from collections.abc import Sequence

# Long, because timing out on a busy node would leave its jobs without cgroups.
START_SECONDS = 45
_DESCRIPTORS_VARIABLE = "FAIRWAY_AGENT_DESCRIPTORS"


def is_offered() -> bool:
    """Return whether systemd runs here, with a manager for this account that outlives logouts."""
    if not os.path.isdir("/run/systemd/system"):
        return False
    if os.getuid() == 0:
        return True
    # Without lingering, a user's manager ends soon after the last session, and its scopes with it.
    try:
        return os.path.exists(f"/var/lib/systemd/linger/{pwd.getpwuid(os.getuid()).pw_name}")
    except KeyError:
        return False


def rerun_in_scope(descriptors: Sequence[int]) -> bool:
    """Run this program again in a new scope, passing it these descriptors.

    Returns whether the new process got as far as calling `inherited_descriptors`.
    """
    started_read, started_write = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            _exec_in_scope([started_write, *descriptors])
        except OSError as error:
            print(f"cannot run systemd-run: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)
    os.close(started_write)
    with open(started_read, "rb", buffering=0) as pipe:
        if select.select([pipe], [], [], START_SECONDS)[0] and pipe.read(1):
            return True
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    print("systemd gave the agent no scope, so it runs without one", file=sys.stderr, flush=True)
    return False


def inherited_descriptors() -> list[int]:
    """Return the descriptors that `rerun_in_scope` passed, and confirm the start to the parent.

    The list is empty in a process that was started in any other way.
    """
    if _DESCRIPTORS_VARIABLE not in os.environ:
        return []
    started_write, *descriptors = map(int, os.environ.pop(_DESCRIPTORS_VARIABLE).split())
    os.write(started_write, b".")
    os.close(started_write)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors


def _exec_in_scope(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    environment = {**os.environ, _DESCRIPTORS_VARIABLE: " ".join(map(str, descriptors))}
    command = ["systemd-run", "--scope", "--quiet", "--collect", "--no-ask-password"]
    command += [f"--unit=fairway-agent-{os.urandom(4).hex()}", "--description=Fairway node agent"]
    # The default limit on tasks suits one service, not all the jobs of a node.
    command += ["--property=Delegate=yes", "--property=TasksMax=infinity"]
    if os.getuid() != 0:
        command.append("--user")
        environment.setdefault("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    with open("/proc/self/cmdline", "rb") as file:  # sys.argv lacks the interpreter's options.
        arguments = map(os.fsdecode, file.read().split(b"\0")[1:-1])
    os.execvpe(command[0], [*command, "--", sys.executable, *arguments], environment)
