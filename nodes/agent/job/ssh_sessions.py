"""The shepherd's part in a login by ssh: saying whether its job runs, and adopting the session.

../ssh_access/login.py asks with an `ssh` message on the control FIFO, which only root can write to.
The answer goes to the socket in the spool that the message names.
"""

from __future__ import annotations

import contextlib
import socket

from ..launch.environment import session_variables
from ..launch.job_process import Launcher
from ..protocol import Message, encode
from ..state.spool import Spool, short_path

RUNNING = "running"
SUSPENDED = "suspended"
NOT_RUNNING = "not running"
SEND_SECONDS = 1


def answer(spool: Spool, message: Message, state: str, launcher: Launcher) -> None:
    """Answer a question. If it has a `pid` and the job runs, first adopt that process."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(SEND_SECONDS)
        # This fails if the asker has given up, after which its pid could be another's.
        with short_path(spool.answer_socket(message["asker"])) as address:
            connection.connect(address)
        request = launcher.request
        reply = {
            "attempt": request["attempt"],
            "state": state,
            "ids": [request["label"].rpartition(".")[0], str(request["number"])],
            "nodes": request.get("node_addresses") or {},
            "bin": launcher.node_values["bin"],
        }
        if state == RUNNING and "pid" in message:
            reply.update(_adopt(message["pid"], launcher))
        connection.sendall(encode(reply))


def _adopt(pid: int, launcher: Launcher) -> Message:
    try:
        launcher.adopt(pid)
    except OSError as error:
        return {"problem": error.strerror}
    return {
        "variables": session_variables(launcher.request, launcher.account, launcher.node_values),
        "namespace": launcher.private_tmp.path if launcher.private_tmp else "",
    }
