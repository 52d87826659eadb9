"""The step manager: it shares a job's cores, GPUs and memory among the job's steps.

Each srun keeps a connection to it, and starts each new one by saying all that it knows of its step.
So a connection may break, and a manager may be killed and replaced, while the steps run on.
"""

from __future__ import annotations

import json
import os
import signal
import time
from collections import Counter

from ..session import Session, poll_once
from .placement import Free, place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from ..keeper import Connection, Keeper
    from ..session import Note
    from .placement import Node, Part

IDLE_SECONDS = 3  # It exits after this long with no step, since CRIU cannot save a job with it.


class _Step:
    """A step that waits or runs. Its `request` has `nodes`, `groups` and `overlaps`."""

    def __init__(self, request: Note) -> None:
        self.request = request
        self.request_key = json.dumps(request)
        self.session: Session | None = None  # None while its srun is cut off.
        self.grant: Note | None = None
        self.record: Note = {}


class _Use:
    """What the running steps use of one node."""

    def __init__(self) -> None:
        self.held_cores: Counter[int] = Counter()
        self.held_gpus: Counter[int] = Counter()
        self.held_bytes = 0
        self.core_users: Counter[int] = Counter()  # These include the steps that overlap.
        self.gpu_users: Counter[int] = Counter()

    def add(self, part: Part, holds: bool, sign: int) -> None:
        cores, gpus = dict.fromkeys(part["cores"], sign), dict.fromkeys(part["gpus"], sign)
        self.core_users.update(cores)
        self.gpu_users.update(gpus)
        if holds:
            self.held_cores.update(cores)
            self.held_gpus.update(gpus)
            self.held_bytes += sign * part["mem_bytes"]

    def free(self, node: Node, overlaps: bool) -> Free:
        """Return what a step may take, with the least used cores and GPUs first."""
        room = Free.all_of(node)
        if not overlaps:
            room.cores = [core for core in room.cores if not self.held_cores[core]]
            room.gpus = [gpu for gpu in room.gpus if not self.held_gpus[gpu]]
            room.mem_bytes -= self.held_bytes
        room.cores.sort(key=self.core_users.__getitem__)
        room.gpus.sort(key=self.gpu_users.__getitem__)
        return room


class StepManager:
    """The steps of one job, by the random tokens of their sruns, in order of arrival."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._steps: dict[str, _Step] = {}
        self._tokens: dict[Session, str] = {}  # Each connection, with its token once that is known.
        self._use: dict[int, _Use] = {}
        self._refused: set[str] = set()  # The requests that cannot fit until a step ends.
        self._is_job_stopping = False
        keeper.on_message = self._on_shepherd_message
        keeper.allow_many_files()

    def run(self) -> NoReturn:
        busy_at = time.monotonic()
        while not self._keeper.has_lost_shepherd:
            watches = [*self._keeper.watches(self._accept)]
            for session in self._tokens:
                watches += session.watches()
            poll_once(watches, IDLE_SECONDS)
            for session in [session for session in self._tokens if not session.connection]:
                self._on_disconnected(session)
            if self._steps or self._tokens:
                busy_at = time.monotonic()
            elif self._is_job_stopping or time.monotonic() - busy_at >= IDLE_SECONDS:
                break
        os._exit(0)

    def _accept(self, connection: Connection) -> None:
        session: Session = Session(lambda note: self._on_note(session, note))
        session.connect(connection.socket, is_direct=connection.is_direct)
        self._tokens[session] = ""

    def _on_note(self, session: Session, note: Note) -> None:
        if "token" in note and not note["request"]["groups"]:  # It runs in other components.
            session.send_note(grant={"number": _next_step_number()})
        elif "token" in note:
            self._tokens[session] = note["token"]
            step = self._steps.setdefault(note["token"], _Step(note["request"]))
            step.session = session
            if note["grant"] and not step.grant:  # An earlier manager made it.
                self._book(step, note["grant"])
            if step.grant or self._try_to_start(step):
                session.send_note(grant=step.grant)
            else:
                session.send_note(is_waiting=True)
        if note.get("record") and self._tokens[session] in self._steps:
            self._steps[self._tokens[session]].record = note["record"]
            self._keeper.tell_shepherd(type="record", record=note["record"])
            if "cause" in note["record"]:
                self._release(self._tokens[session])
                session.send_note(is_released=True)

    def _on_disconnected(self, session: Session) -> None:
        token = self._tokens.pop(session)
        step = self._steps.get(token)
        if step and step.session is session:
            step.session = None
            if session.has_hung_up or not step.grant:
                self._abandon(token)

    def _on_shepherd_message(self, message: Note) -> None:
        self._is_job_stopping |= "step" not in message
        for token, step in list(self._steps.items()):
            # A step whose srun is there is ended by that. No other has anyone to report its end.
            if step.grant and not step.session:
                if message.get("step", step.grant["number"]) == step.grant["number"]:
                    self._abandon(token)

    def _abandon(self, token: str) -> None:
        if record := self._steps[token].record:
            ended = {**record, "cause": "cancelled", "signal": signal.SIGKILL}
            self._keeper.tell_shepherd(type="record", record=ended)
        self._release(token)

    def _release(self, token: str) -> None:
        """Forget a step, and start the waiting ones that now fit."""
        ended = self._steps.pop(token)
        if not ended.grant:
            return
        for part in ended.grant["parts"]:
            self._use[part["node"]].add(part, not ended.request["overlaps"], -1)
        self._refused.clear()
        for step in self._steps.values():
            if step.session and not step.grant and self._try_to_start(step):
                step.session.send_note(grant=step.grant)

    def _try_to_start(self, step: _Step) -> bool:
        if step.request_key in self._refused:
            return False
        nodes, overlaps = step.request["nodes"], step.request["overlaps"]
        free = [self._use_of(index).free(node, overlaps) for index, node in enumerate(nodes)]
        if parts := place(nodes, step.request["groups"], free):
            number = step.request["number"] if "number" in step.request else _next_step_number()
            self._book(step, {"number": number, "parts": parts})
        else:
            self._refused.add(step.request_key)
        return bool(parts)

    def _book(self, step: _Step, grant: Note) -> None:
        step.grant = grant
        for part in grant["parts"]:
            self._use_of(part["node"]).add(part, not step.request["overlaps"], 1)

    def _use_of(self, index: int) -> _Use:
        if index not in self._use:
            self._use[index] = _Use()
        return self._use[index]


def _next_step_number() -> int:
    """Count a step in the size of a file, which outlives this process and needs no disk space."""
    counter = os.open(f"{os.environ['FAIRWAY_JOB_DIR']}/steps", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        number = os.fstat(counter).st_size
        os.ftruncate(counter, number + 1)
        return number
    finally:
        os.close(counter)
