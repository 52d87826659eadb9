"""sattach, which joins a running step: its client, and the step host's side of it."""

from __future__ import annotations

from collections import deque

from ..session import FOR_SATTACH, Channel, Session
from . import HOST_SESSION
from .task_output import label_of, labelled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..keeper import Connection
    from ..session import Note, Watch
    from ..session_client import Server

RECENT_BYTES = 64 << 10  # So much of a node's latest output is shown to a new client.


def attach(plan: Note, server: Server) -> int:
    """Show the step's output, and pass this process's input on, until the step ends."""
    from ..relay import Relay, terminal_size
    from ..session_client import RemoteCommand

    class Watcher(RemoteCommand):
        purpose = FOR_SATTACH

        def end_input(self) -> None:
            """Do nothing, since the end of the step's input is srun's to give."""

        def describe_new_keeper(self) -> str:
            return f"error: the connection to {self.node} was lost; attach again"

    name = HOST_SESSION.format(plan["attach"]["number"])
    remotes: list[RemoteCommand] = []
    for node in plan["nodes"]:
        request = dict(plan["attach"])
        if plan["has_terminal"] and not remotes:
            request["size"] = terminal_size()
        streams = (None if remotes else 0, 1, 2)
        remotes.append(Watcher(plan["attempt"], node, request, streams, name))
    return Relay(remotes, server).run()


class _TypedInput(Channel):
    """What a client of sattach types, which joins the step's own input."""

    def __init__(self, session: Session, pass_on: Callable[[bytes], None]) -> None:
        super().__init__(sink=-1)
        self._session = session
        self._pass_on = pass_on

    def receive(self, data: bytes) -> None:
        self._pass_on(data)
        self._session.grant(0, len(data))


class Watchers:
    """The clients of sattach on one step host. One that reads too slowly misses some output."""

    def __init__(self, on_input: Callable[[bytes], None], on_note: Callable[[Note], None]) -> None:
        self._on_input = on_input
        self._on_note = on_note
        self._requests: dict[Session, Note] = {}  # A request is empty until it has arrived.
        self._recent: deque[tuple[int, int, bytes]] = deque()
        self._recent_bytes = 0
        self._status: int | None = None

    @property
    def are_done(self) -> bool:
        return all(request and session.is_delivered for session, request in self._requests.items())

    def accept(self, connection: Connection) -> None:
        session: Session = Session(lambda note: self._on_client_note(session, note))
        session.channels = {0: _TypedInput(session, self._on_input), 1: Channel(), 2: Channel()}
        session.connect(connection.socket, is_direct=connection.is_direct)
        self._requests[session] = {}

    def _on_client_note(self, session: Session, note: Note) -> None:
        if "start" in note:
            self._requests[session] = note["start"]
            for output in self._recent:
                self._show(session, *output)
            if self._status is not None:
                session.send_note(status=self._status)
        else:
            self._on_note(note)

    def watches(self) -> Iterator[Watch]:
        self._requests = {s: request for s, request in self._requests.items() if s.connection}
        for session in self._requests:
            yield from session.watches()

    def on_data(self, rank: int, number: int, data: bytes) -> None:
        self._recent.append((rank, number, data[-RECENT_BYTES:]))
        self._recent_bytes += len(self._recent[-1][2])
        while self._recent_bytes > RECENT_BYTES:
            self._recent_bytes -= len(self._recent.popleft()[2])
        for session, request in self._requests.items():
            if request:
                self._show(session, rank, number, data)

    def _show(self, session: Session, rank: int, number: int, data: bytes) -> None:
        request = self._requests[session]
        if request["only_rank"][number - 1] in (None, rank) and session.channels[number].credit > 0:
            if request["is_labelled"]:
                data = labelled(data, label_of(rank, request["task_count"]), is_within_line=False)
            session.send(number, data)

    def dismiss(self) -> None:
        self._requests.clear()

    def finish(self, status: int) -> None:
        self._status = status
        for session, request in self._requests.items():
            for number in (1, 2):
                session.end(number)
            if request:
                session.send_note(status=status)
