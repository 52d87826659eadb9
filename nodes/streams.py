"""Reading users' files through a node, on channels that never pass through the loop."""

import json
import threading
from collections import defaultdict
from typing import NamedTuple

from nodes import transport
from nodes.agent.protocol import encode
from nodes.transport import Connection, NodeError, Target

CHANNELS_PER_NODE = 8  # sshd allows a connection ten sessions by default.

_connections: dict[Target, Connection] = {}
_connecting: defaultdict[Target, threading.Lock] = defaultdict(threading.Lock)
_channels: defaultdict[Target, threading.Semaphore] = defaultdict(
    lambda: threading.Semaphore(CHANNELS_PER_NODE)
)


class Excerpt(NamedTuple):
    data: bytes
    offset: int
    size: int


def read_file(
    target: Target, account: str, path: str, offset: int, limit: int, *, allow_system: bool
) -> Excerpt:
    """Up to `limit` bytes from `offset` (from the end if negative), read as `account`."""
    request = {"account": account, "allow_system_account": allow_system, "path": path}
    line = encode({**request, "offset": offset, "limit": limit})
    reused = target in _connections
    try:
        try:
            answer = _ask(target, line)
        except transport.FAILURES:
            if not reused:
                raise
            answer = _ask(target, line)  # The kept connection had died unnoticed.
    except transport.FAILURES as error:
        raise NodeError(f"the node does not answer ({error})") from error
    first_line, _, data = answer.partition(b"\n")
    header = json.loads(first_line)
    if "error" in header:
        raise NodeError(header["error"])
    return Excerpt(data, header["offset"], header["size"])


def _ask(target: Target, request: bytes) -> bytes:
    with _connecting[target]:
        if target not in _connections:
            _connections[target] = transport.connect(target)
        connection = _connections[target]
    try:
        with _channels[target]:
            stream = connection.run_agent("read")
            try:
                stream.sendall(request)
                if not (answer := transport.read_all(stream)):
                    raise NodeError(stream.complaint() or "no answer")
                return answer
            finally:
                stream.close()
    except transport.FAILURES:
        if _connections.pop(target, None) is connection:
            connection.close()
        raise
