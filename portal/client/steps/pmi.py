"""The server of PMI-1 and PMI-2, by which MPICH, Intel MPI and their kin find their other ranks.

Each task has a socket, whose number is in PMI_FD. It speaks PMI-1's lines of `key=value` words,
unless its first line asks for PMI-2, whose messages have a length and `key=value;` fields.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..session import Note, Watch
    from .mpi import MpiState
    from .task import Task

FENCE = "pmi"
# Scripts use the descriptors up to 9, and bash takes the first free ones from 10.
DESCRIPTOR = 29
MAX_MESSAGE_BYTES = 1 << 20
_LENGTH_BYTES = 6  # PMI-2 writes a message's length in decimal, padded with blanks.
_MAPPING = "PMI_process_mapping"
_MAXES = {"kvsname_max": 256, "keylen_max": 64, "vallen_max": 1024}
_UNSUPPORTED = "srun_offers_neither_spawning_nor_names"
_PMI1_REFUSALS = {
    "publish_name": "publish_result",
    "unpublish_name": "unpublish_result",
    "lookup_name": "lookup_result",
}


class _Client:
    """One task's connection."""

    def __init__(self, task: Task, socket: int) -> None:
        self.task = task
        self.socket = socket
        self.is_pmi2 = False
        self.received = bytearray()
        self.unsent = bytearray()

    def next_request(self) -> dict[str, str] | None:
        """Take the next whole request from what has been received. Raises ValueError."""
        received = self.received
        if self.is_pmi2:
            if len(received) < _LENGTH_BYTES:
                return None
            end = _LENGTH_BYTES + int(received[:_LENGTH_BYTES])
            if len(received) < end:
                return None
            text = received[_LENGTH_BYTES:end].decode("latin-1").replace(";;", "\0")
            fields = [field.replace("\0", ";") for field in text.split(";")]
        else:
            last = b"endcmd\n" if received.startswith(b"mcmd=") else b"\n"
            if last not in received:
                return None
            end = received.index(last) + len(last)
            words, has_value, value = received[: end - 1].decode("latin-1").partition(" value=")
            fields = words.split() + ([f"value={value}"] if has_value else [])
        del received[:end]
        return {key: value for key, _, value in (field.partition("=") for field in fields)}

    def reply(self, command: str, fields: dict[str, object]) -> None:
        items = {"cmd": command, **fields}.items()
        if self.is_pmi2:
            text = "".join(f"{key}={str(value).replace(';', ';;')};" for key, value in items)
            text = f"{len(text):<{_LENGTH_BYTES}}{text}"
        else:
            text = " ".join(f"{key}={value}" for key, value in items) + "\n"
        self.unsent += text.encode("latin-1")

    def respond(self, request: dict[str, str], **fields: object) -> None:
        """Answer a request of PMI-2. A threaded client knows its answer by `thrid`."""
        thread = {"thrid": request["thrid"]} if "thrid" in request else {}
        named = {key.replace("_", "-"): value for key, value in fields.items()}
        self.reply(f"{request.get('cmd')}-response", {**thread, "rc": 0, **named})


