"""Carries out the server's "run" instruction: a session, a step, a copy or a listing."""

from __future__ import annotations

import json
import os
import sys

from . import wire
from .server_connection import (
    OUTPUT_LOST,
    GivenUpError,
    ServerSockets,
    fail,
    original_environment,
    print_error,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    import threading
    from typing import Any

    from .session_client import Server


def run(text: bytes, sockets: ServerSockets, request: wire.Fields) -> int:
    """Carry out a plan, which the server sends as JSON, and return the exit status."""
    plan = json.loads(text)
    plan.setdefault("directory", os.fsdecode(dict(request)["directory"]))
    # Each kind imports only what it needs, since start-up is most of the time of a short step.
    if "pids_of" in plan:
        from .steps.listpids import list_pids

        return list_pids(*plan["pids_of"])
    from .session_client import Server

    server = Server(sockets, request)
    if "step" in plan:
        from .steps.reservation import run_step

        return run_step(plan, server)
    if "attach" in plan:
        from .steps.sattach import attach

        return attach(plan, server)
    if "file" in plan:
        from .broadcast import send

        return send(plan["file"], plan["targets"], server)
    return _run_sessions(plan, server)


def _run_sessions(plan: dict[str, Any], server: Server) -> int:
    """Run a command on each of the plan's nodes, or join an interactive job."""
    import signal

    from .relay import Relay, open_x_server, terminal_size
    from .session_client import RemoteCommand

    start_request: dict[str, Any] = {"variables": plan.get("variables", {})}
    if "command" in plan:
        start_request.update(command=plan["command"], directory=plan["directory"])
        start_request.update(environment=original_environment(), caller=plan["caller"])
    if plan.get("terminal"):
        start_request["size"] = terminal_size()
        start_request["variables"]["TERM"] = os.environ.get("TERM", "xterm")
    x_server = open_x_server() if plan.get("x11") else None
    if x_server:
        start_request["x11"] = x_server.cookie.hex()
    own_input, *sinks = (
        _open_files(plan["files"], plan["appends"]) if "files" in plan else (0, 1, 2)
    )
    source = own_input if plan.get("stdin", True) else None
    if "here" in plan:
        source, has_ended = _run_salloc_command(plan)
    remotes = []
    for node, node_variables in plan["nodes"]:
        variables = {**start_request["variables"], **node_variables}
        for_node = {**start_request, "variables": variables}
        name = plan.get("name", "")
        remotes.append(RemoteCommand(plan["attempt"], node, for_node, (source, *sinks), name))
    remotes[0].open_x11 = x_server.connect if x_server else None
    if plan.get("in_turn"):
        return max(Relay([remote], server).run() for remote in remotes)
    # Under salloc, Ctrl-C is meant for the local command, and must not end the allocation.
    ignored = [signal.SIGINT] if "here" in plan else []
    status = Relay(remotes, server, ignored).run()
    if "here" in plan:
        if not has_ended.is_set():
            print_error(
                f"Job allocation {plan['here_variables']['SLURM_JOB_ID']} has been revoked."
            )
        has_ended.wait()
    for error in (remote.session.channels[n].write_error for remote in remotes for n in (1, 2)):
        if error and not isinstance(error, BrokenPipeError):
            print_error(f"error: cannot write the output: {error.strerror}")
            return OUTPUT_LOST
    return status


def _open_files(files: dict[str, str], appends: bool) -> list[int]:
    """Return the descriptors of srun's --input, --output and --error, or else its own."""
    from .steps.paths import OutputFiles

    outputs = OutputFiles(appends)
    try:
        descriptors = [os.open(files["input"], os.O_RDONLY) if "input" in files else 0]
        for own, key in ((1, "output"), (2, "error")):
            descriptors.append(outputs.open(files[key]) if key in files else own)
    except OSError as error:
        print_error(f"error: cannot open {error.filename}: {error.strerror}")
        raise GivenUpError from None
    return descriptors


def _run_salloc_command(plan: dict[str, Any]) -> tuple[int, threading.Event]:
    """Start salloc's command on this host.

    Return a pipe that gives the command's exit status, and an event that is set when it ends. The
    job on the node does nothing but wait to read that status.
    """
    import shutil
    import signal
    import subprocess
    import tempfile
    import threading

    status_reader, status_writer = os.pipe()
    host_files = tempfile.mkdtemp(prefix="fairway-salloc-")
    # An enclosing job's variables would send steps and ranks to that job.
    outer = original_environment()
    environment = {name: outer[name] for name in outer if not name.startswith("FAIRWAY_JOB_")}
    environment.update(plan["here_variables"])
    environment["FAIRWAY_JOB_TMPDIR"] = environment.get("TMPDIR", "")
    places = {"jobdir": host_files, "bin": os.path.dirname(os.path.abspath(sys.argv[0]))}
    for name, (place, suffix) in plan["here_places"].items():
        environment[name] = places[place] + suffix
    for name, text in plan["here_files"].items():
        with open(f"{host_files}/{os.path.basename(name)}", "w") as file:
            file.write(text)
    command = plan["here"]
    try:
        process = subprocess.Popen(command or [os.environ.get("SHELL", "/bin/sh")], env=environment)
    except OSError as error:
        shutil.rmtree(host_files)
        fail(f"error: cannot run {error.filename}: {error.strerror}")

    ended = threading.Event()

    def wait() -> None:
        status = process.wait()
        shutil.rmtree(host_files, ignore_errors=True)
        ended.set()
        os.write(status_writer, b"%d\n" % (status if status >= 0 else 128 - status))

    # The thread must not be the one to take this process's signals.
    old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)
    return status_reader, ended
