"""The PMIx server of one step on one node, which is libpmix driven through ctypes.

It runs in a child of the step host, with which it exchanges lines of JSON. The tasks were told of a
port before the library had one, so their connections are copied to the library's own. The constants
and signatures are those of the PMIx standard, version 4.
"""

from __future__ import annotations

import base64
import contextlib
import ctypes
import json
import os
import re
import select
import shutil
import signal
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from typing import TYPE_CHECKING, Any, NoReturn

from .layout import from_ranges
from .pmix import host_names
from .usage import descendants

if TYPE_CHECKING:
    from ..session import Note

LIBRARY = "libpmix.so.2"
HANDSHAKE_SECONDS = 60
_SUCCESS = 0
_NOT_FOUND = -46
_NOT_SUPPORTED = -47
_OPERATION_SUCCEEDED = -157  # The work is done, and no callback will follow.
_WILDCARD = 2**32 - 2  # The rank that stands for all.
_STRING, _UINT16, _UINT32, _DATA_ARRAY, _RANK = 3, 13, 14, 39, 40
# The positions of the host's functions in `pmix_server_module_t`, which has fewer than 64.
_CONNECTED, _FINALIZED, _ABORT, _FENCE, _DIRECT_MODEX = range(5)
_JOB_CONTROL = 19
_Info = Iterable[tuple[str, int, Any]]  # Each has a key, a type and a value.


class _Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", c_uint32))


class _DataArray(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("size", c_size_t), ("array", c_void_p))


_ProcessPointer = POINTER(_Process)
_Done = CFUNCTYPE(None, c_int, c_void_p)
_Release = CFUNCTYPE(None, c_void_p)
_DataReady = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, _Release, c_void_p)
_RankDataReady = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)


class _UnusableError(Exception):
    """This node cannot serve PMIx."""


def _load_library() -> ctypes.CDLL:
    """Return the node's libpmix or, if that is missing or too old, one that a task has loaded."""

    def candidates() -> Iterable[str]:
        yield LIBRARY
        for pid in descendants(os.getppid()):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/maps") as maps:
                yield from set(re.findall(r"(?m) (/.*/libpmix\.so[.\d]*)$", maps.read()))

    for path in candidates():
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(path, ctypes.RTLD_GLOBAL), "PMIx_Info_list_start"):
                library.PMIx_Info_list_start.restype = c_void_p
                return library
    raise _UnusableError("this node has no libpmix of version 4 or later")