class PmiServer:
    """Serves the tasks on one node. What they put is visible on other nodes after a fence."""

    def __init__(self, request: Note, mpi: MpiState) -> None:
        self._request = request
        self._mpi = mpi
        self._clients: list[_Client] = []
        self._values: dict[str, str] = {_MAPPING: request["mapping"]} if request["mapping"] else {}
        self._new_values: dict[str, str] = {}
        self._in_fence: dict[_Client, dict[str, str]] = {}
        self._has_sent_fence = False
        self._node_values: dict[str, str] = {}
        self._node_waiters: list[tuple[_Client, dict[str, str]]] = []

    def add_task(self, task: Task) -> None:
        """Give a task its socket and variables."""
        ours, task.pmi_socket = (end.detach() for end in _socket.socketpair())
        os.set_blocking(ours, False)
        self._clients.append(_Client(task, ours))
        task.environment.update(
            PMI_FD=str(DESCRIPTOR),
            PMI_RANK=str(task.rank),
            PMI_SIZE=str(self._request["task_count"]),
            PMI_JOBID=f"{self._request['job']}.{self._request['number']}",
        )

    def watches(self) -> Iterator[Watch]:
        for client in self._clients:
            events = select.POLLOUT if client.unsent else select.POLLIN
            yield client.socket, events, lambda _, c=client: self._serve(c)  # type: ignore[misc]

    def on_task_ended(self, task: Task) -> None:
        """Take the task's last requests, and stop waiting for it in fences."""
        for client in [client for client in self._clients if client.task is task]:
            self._serve(client)
            self._drop(client)

    def on_fenced(self, data: list[dict[str, str]]) -> None:
        for values in data:
            self._values.update(values)
        for client, request in self._in_fence.items():
            if client.is_pmi2:
                client.respond(request)
            else:
                client.reply("barrier_out", {})
        self._in_fence.clear()
        self._has_sent_fence = False

    def _serve(self, client: _Client) -> None:
        try:
            if not client.unsent:
                if not (data := os.read(client.socket, 1 << 16)):
                    raise ConnectionResetError
                client.received += data
            while (request := client.next_request()) is not None:
                (self._handle_pmi2 if client.is_pmi2 else self._handle_pmi1)(client, request)
            if len(client.received) > MAX_MESSAGE_BYTES:
                raise ValueError
            del client.unsent[: os.write(client.socket, client.unsent) if client.unsent else 0]
        except BlockingIOError:
            pass
        except OSError:
            self._drop(client)
        except (KeyError, ValueError):
            self._mpi.abort(f"task {client.task.rank} sent something that is not PMI", 1)
            self._drop(client)

    def _drop(self, client: _Client) -> None:
        if client in self._clients:
            self._clients.remove(client)
            with contextlib.suppress(OSError):
                os.close(client.socket)
            self._check_fence()

    def _put(self, key: str, value: str) -> None:
        self._values[key] = self._new_values[key] = value

    def _enter_fence(self, client: _Client, request: dict[str, str]) -> None:
        self._in_fence[client] = request
        self._check_fence()

    def _check_fence(self) -> None:
        if self._in_fence and not self._has_sent_fence:
            if all(client in self._in_fence for client in self._clients):
                self._mpi.send(fence=FENCE, ranks=None, data=self._new_values)
                self._new_values = {}
                self._has_sent_fence = True

    def _handle_pmi1(self, client: _Client, request: dict[str, str]) -> None:
        command, task = request.get("cmd"), client.task
        if command == "init":
            is_pmi2 = request.get("pmi_version") == "2"
            version = {"pmi_version": 2 if is_pmi2 else 1, "pmi_subversion": 0 if is_pmi2 else 1}
            client.reply("response_to_init", {**version, "rc": 0})
            client.is_pmi2 = is_pmi2
            self._mpi.on_joined(task.rank)
        elif command == "get_maxes":
            client.reply("maxes", {**_MAXES})
        elif command == "get_appnum":
            client.reply("appnum", {"appnum": task.application})
        elif command == "get_my_kvsname":
            client.reply("my_kvsname", {"kvsname": self._request["namespace"]})
        elif command == "get_universe_size":
            client.reply("universe_size", {"size": self._request["task_count"]})
        elif command == "put":
            self._put(request["key"], request["value"])
            client.reply("put_result", {"rc": 0, "msg": "success"})
        elif command == "get":
            value = self._values.get(request["key"])
            failure = {"rc": -1, "msg": "key_not_found", "value": "unknown"}
            success = {"rc": 0, "msg": "success", "value": value}
            client.reply("get_result", failure if value is None else success)
        elif command == "barrier_in":
            self._enter_fence(client, request)
        elif command == "finalize":
            self._mpi.on_finalized(task.rank)
            client.reply("finalize_ack", {})
        elif command == "abort":
            self._mpi.on_abort(task.rank, int(request.get("exitcode", 1)), "")
        elif "mcmd" not in request:
            client.reply(_PMI1_REFUSALS[request["cmd"]], {"rc": 1, "msg": _UNSUPPORTED})
        elif request.get("spawnssofar") == request.get("totspawns"):
            client.reply("spawn_result", {"rc": 1, "msg": _UNSUPPORTED})

    def _handle_pmi2(self, client: _Client, request: dict[str, str]) -> None:
        command, task = request.get("cmd"), client.task
        if command == "fullinit":
            world = {"rank": task.rank, "size": self._request["task_count"]}
            flags = {"debugged": "FALSE", "pmiverbose": "FALSE"}
            client.respond(
                request, pmi_version=2, pmi_subversion=0, **world, appnum=task.application, **flags
            )
        elif command == "job-getid":
            client.respond(request, jobid=self._request["namespace"])
        elif command == "kvs-put":
            self._put(request["key"], request["value"])
            client.respond(request)
        elif command == "kvs-fence":
            self._enter_fence(client, request)
        elif command == "kvs-get":
            _respond_with(client, request, self._values.get(request["key"]))
        elif command == "info-getjobattr":
            size = str(self._request["task_count"])
            known = {_MAPPING: self._request["mapping"], "universeSize": size}
            _respond_with(client, request, known.get(request["key"]) or None)
        elif command == "info-putnodeattr":
            self._node_values[request["key"]] = request["value"]
            client.respond(request)
            self._answer_node_waiters()
        elif command == "info-getnodeattr":
            self._node_waiters.append((client, request))
            self._answer_node_waiters()
        elif command == "finalize":
            self._mpi.on_finalized(task.rank)
            client.respond(request)
            client.is_pmi2 = False  # The task's next program begins anew.
        elif command == "abort":
            self._mpi.on_abort(task.rank, 1, request.get("msg", ""))
        else:
            client.respond(request, rc=1, errmsg=_UNSUPPORTED)

    def _answer_node_waiters(self) -> None:
        waiters, self._node_waiters = self._node_waiters, []
        for client, request in waiters:
            value = self._node_values.get(request["key"])
            if value is None and request.get("wait", "").upper() == "TRUE":
                self._node_waiters.append((client, request))
            else:
                _respond_with(client, request, value)


def _respond_with(client: _Client, request: dict[str, str], value: str | None) -> None:
    if value is None:
        client.respond(request, found="FALSE")
    else:
        client.respond(request, found="TRUE", value=value)
