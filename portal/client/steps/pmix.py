"""A step host's offer of PMIx, by which Open MPI finds its other ranks.

Starting libpmix takes longer than a whole short step, and most programs never call it. So the host
only listens on a port. At the first connection it forks the real server (pmix_server.py), and from
then on passes that server's part of the exchange to and from srun.
"""

from __future__ import annotations

import _socket
import contextlib
import json
import os
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..session import Note, Watch
    from .mpi import MpiState
    from .task import Task

_FINALIZE_SECONDS = 2  # The server gets this long to remove the shared memory of killed ranks.


class PmixOffer:
    """The port that tasks are told of, and the socket to the server once that has been started."""

    def __init__(self, request: Note, mpi: MpiState, job_directory: str) -> None:
        self.server_pid = 0
        self._request = request
        self._mpi = mpi
        self._directory = f"{job_directory}/pmix.{os.getpid()}"
        self._listener = _socket.socket()
        self._listener.bind((b"127.0.0.1", 0))  # Bytes, or Python would load the IDNA codec.
        self._listener.listen(4096)
        self._server: _socket.socket | None = None
        self._received = bytearray()
        self._applications: dict[int, int] = {}

    def add_task(self, task: Task) -> None:
        namespace = self._request["namespace"]
        address = f"{namespace}-server.{self._request['place']}"
        address += f";tcp4://127.0.0.1:{self._listener.getsockname()[1]}"
        self._applications[task.rank] = task.application
        task.environment.update(
            {f"PMIX_SERVER_URI{version}": address for version in (2, 21, 3, 4, 41)},
            PMIX_NAMESPACE=namespace,
            PMIX_RANK=str(task.rank),
            PMIX_HOSTNAME=host_names(self._request)[self._request["place"]],
            PMIX_SECURITY_MODE="native",
            PMIX_BFROP_BUFFER_TYPE="PMIX_BFROP_BUFFER_NON_DESC",
            PMIX_GDS_MODULE="hash",
            PMIX_SERVER_TMPDIR=self._directory,
            PMIX_SYSTEM_TMPDIR=self._directory,
            # Otherwise an Open MPI 4 that was built without Slurm's support runs lone ranks.
            OMPI_MCA_schizo="^orte",
        )

    def watches(self) -> Iterator[Watch]:
        if not self.server_pid:
            yield self._listener.fileno(), select.POLLIN, self._start_server
        elif self._server:
            yield self._server.fileno(), select.POLLIN, lambda _: self.read_messages()

    def _start_server(self, _: int) -> None:
        self._server, servers_end = _socket.socketpair()
        self.server_pid = os.fork()
        if self.server_pid == 0:
            try:
                from . import pmix_server

                sockets = (self._listener.fileno(), servers_end.fileno())
                pmix_server.serve(self._request, self._applications, self._directory, *sockets)
            finally:
                os._exit(1)
        servers_end.close()
        self._listener.close()

    def read_messages(self) -> None:
        """Handle all that the server has sent so far."""
        while self._server:
            try:
                data = self._server.recv(1 << 20, _socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self._server = None
                self._mpi.abort("the PMIx server has ended", 1)
            self._received += data
            if b"\n" in data:
                *lines, self._received = self._received.split(b"\n")
                for line in lines:
                    self._handle(json.loads(line))

    def _handle(self, message: Note) -> None:
        if "joined" in message:
            self._mpi.on_joined(message["joined"])
        elif "finalized" in message:
            self._mpi.on_finalized(message["finalized"])
        elif "aborted" in message:
            self._mpi.on_abort(message["aborted"], message["code"], message["message"])
        else:
            self._mpi.send(**message)

    def pass_on(self, note: Note) -> None:
        """Give the server a note from srun."""
        if not self.server_pid:
            self._start_server(0)
        with contextlib.suppress(OSError):
            if self._server:
                self._server.sendall(json.dumps(note).encode() + b"\n")

    def close(self) -> None:
        """Let the server clean up and exit, if there is one."""
        if self._server:
            self._server.shutdown(_socket.SHUT_WR)
            self._server.settimeout(_FINALIZE_SECONDS)
            with contextlib.suppress(OSError):
                while self._server.recv(1 << 16):
                    pass
            self._server = None


def host_names(request: Note) -> list[str]:
    """Return a name for each place. Two jobs of a step may share a node, but not its name."""
    seen: set[str] = set()
    names = []
    for place, node in enumerate(request["nodes"]):
        names.append(f"{node}-{place}" if node in seen else node)
        seen.add(node)
    return names
