"""srun's second stage: it starts a host on each node, and follows the step to its end."""

from __future__ import annotations

import os
import select
import signal
import time

from ..relay import Relay, open_x_server, terminal_size
from ..server_connection import original_environment, print_error
from ..session import FOR_STEP, WINDOW
from ..session_client import RemoteCommand, session_name
from . import HOST_SESSION, layout, paths, usage, variables
from .exchange import Exchange
from .outcome import Outcome
from .shared_output import share_output

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..session import Note, Watch
    from ..session_client import Server
    from .reservation import Reservation

RECORD_SECONDS = 1  # The shortest time between two updates of the record.
INTERRUPT_SECONDS = 1  # A second Ctrl-C within this time ends the step.
# srun does not wait longer for the record to be stored. Its hang-up then frees the step's cores.
RELEASE_SECONDS = 600
_MAX_UNDELIVERED_FRAMES = 64  # Input is not read while a host has this many to receive.
_NEVER = float("inf")
_KEYS_FOR_HOSTS = ("caller", "variables", "has_own_cores", "has_own_gpus")  # Of a job in the plan.


class _Host(RemoteCommand):
    """The host of one of the step's places."""

    purpose = FOR_STEP

    def __init__(self, reservation: Reservation, request: Note, streams: list[int | None]) -> None:
        self.reservation = reservation
        self.place: int = request["place"]
        self.ranks: list[int] = [task["rank"] for task in request["part"]["tasks"]]
        self.usage: Note = {}
        self.on_news: Callable[[_Host, Note], None] = lambda *_: None
        stem = HOST_SESSION.format(request["number"])
        name = session_name(stem, request["caller"]["gid"])
        super().__init__(reservation.attempt, request["node"], request, streams, name)

    def end_input(self) -> None:
        """Do nothing, since the launcher passes the input on, and its end too."""

    def on_note(self, note: Note) -> None:
        super().on_note(note)
        self.on_news(self, note)

    def describe_new_keeper(self) -> str:
        return f"error: {self.node}: the process that kept the step's tasks was killed"


def launch(plan: Note, reservations: list[Reservation], server: Server) -> int:
    """Run a step that has its grants, and return srun's exit status."""
    step = plan["step"]
    places = _places(reservations)
    for reservation in reservations:
        reservation.update_record(**_new_record(step, reservation))
    outcome = Outcome(f"{reservations[0].job['number']}.{reservations[0].grant['number']}")
    try:
        if _prepare(plan, places, server):
            launcher = _Launcher(plan, places, outcome, server)
            launcher.run()
            launcher.update_records()
        else:
            outcome.fail("launch", 1)
    except OSError as error:
        print_error(f"error: cannot write to {error.filename}: {error.strerror}", "srun")
        outcome.fail("launch", 1)
    for reservation in reservations:
        reservation.update_record(**outcome.record_fields())
        deadline = time.monotonic() + RELEASE_SECONDS
        reservation.wait_until(lambda r=reservation: r.is_released, server, deadline)  # type: ignore[misc]
    _run_script(step["epilog"], plan)
    return outcome.exit_status


def _places(reservations: list[Reservation]) -> list[tuple[Reservation, Note]]:
    """Return the parts of all the jobs, with ranks and groups numbered through the whole step."""
    places = []
    ranks = groups = 0
    for reservation in reservations:
        for part in reservation.grant["parts"]:
            tasks = [
                {**task, "rank": task["rank"] + ranks, "group": task["group"] + groups}
                for task in part["tasks"]
            ]
            places.append((reservation, {**part, "tasks": tasks}))
        ranks += sum(group["tasks"] for group in reservation.job["request"]["groups"])
        groups += len(reservation.job["request"]["groups"])
    return places


def _node_of(reservation: Reservation, part: Note) -> Note:
    node: Note = reservation.job["request"]["nodes"][part["node"]]
    return node


def _new_record(step: Note, reservation: Reservation) -> Note:
    """Return the record of a step that is about to start. Its size is what it may use."""
    job, parts = reservation.job, reservation.grant["parts"]
    shares = [(part, _node_of(reservation, part)) for part in parts]
    return {
        "number": reservation.grant["number"],
        "name": step["name"],
        "nodes": layout.number_list(part["node"] for part in parts),
        "ntasks": sum(len(part["tasks"]) for part in parts),
        "ncpus": sum(len(p["cores"]) if job["has_own_cores"] else n["cores"] for p, n in shares),
        "ngpus": sum(len((p if job["has_own_gpus"] else n)["gpus"]) for p, n in shares),
        "mem_bytes": sum(p["mem_bytes"] or n["mem_bytes"] for p, n in shares),
        "time_limit_seconds": step["time_limit_seconds"],
    }


