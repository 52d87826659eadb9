"""A step host's offer to MPI: PMI-1, PMI-2 and PMIx at once, whatever the program is.

An MPI that finds no process manager runs each task as a world of its own, and exits with 0. So
every task is told of all three, and a task that calls one which cannot be served ends the step.

A step of one task is often a shell or a script that runs many MPI programs, each of which is
rightly a world of its own. Unless --mpi is given, it gets no PMI_FD, which MPICH can use only once,
and a program that fails does not end it.
"""

from __future__ import annotations

import os

from .pmi import FENCE, PmiServer
from .pmix import PmixOffer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..session import Note, Session, Watch
    from .task import Task

# Intel MPI loads this library in place of its own client. Only these speak a protocol of ours.
_INTEL_LIBRARY = "I_MPI_PMI_LIBRARY"
_USABLE_LIBRARIES = ("libpmi2.", "libpmix.")


class MpiState:
    """Which of this node's tasks have joined MPI, and have left it properly. srun is told."""

    def __init__(self, session: Session) -> None:
        self.send = session.send_note
        self._states: dict[int, str] = {}

    def state_of(self, rank: int) -> str:
        return self._states.get(rank, "unused")

    def on_joined(self, rank: int) -> None:
        if not self._states:
            self.send(uses_mpi=True)
        self._states[rank] = "joined"

    def on_finalized(self, rank: int) -> None:
        self._states[rank] = "finalized"

    def on_abort(self, rank: int, code: int, message: str) -> None:
        self.abort(f"task {rank} aborted MPI{message and ': '}{message}", code % 256)

    def abort(self, problem: str, exit_code: int) -> None:
        self.send(problem=problem, exit_code=exit_code)


class MpiOffer:
    """The servers for one node's tasks."""

    def __init__(self, request: Note, session: Session, job_directory: str) -> None:
        self.state = MpiState(session)
        self._is_alone = request["settings"]["mpi"] == "alone"
        self._pmi = PmiServer(request, self.state)
        self.pmix = PmixOffer(request, self.state, job_directory)
        size = len(request["part"]["tasks"])
        starts = range(0, request["task_count"], size)
        self._is_in_even_blocks = request["layout"] == [[[n, n + size, 1]] for n in starts]

    def add_task(self, task: Task) -> None:
        if not self._is_alone:
            self._pmi.add_task(task)
        self.pmix.add_task(task)
        if not self._is_in_even_blocks:  # Intel MPI would guess the layout from Slurm's variables.
            task.environment.setdefault("I_MPI_NODEMAP_ALGORITHM", "pmi_process_mapping")
        library = task.environment.get(_INTEL_LIBRARY, "")
        if not (
            os.path.basename(library).startswith(_USABLE_LIBRARIES) and os.path.exists(library)
        ):
            task.environment.pop(_INTEL_LIBRARY, None)
            task.environment.pop("I_MPI_PMI", None)

    def watches(self) -> Iterator[Watch]:
        yield from self._pmi.watches()
        yield from self.pmix.watches()

    def on_task_ended(self, task: Task) -> None:
        self.pmix.read_messages()
        self._pmi.on_task_ended(task)

    def on_note(self, note: Note) -> None:
        """Handle a note of the exchange between nodes: see exchange.py."""
        if note.get("fenced") == FENCE:
            self._pmi.on_fenced(note["data"])
        else:
            self.pmix.pass_on(note)
