"""srun's first stage: waiting until the step manager has room for the step.

Hundreds of sruns may wait in one job, so the code of the later stages is loaded only afterwards.
"""

from __future__ import annotations

import os
import time

from ..server_connection import print_error
from ..session import FOR_MANAGER, Session, poll_once
from ..session_client import SessionClient, session_name
from . import MANAGER_SESSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..session import Note
    from ..session_client import Server

_RETRY_SECONDS = 0.02
_NEVER = float("inf")


class Reservation(SessionClient):
    """srun's connection to the step manager of one job. `job` is that job's entry in the plan."""

    purpose = FOR_MANAGER

    def __init__(self, job: Note) -> None:
        name = session_name(MANAGER_SESSION, job["caller"]["gid"])
        super().__init__(job["attempt"], job["request"]["nodes"][0]["name"], name)
        self.job = job
        self.grant: Note = {}
        self.record: Note = {}
        self.is_waiting = self.is_released = False
        self._token = os.urandom(8).hex()

    def on_note(self, note: Note) -> None:
        self.grant = note.get("grant", self.grant)
        self.is_waiting |= "is_waiting" in note
        self.is_released |= "is_released" in note

    def keep_connected(self, server: Server) -> None:
        if not self.session.connection:  # The next one may reach a new manager.
            self.session = Session(self.on_note)
            state = {"request": self.job["request"], "grant": self.grant, "record": self.record}
            self.session.send_note(token=self._token, **state)
        super().keep_connected(server)

    def update_record(self, **fields: object) -> None:
        """Change the step's record. A `cause` ends the step, and frees what it holds."""
        self.record.update(fields)
        self.session.send_note(record=self.record)

    def wait_until(self, is_done: Callable[[], object], server: Server, deadline: float) -> None:
        """Serve the connection until `is_done`, the job has ended, or the monotonic `deadline`."""
        while not (is_done() or self.is_lost) and (left := deadline - time.monotonic()) > 0:
            self.keep_connected(server)
            seconds = min(left, 60 if self.session.connection else _RETRY_SECONDS)
            poll_once(self.session.watches(), seconds)


def run_step(plan: Note, server: Server) -> int:
    """Reserve room in each of the plan's jobs, run the step, and return srun's exit status.

    The first component of a heterogeneous job numbers the steps of all. It is the `numberer`
    of a step that does not run in it.
    """
    reservations = [Reservation(job) for job in plan["jobs"]]
    numberers = [Reservation(plan["numberer"])] if "numberer" in plan else []
    for reservation in (*numberers, *reservations):
        if not _reserve(reservation, plan["step"], server):
            return 1
        for later in reservations:
            if not later.grant:
                later.job["request"]["number"] = reservation.grant["number"]
    for numberer in numberers:
        numberer.session.disconnect()
    from .launcher import launch

    return launch(plan, reservations, server)


def _reserve(reservation: Reservation, step: Note, server: Server) -> bool:
    job = reservation.job["number"]
    reservation.wait_until(lambda: reservation.grant or reservation.is_waiting, server, _NEVER)
    if reservation.is_waiting:
        patience = _NEVER if step["immediate_seconds"] is None else step["immediate_seconds"]
        is_told = patience and not step["is_quiet"]
        if is_told:
            busy = "temporarily disabled, retrying (Requested nodes are busy)"
            print_error(f"Job {job} step creation {busy}", "srun")
        reservation.wait_until(lambda: reservation.grant, server, time.monotonic() + patience)
        if reservation.grant and is_told:
            print_error(f"Step created for job {job}", "srun")
    if not reservation.grant:
        problem = "Requested nodes are busy"
        if reservation.is_lost:
            problem = "Job/step already completing or completed"
        print_error(f"error: Unable to create step for job {job}: {problem}", "srun")
    return bool(reservation.grant)
