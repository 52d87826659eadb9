"""The request that a web worker's thread is serving: its turn, and whether its client waits.

A request takes one of its user's turns as soon as the user is known. A listing, which can be of any
length, exchanges that for a turn that it gives up after each chunk and whenever it writes. A
request that waits, for a turn or for a slow reader, holds no slot of the thread pool and no
database connection, and it ends with `ClientGoneError` if its client disconnects.

Outside a web worker no request is being served, and the functions here never wait.
"""

import errno
import select
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from django.db import connections

from portal.server import spare_connections, worker_pool
from portal.server.turns import POLL_SECONDS, TurnQueue
from scheduling.db.slices import ClientGoneError, check_client, watching_client

WRITE_BYTES = 1 << 16  # A Unix socket that is ready for writing takes this much without blocking.
# A listing whose reader has stopped for this long ends, if its user's next listing needs its place.
STALL_SECONDS = 30

request_turns = TurnQueue(total=5, each=2, kept_free=2)
# More would be no faster, since one thread at a time has the GIL.
listing_turns = TurnQueue(total=2, each=1)
# A listing has a place from its start to its end, which bounds the memory of one user's listings.
listing_places = TurnQueue(total=10_000, each=8)
long_waits = TurnQueue(total=300, each=200)

_current: ContextVar["ServedRequest | None"] = ContextVar("served_request", default=None)


class ServedRequest:
    """A request's socket and user, and the turns that it holds."""

    def __init__(self, client: socket.socket) -> None:
        self.client = client
        self.user = ""
        self.held: set[TurnQueue] = set()
        self.has_streamed = False

    def poll(self, events: int, seconds: float = 0) -> bool:
        """Return whether the socket has one of the events, or has failed or been closed."""
        poller = select.poll()
        poller.register(self.client, events)
        return bool(poller.poll(seconds * 1000))

    def has_gone(self) -> bool:
        # Over TCP, a peer that has closed looks like one that has only finished sending.
        return self.poll(0 if self.client.family == socket.AF_UNIX else select.POLLRDHUP)

    def take(self, turns: TurnQueue) -> None:
        if not turns.try_take(self.user):
            worker_pool.leave_slot()
            spare_connections.put_back()
            turns.take(self.user, check_client)
            spare_connections.borrow()
        self.held.add(turns)

    def give_back(self, *queues: TurnQueue) -> list[TurnQueue]:
        """Give back the turns that are held in any of these queues, and return those queues."""
        held = [turns for turns in queues if turns in self.held]
        for turns in held:
            self.held.remove(turns)
            turns.give_back(self.user)
        return held

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        """Let others have this request's slot, turn and database connection during the block."""
        worker_pool.leave_slot()
        spare_connections.put_back()
        given_back = self.give_back(request_turns, listing_turns)
        yield
        for turns in given_back:
            self.take(turns)
        spare_connections.borrow()

    def wait_for_reader(self) -> None:
        deadline = time.monotonic() + STALL_SECONDS
        while not self.poll(select.POLLOUT, POLL_SECONDS):
            is_needed = listing_places in self.held and listing_places.waiting(self.user)
            if is_needed and time.monotonic() > deadline:
                raise ClientGoneError


@contextmanager
def serving(client: socket.socket) -> Iterator[ServedRequest]:
    """Serve a request from this socket in the block."""
    request = ServedRequest(client)
    token = _current.set(request)
    spare_connections.borrow()
    try:
        with watching_client(request.has_gone):
            yield request
    finally:
        spare_connections.put_back()
        request.give_back(*request.held)
        _current.reset(token)


def take_turn(user: str) -> None:
    """Wait until this request may run. Call it once the user is known, and before any real work."""
    request = _current.get()
    if request and not request.user:
        request.user = user
        request.take(request_turns)


def begin_listing() -> None:
    """Wait until this request may go on as a listing, which must call `between_chunks`."""
    request = _current.get()
    if request and listing_places not in request.held:
        request.give_back(request_turns)
        request.take(listing_places)
        request.take(listing_turns)


def between_chunks() -> None:
    """Let other listings have a turn, and stop if the client has gone.

    The caller must not be reading from a cursor, since it may get another database connection.
    """
    request = _current.get()
    if request and listing_turns in request.held:
        with request.standing_aside():
            pass
    check_client()


def write(send: Callable[[bytes], object], data: bytes) -> None:
    """Write to the client with `send`, and stand aside while that may block.

    The caller must not be reading from a cursor. Raises `ClientGoneError` if the write fails.
    """
    if request := _current.get():
        request.has_streamed = True
    try:
        for start in range(0, len(data), WRITE_BYTES):
            piece = data[start : start + WRITE_BYTES]
            if request and (listing_turns in request.held or not request.poll(select.POLLOUT)):
                with request.standing_aside():
                    request.wait_for_reader()
                    send(piece)
            else:
                send(piece)
    except OSError:
        raise ClientGoneError from None


def as_listing(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the chunks of a streamed response, which takes its turns as a listing does.

    Whatever makes the chunks must not be reading from a cursor between them.
    """
    request = _current.get()
    if not request or long_waits in request.held:
        yield from chunks
        return
    request.has_streamed = True
    try:
        begin_listing()
        for chunk in chunks:
            with request.standing_aside():
                request.wait_for_reader()
                yield chunk
    except ClientGoneError:  # gunicorn breaks the connection for this error, and logs nothing.
        raise ConnectionResetError(errno.ECONNRESET, "the client has gone") from None


def begin_long_wait() -> bool:
    """Give up this request's slot and turn for good, before a file transfer or a wait for a node.

    Returns False, and keeps them, if too many requests have done so already.
    """
    request = _current.get()
    if request and long_waits not in request.held:
        if not long_waits.try_take(request.user):
            return False
        request.held.add(long_waits)
        request.give_back(request_turns, listing_turns)
        worker_pool.leave_slot()
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:
                connection.close()
    return True