def _prepare(plan: Note, places: list[tuple[Reservation, Note]], server: Server) -> bool:
    """Run srun's own prolog and copy the program to the nodes, and return whether that worked."""
    _run_script(plan["step"]["prolog"], plan)
    if not (destination := plan["step"]["broadcast_to"]):
        return True
    import shutil

    from .. import broadcast

    name = plan["programs"][0]["command"][0]
    source = shutil.which(name, path=f"{os.environ.get('PATH', '')}:.") or name
    targets = [
        {
            "attempt": reservation.attempt,
            "node": (node := _node_of(reservation, part)["name"]),
            "caller": reservation.job["caller"],
            "path": paths.expand(destination, reservation.grant["number"], node=node),
        }
        for reservation, part in places
    ]
    return not broadcast.send(
        {"source": source, "replaces": True, "preserves": False}, targets, server
    )


def _run_script(path: str, plan: Note) -> None:
    """Run the program of --prolog or --epilog, which gets the step's command as its arguments."""
    if path:
        import subprocess

        try:
            subprocess.run([path, *plan["programs"][0]["command"]], stdin=subprocess.DEVNULL)
        except OSError as error:
            print_error(f"error: cannot run {path}: {error.strerror}", "srun")


class _Launcher(Relay):
    """Relays a running step's streams and signals, and decides when to end it."""

    def __init__(
        self, plan: Note, places: list[tuple[Reservation, Note]], outcome: Outcome, server: Server
    ) -> None:
        self._step = step = plan["step"]
        self._outcome = outcome
        self._reservations = list(dict.fromkeys(reservation for reservation, _ in places))
        ranked = [(t["rank"], place) for place, (_, p) in enumerate(places) for t in p["tasks"]]
        place_of_rank = [place for _, place in sorted(ranked)]
        self._exchange = Exchange(place_of_rank, self._send_to_place)
        self._hosts = self._make_hosts(plan, places, place_of_rank)
        reads_input = not (step["stdin"]["path"] or step["has_terminal"])
        wanted = step["stdin"]["rank"]
        self._input_hosts = [h for h in self._hosts if reads_input and wanted in (None, *h.ranks)]
        self._record_due_at = self._stop_due_at = _NEVER
        self._recorded_at = self._interrupted_at = -_NEVER
        self._is_terminating = False
        super().__init__(self._hosts, server)

    def _make_hosts(
        self, plan: Note, places: list[tuple[Reservation, Note]], place_of_rank: list[int]
    ) -> list[_Host]:
        step = plan["step"]
        names = [_node_of(*place)["name"] for place in places]
        counts = [len(part["tasks"]) for _, part in places]
        files = paths.OutputFiles(step["appends"])
        number = places[0][0].grant["number"]
        x_server = open_x_server() if step["forwards_x11"] else None
        common = {
            "programs": plan["programs"],
            "directory": plan["directory"],
            "environment": original_environment(),
            "step_variables": variables.of_step(plan, names, counts),
            "namespace": f"fairway-{os.urandom(12).hex()}",
            "task_count": len(place_of_rank),
            "mapping": layout.process_mapping(place_of_rank),
            "layout": [layout.to_ranges(task["rank"] for task in p["tasks"]) for _, p in places],
            "nodes": names,
            "x11": x_server.cookie.hex() if x_server else "",
        }
        hosts = []
        for place, (reservation, part) in enumerate(places):
            job = reservation.job
            request = {**common, "place": place, "node": names[place], "part": part}
            request.update(number=reservation.grant["number"], job=job["number"])
            request["settings"] = step | job["outputs"]
            sinks = [
                # srun alone writes a file that the tasks share.
                files.open(paths.expand(path, number)) if path and not paths.letters(path) else own
                for own, path in enumerate((each["path"] for each in job["outputs"].values()), 1)
            ]
            request["node_cores"] = _node_of(reservation, part)["cores"]
            request.update({key: job[key] for key in _KEYS_FOR_HOSTS})
            has_terminal = step["has_terminal"] and place == place_of_rank[0]
            if has_terminal:
                request["size"] = terminal_size()
            host = _Host(reservation, request, [0 if has_terminal else None, *sinks])
            host.on_news = self._on_note
            host.open_x11 = x_server.connect if x_server else None
            hosts.append(host)
        # `Relay` looks for the terminal in the first.
        self._host_of_place = list(hosts)
        return sorted(hosts, key=lambda host: "size" not in host.start_request)

    def prepare_channels(self) -> None:
        share_output([host.session.channels for host in self._hosts])

    def _send_to_place(self, place: int, note: Note) -> None:
        host = self._host_of_place[place]
        if host.status is None:
            host.session.send_note(**note)

    # Input

    def watches(self) -> Iterator[Watch]:
        yield from super().watches()
        for reservation in self._reservations:
            yield from reservation.session.watches()
        sessions = [host.session for host in self._input_hosts if host.status is None]
        # A host grants credit as its fastest task reads, and stores what the others have not read.
        if any(session.channels[0].credit > 0 for session in sessions):
            if all(session.undelivered_frames < _MAX_UNDELIVERED_FRAMES for session in sessions):
                yield 0, select.POLLIN, self._pass_input_on

    def _pass_input_on(self, _: int) -> None:
        try:
            data = os.read(0, WINDOW // 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        for host in self._input_hosts:
            if not data:
                host.session.end(0)
            elif host.status is None:
                host.session.send(0, data)
        if not data:
            self._input_hosts = []

    # Events

    def _on_note(self, host: _Host, note: Note) -> None:
        if "usage" in note:
            host.usage = note["usage"]
            self._record_due_at = self._recorded_at + RECORD_SECONDS
        elif "exits" in note:
            self._on_exits(host, note["exits"])
        elif "status" in note:
            self._exchange.on_place_ended(host.place)
        elif "stopped" in note:
            self._outcome.on_stopped(note["stopped"], note["text"])
            if note["stopped"] == "memory":  # Any other cause reaches every host by itself.
                self._terminate(signal.SIGKILL, is_quiet=True)
            self._is_terminating = True
        elif "is_killed" in note:  # In a heterogeneous job, only one component's hosts are told.
            self._terminate(signal.SIGKILL)
        elif "problem" in note:
            self._outcome.on_problem(host.node, note["problem"], note["exit_code"])
            self._terminate(signal.SIGKILL)
        elif "uses_mpi" in note:
            self._outcome.uses_mpi = True
            self._check_mpi()
        else:
            self._exchange.on_note(host.place, note)

    def _on_exits(self, host: _Host, exits: list[Note]) -> None:
        for number in (1, 2):  # What a task has printed comes before the news of its end.
            host.session.write(number)
        self._outcome.on_exits(host.node, exits)
        if self._step["wait_seconds"] and self._stop_due_at == _NEVER:
            self._stop_due_at = time.monotonic() + self._step["wait_seconds"]
        if self._step["kills_on_bad_exit"] and any(each["code"] for each in exits):
            self._terminate()
        self._check_mpi()

    def _check_mpi(self) -> None:
        """End a step whose MPI ranks would wait for ever for a task that has gone."""
        if not self._is_terminating and self._outcome.check_mpi(self._running_ranks()):
            self._terminate()

    def _running_ranks(self) -> int:
        return sum(len(host.ranks) for host in self._hosts) - len(self._outcome.ended_ranks)

    def on_done(self, remote: RemoteCommand) -> None:
        if remote.is_lost:
            self._outcome.fail("lost", remote.status or 1)
            self._terminate(signal.SIGKILL)
        for number in (1, 2):
            self._outcome.on_write_error(remote.session.channels[number].write_error)

    def on_signal(self, number: int) -> None:
        if number == signal.SIGINT and not self._step["has_terminal"]:
            self._on_interrupt()
        else:
            super().on_signal(number)

    def _on_interrupt(self) -> None:
        """Handle Ctrl-C as srun(1) describes: report, then end the step, then leave at once."""
        is_repeated = time.monotonic() - self._interrupted_at < INTERRUPT_SECONDS
        step_id = self._outcome.step_id
        if self._is_terminating:
            print_error("forcing job termination", "srun")
            raise KeyboardInterrupt
        if self._step["on_interrupt"] == "forward":
            print_error(f"sending Ctrl-C to StepId={step_id}", "srun")
            super().on_signal(signal.SIGINT)
        elif is_repeated or self._step["on_interrupt"] == "quit":
            print_error(f"sending Ctrl-C to StepId={step_id}", "srun")
            self._outcome.on_stopped("cancelled", "")
            self._terminate(signal.SIGINT, is_quiet=True)
        else:
            self._interrupted_at = time.monotonic()
            print_error("interrupt (one more within 1 sec to abort)", "srun")
            self._outcome.report_states(rank for host in self._hosts for rank in host.ranks)

    def _terminate(self, first: int = signal.SIGTERM, *, is_quiet: bool = False) -> None:
        """Send the tasks that still run a `first` signal, and later SIGKILL."""
        if self._running_ranks() and not (self._is_terminating or is_quiet):
            print_error(f"Terminating StepId={self._outcome.step_id}", "srun")
        if first == signal.SIGKILL or not self._is_terminating:
            self.send_to_all(terminate=first)
        self._is_terminating = True

    # Timers

    def run_timers(self) -> float:
        now = time.monotonic()
        if now >= self._record_due_at:
            self.update_records()
        if now >= self._stop_due_at and not self._is_terminating:
            print_error(f"First task exited {self._step['wait_seconds']}s ago", "srun")
            self._terminate(signal.SIGKILL)
        seconds = self._record_due_at - now
        if not self._is_terminating:
            seconds = min(seconds, self._stop_due_at - now)
        for reservation in self._reservations:
            reservation.keep_connected(self._server)
            if not (reservation.session.connection or reservation.is_lost):
                seconds = min(seconds, 0.1)
        return seconds

    def update_records(self) -> None:
        for reservation in self._reservations:
            hosts = [h for h in self._hosts if h.reservation is reservation and h.usage]
            by_node = {host.start_request["part"]["node"]: host.usage for host in hosts}
            reservation.update_record(**usage.combine(by_node))
        self._recorded_at = time.monotonic()
        self._record_due_at = _NEVER
