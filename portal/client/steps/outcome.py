"""How a step ended: what srun says of its tasks, its exit status, and the cause in its record."""

from __future__ import annotations

import errno
import signal

from ..server_connection import print_error, write
from .layout import name_tasks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..session import Note


def _say(message: str) -> None:
    try:  # noqa: SIM105  (The step must go on if its error stream has been closed.)
        print_error(message, "srun")
    except OSError:
        pass


def _severity(code: int) -> tuple[bool, int]:
    """Order a task's exit code, or minus its signal. As in Slurm, any signal is the worse."""
    return code < 0, abs(code)


class Outcome:
    """The ends of a step's tasks so far."""

    def __init__(self, step_id: str) -> None:
        self.step_id = step_id
        self.ended_ranks: set[int] = set()
        self.uses_mpi = False
        self._cause = ""
        self._worst_code = 0
        self._is_final = False  # The cause of the end is known, so later exits only follow from it.
        self._left_mpi: Note | None = None  # The first exit that MPI's ranks cannot do without.

    @property
    def exit_status(self) -> int:
        """The status of the task that ended worst, unless something else ended the step."""
        return self._worst_code if self._worst_code >= 0 else 128 - self._worst_code

    def record_fields(self) -> Note:
        code = self._worst_code
        cause = self._cause or ("exit" if code >= 0 else "signal")
        return {"cause": cause, "exit_code": max(code, 0), "signal": max(-code, 0)}

    def fail(self, cause: str, code: int) -> None:
        """End the step with this cause and exit code, unless another has ended it."""
        if not self._is_final:
            self._cause, self._worst_code, self._is_final = self._cause or cause, code, True

    def on_exits(self, node: str, exits: list[Note]) -> None:
        ranks_by_text: dict[str, list[int]] = {}
        for each in exits:
            code = each["code"]
            self.ended_ranks.add(each["rank"])
            if not self._is_final:
                self._worst_code = max(self._worst_code, code, key=_severity)
            if each["mpi"] == "unused" or (code and each["mpi"] == "joined"):
                self._left_mpi = self._left_mpi or each
            if code:
                text = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
                is_memory = self._cause == "memory" and code == -signal.SIGKILL
                text = "Out Of Memory" if is_memory else str(text)
                ranks_by_text.setdefault(text, []).append(each["rank"])
        for text, ranks in ranks_by_text.items():
            _say(f"error: {node}: {name_tasks(ranks)}: {text}")

    def check_mpi(self, running_ranks: int) -> bool:
        """Return whether a task has gone that MPI's other ranks would wait for, and say so."""
        if not (self.uses_mpi and self._left_mpi and running_ranks):
            return False
        rank, code = self._left_mpi["rank"], self._left_mpi["code"]
        if self._left_mpi["mpi"] == "unused":
            _say(f"error: task {rank} ended without joining the MPI program of the other tasks")
        self.fail("", code or 1)
        return True

    def on_stopped(self, cause: str, text: str) -> None:
        """Handle the news that a host is ending its tasks. `text` is what Slurm would print."""
        if not self._cause:
            self._cause = cause
            if text:
                write(2, f"{text}\n".encode())
            if cause == "memory":
                self.fail(cause, 1)

    def on_problem(self, node: str, problem: str, exit_code: int) -> None:
        if not self._is_final:
            _say(f"error: {node}: {problem}")
        self.fail("", exit_code)

    def on_write_error(self, error: OSError | None) -> None:
        """Fail a step whose output was lost. A reader that has only stopped reading is no fault."""
        if error and error.errno != errno.EPIPE:
            _say(f"error: cannot write the step's output: {error.strerror}")
            only_follows = self.exit_status in (0, 128 + signal.SIGPIPE)
            self.fail("", 1 if only_follows else self._worst_code)

    def report_states(self, ranks: Iterable[int]) -> None:
        running = set(ranks) - self.ended_ranks
        for state, members in (("running", running), ("exited", self.ended_ranks)):
            if members:
                _say(f"StepId={self.step_id} {name_tasks(list(members))}: {state}")
