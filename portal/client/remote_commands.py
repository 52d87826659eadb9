"""What the server can have a client run: an interactive job, a remote command, or srun's step."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from typing import Any

from . import wire
from .server_connection import ServerSockets, fail, original_environment, say


def run(text: bytes, way: ServerSockets, request: wire.Fields) -> int:
    plan = json.loads(text)
    plan.setdefault("directory", os.fsdecode(dict(request)["directory"]))
    if "step" in plan:
        from . import step

        return step.run(plan, way, request)
    from .session_client import Remote, attach, terminal_size

    wish: dict[str, Any] = {"variables": plan.get("variables", {})}
    if "command" in plan:
        wish.update(command=plan["command"], directory=plan["directory"])
        wish.update(environment=original_environment(), caller=plan["caller"])
    if plan.get("terminal"):
        wish["size"] = terminal_size()
        wish["variables"]["TERM"] = os.environ.get("TERM", "xterm")
    if screen := plan.get("x11") and _screen():
        wish["x11"] = screen.cookie.hex()
    source = 0 if plan.get("stdin", True) else None
    if "here" in plan:
        source, has_ended = _run_here(plan)
    remotes = [
        Remote(
            plan["attempt"],
            node,
            {**wish, "variables": {**wish["variables"], **own}},
            (source, 1, 2),
            plan.get("name", ""),
        )
        for node, own in plan["nodes"]
    ]
    remotes[0].open_x11 = screen.connect if screen else None
    if plan.get("in_turn"):
        return max(attach([remote], way, request) for remote in remotes)
    status = attach(remotes, way, request, ignored=[signal.SIGINT] * ("here" in plan))
    if "here" in plan:
        if not has_ended.is_set():
            say(f"Job allocation {plan['here_variables']['SLURM_JOB_ID']} has been revoked.")
        has_ended.wait()
    return status


def _screen() -> Any:
    from .x11 import Screen

    try:
        return Screen(os.environ.get("DISPLAY", ""))
    except ValueError as error:
        say(f"warning: no X11 forwarding: {error}")
        return None


def _run_here(plan: dict[str, Any]) -> tuple[int, threading.Event]:
    """salloc's command runs where salloc does. The job only waits to read its exit status."""
    import shutil
    import subprocess
    import tempfile

    reading, writing = os.pipe()
    steps = tempfile.mkdtemp(prefix="fairway-steps-")
    # An enclosing job's variables would send steps and ranks to that job.
    outer = original_environment()
    environment = {name: outer[name] for name in outer if not name.startswith("FAIRWAY_JOB_")}
    environment.update(plan["here_variables"], FAIRWAY_JOB_STEPS=steps)
    environment["FAIRWAY_JOB_TMPDIR"] = environment.get("TMPDIR", "")
    places = {"jobdir": steps, "bin": os.path.dirname(os.path.abspath(sys.argv[0]))}
    for name, (place, suffix) in plan["here_places"].items():
        environment[name] = places[place] + suffix
    for name, text in plan["here_files"].items():
        with open(f"{steps}/{os.path.basename(name)}", "w") as file:
            file.write(text)
    command = plan["here"]
    try:
        process = subprocess.Popen(command or [os.environ.get("SHELL", "/bin/sh")], env=environment)
    except OSError as error:
        shutil.rmtree(steps)
        fail(f"error: cannot run {error.filename}: {error.strerror}")

    ended = threading.Event()

    def wait() -> None:
        status = process.wait()
        shutil.rmtree(steps, ignore_errors=True)
        ended.set()
        os.write(writing, b"%d\n" % (status if status >= 0 else 128 - status))

    # The thread must not be the one to take this process's signals.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return reading, ended