class _Server:
    """The library's host. The library calls the `_on_` methods from a thread of its own."""

    def __init__(self, request: Note, applications: dict[int, int], directory: str, host: int):
        self._request = request
        self._applications = applications
        self._directory = directory
        self._namespace = request["namespace"].encode()
        self._host = socket.socket(fileno=host)
        self._sending = threading.Lock()
        self._starting = threading.Lock()
        self._port = 0
        # The library's callbacks that wait for data from other nodes, by fence or by rank.
        self._waiting: dict[object, deque[tuple[int, int]]] = defaultdict(deque)
        self._lent: dict[int, bytes] = {}  # Data that the library has not released yet.
        self._release = _Release(lambda key: self._lent.pop(key, None))
        self._rank_requests: dict[int, Note] = {}
        self._rank_data_ready = _RankDataReady(self._on_rank_data)

    def _send(self, **message: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._host.sendall(json.dumps(message).encode() + b"\n")

    # Starting the library

    def port(self) -> int:
        """Return the library's port, and start the library if need be. It is 0 if that failed."""
        with self._starting:
            if not self._port:
                try:
                    self._port = self._start()
                except (_UnusableError, OSError) as error:
                    advice = "Have it installed, or start the program with mpiexec"
                    self._send(problem=f"this MPI needs PMIx, but {error}. {advice}", exit_code=1)
        return self._port

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status not in (_SUCCESS, _OPERATION_SUCCEEDED):
            raise _UnusableError(f"{name} failed with status {status}")

    def _array(self, items: _Info) -> _DataArray:
        """Have the library build an array of `pmix_info_t`, whose layout is then never needed."""
        converters: dict[int, Callable[[Any], object]] = {
            _STRING: str.encode,
            _UINT16: lambda number: byref(ctypes.c_uint16(number)),
            _DATA_ARRAY: lambda nested: byref(self._array(nested)),
        }
        info_list = c_void_p(self._library.PMIx_Info_list_start())
        for key, kind, value in items:
            pointer = converters[kind](value) if kind in converters else byref(c_uint32(value))
            self._call("PMIx_Info_list_add", info_list, f"pmix.{key}".encode(), pointer, kind)
        array = _DataArray()
        self._call("PMIx_Info_list_convert", info_list, byref(array))
        return array

    def _start(self) -> int:
        self._library = _load_library()
        os.makedirs(self._directory, 0o700, exist_ok=True)
        for name in [name for name in os.environ if name.startswith("PMIX_")]:
            del os.environ[name]
        os.environ.update(PMIX_MCA_gds="hash", PMIX_MCA_psec="native")
        # The library would otherwise probe every GPU and display, and load a plugin for each.
        os.environ.update(HWLOC_COMPONENTS="-gl,-opencl,-cuda,-nvml,-rsmi,-levelzero")
        place = self._request["place"]
        settings = self._array(
            [
                ("srv.nspace", _STRING, f"{self._request['namespace']}-server"),
                ("srv.rank", _RANK, place),
                ("hname", _STRING, host_names(self._request)[place]),
                ("srvr.tmpdir", _STRING, self._directory),
                ("sys.tmpdir", _STRING, self._directory),
            ]
        )
        module = self._module()
        self._call("PMIx_server_init", module, c_void_p(settings.array), c_size_t(settings.size))
        job = self._array(self._describe_job())
        count = len(self._applications)
        described = (c_void_p(job.array), c_size_t(job.size))
        self._call("PMIx_server_register_nspace", self._namespace, count, *described, None, None)
        for rank in self._applications:
            process = byref(_Process(self._namespace, rank))
            owner = (os.geteuid(), os.getegid())
            self._call("PMIx_server_register_client", process, *owner, None, None, None)
        return self._library_port(process)

    def _library_port(self, process: object) -> int:
        """Read the port from the variables that the library would give a task."""
        variables = POINTER(c_char_p)()
        self._call("PMIx_server_setup_fork", process, byref(variables))
        position = 0
        while entry := variables[position]:
            if match := re.fullmatch(rb"PMIX_SERVER_URI\d*=.*;tcp4://127\.0\.0\.1:(\d+)", entry):
                return int(match[1])
            position += 1
        raise _UnusableError("libpmix does not listen on the loopback address")

    def _describe_job(self) -> _Info:
        request = self._request
        size, place = request["task_count"], request["place"]
        names = host_names(request)
        ranks = [from_ranges(ranges) for ranges in request["layout"]]
        rank_lists = [",".join(map(str, on_node)) for on_node in ranks]
        yield "jobid", _STRING, f"{request['job']}.{request['number']}"
        yield from ((key, _UINT32, size) for key in ("univ.size", "job.size", "max.size"))
        yield from ((key, _UINT32, len(ranks[place])) for key in ("local.size", "node.size"))
        yield "num.nodes", _UINT32, len(names)
        yield "nodeid", _UINT32, place
        yield "lpeers", _STRING, rank_lists[place]
        yield "lldr", _RANK, ranks[place][0]
        yield "tmpdir", _STRING, self._directory
        yield "nsdir", _STRING, f"{self._directory}/ranks"
        yield "nmap", _STRING, self._compressed("PMIx_generate_regex", ",".join(names))
        yield "pmap", _STRING, self._compressed("PMIx_generate_ppn", ";".join(rank_lists))
        for local_rank, (rank, application) in enumerate(self._applications.items()):
            yield (
                "pdata",
                _DATA_ARRAY,
                [
                    *((key, _RANK, rank) for key in ("rank", "grank")),
                    *((key, _UINT16, local_rank) for key in ("lrank", "nrank")),
                    ("appnum", _UINT32, application),
                    ("nodeid", _UINT32, place),
                    ("hname", _STRING, names[place]),
                ],
            )

    def _compressed(self, function: str, text: str) -> str:
        result = c_char_p()
        self._call(function, text.encode(), byref(result))
        return os.fsdecode(result.value or b"")

    def _module(self) -> ctypes.Array[c_void_p]:
        """Return the table of this host's functions. Arguments that are not used are left out."""
        pointer, count = c_void_p, c_size_t
        processes, info = (_ProcessPointer, count), (pointer, count)
        self._functions = {  # They must outlive the library's use of them.
            _CONNECTED: CFUNCTYPE(c_int, _ProcessPointer)(self._reporter("joined")),
            _FINALIZED: CFUNCTYPE(c_int, _ProcessPointer)(self._reporter("finalized")),
            _ABORT: CFUNCTYPE(c_int, _ProcessPointer, pointer, c_int, c_char_p)(self._on_abort),
            _FENCE: CFUNCTYPE(c_int, *processes, *info, pointer, count, pointer, pointer)(
                self._on_fence
            ),
            _DIRECT_MODEX: CFUNCTYPE(c_int, _ProcessPointer, *info, pointer, pointer)(
                self._on_want
            ),
            # Only with this does the library itself remove the files that ranks register with it.
            _JOB_CONTROL: CFUNCTYPE(c_int)(lambda: _NOT_SUPPORTED),
        }
        module = (c_void_p * 64)()
        for position, function in self._functions.items():
            module[position] = ctypes.cast(function, c_void_p)
        return module

    # Calls from the library

    def _reporter(self, event: str) -> Callable[[Any], int]:
        def report(process: Any) -> int:
            self._send(**{event: process[0].rank})
            return _OPERATION_SUCCEEDED

        return report

    def _on_abort(self, process: Any, _: object, code: int, message: bytes | None) -> int:
        """The rank gets no answer, since srun now ends it."""
        text = (message or b"").decode(errors="replace").removesuffix("N/A")
        self._send(aborted=process[0].rank, code=code, message=text)
        return _SUCCESS

    def _on_fence(self, processes: Any, count: int, *rest: Any) -> int:
        _info, _info_count, data, size, callback, callback_data = rest
        members = processes[:count]
        if any(process.namespace != self._namespace for process in members):
            return _NOT_SUPPORTED
        ranks = sorted({process.rank for process in members})
        ranks = [] if _WILDCARD in ranks else ranks
        key = f"pmix{ranks}"
        self._waiting[key].append((callback, callback_data))
        self._send(fence=key, ranks=ranks, data=_encode(data, size))
        return _SUCCESS

    def _on_want(self, process: Any, _info: object, _count: int, callback: int, data: int) -> int:
        """Ask another node for a rank's data, which a fence did not bring."""
        rank = process[0].rank
        if process[0].namespace != self._namespace or rank >= self._request["task_count"]:
            return _NOT_FOUND
        self._waiting[rank].append((callback, data))
        self._send(wants=rank)
        return _SUCCESS

    def _on_rank_data(self, status: int, data: int, size: int, key: int) -> None:
        note = self._rank_requests.pop(key)
        encoded = _encode(data, size) if status == _SUCCESS else None
        self._send(has=note["wants"], asker=note["asker"], data=encoded)

    # Notes from srun

    def serve_notes(self) -> None:
        """Serve until the step host closes its socket, and then stop the library."""
        for line in self._host.makefile("rb"):
            note = json.loads(line)
            if "fenced" in note:
                self._deliver(note["fenced"], b"".join(map(base64.b64decode, note["data"])))
            elif "has" in note:
                self._deliver(note["has"], note["data"] and base64.b64decode(note["data"]))
            elif self.port():
                self._rank_requests[id(note)] = note
                process = byref(_Process(self._namespace, note["wants"]))
                ready = (self._rank_data_ready, c_void_p(id(note)))
                self._library.PMIx_server_dmodex_request(process, *ready)
        self.stop()

    def stop(self) -> None:
        if self._port:
            self._library.PMIx_server_finalize()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _deliver(self, key: object, data: bytes | None) -> None:
        callback, callback_data = self._waiting[key].popleft()
        status, data = (_NOT_FOUND, b"") if data is None else (_SUCCESS, data)
        self._lent[id(data)] = data
        _DataReady(callback)(status, data, len(data), callback_data, self._release, id(data))

    # The tasks' connections

    def accept(self, listener: socket.socket) -> None:
        while True:
            _in_thread(self.join, listener.accept()[0])

    def join(self, task: socket.socket) -> None:
        """Copy a connection to the library. Any user can connect, but only a task has the name."""
        with task, contextlib.suppress(OSError):
            task.settimeout(HANDSHAKE_SECONDS)
            if self._namespace not in task.recv(4096, socket.MSG_PEEK):
                return
            task.settimeout(None)
            if not (port := self.port()):
                return self._on_unserved()
            library = socket.create_connection(("127.0.0.1", port))
            _in_thread(_copy, library, task)
            _copy(task, library)

    def _on_unserved(self) -> None:
        threading.Event().wait()  # If it were refused, the task might run alone.


class _LoneServer(_Server):
    """The server of one program in a step of one task: see mpi.py. It tells srun nothing.

    The library cannot serve a rank twice at once, or again after a crash, so each program has one.
    """

    def _send(self, **message: Any) -> None:
        if "fence" in message:
            self._deliver(message["fence"], base64.b64decode(message["data"]))

    def _on_abort(self, process: Any, _: object, code: int, message: bytes | None) -> int:
        return _OPERATION_SUCCEEDED

    def _on_unserved(self) -> None:
        """The program may run alone."""


def _encode(address: int | None, size: int) -> str:
    return base64.b64encode(ctypes.string_at(address, size) if address else b"").decode()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def serve(
    request: Note, applications: dict[int, int], directory: str, listener: int, host: int
) -> NoReturn:
    """Serve the tasks, whose ranks are the keys of `applications`, until the host has gone."""
    # A copy of a task's pipe or of srun's connection would keep it open.
    os.dup2(2, 1)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, listener, host}:
        with contextlib.suppress(OSError):
            os.dup2(2, descriptor)
    if request["settings"]["mpi"] == "alone":
        _serve_each_alone(request, applications, directory, socket.socket(fileno=listener), host)
    else:
        server = _Server(request, applications, directory, host)
        _in_thread(server.accept, socket.socket(fileno=listener))
        server.serve_notes()
    os._exit(0)


def _serve_each_alone(
    request: Note, applications: dict[int, int], directory: str, listener: socket.socket, host: int
) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while host not in select.select([listener.fileno(), host], [], [])[0]:
        with listener.accept()[0] as task:
            if os.fork() == 0:
                try:
                    server = _LoneServer(request, applications, f"{directory}.{os.getpid()}", host)
                    server.join(task)
                    server.stop()
                finally:
                    os._exit(0)
