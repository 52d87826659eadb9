"""The daemon's connections to controllers: accepting, reading, writing and timing out links.

Several links can be open at once. The last one whose `hello` was accepted is the leader's, and only
its messages are acted on.
"""

from __future__ import annotations

import abc
import contextlib
import os
import select
import socket
import time
from collections.abc import Callable

from ..protocol import SILENCE_SECONDS, LineReader, Message, encode

FLUSH_SECONDS = 0.01


class Link:
    """One connection to a controller: the stdin and stdout that a link process handed over.

    The link process, and with it the SSH session, lasts until `process_socket` is closed.
    """

    def __init__(self, process_socket: socket.socket, read_fd: int, write_fd: int) -> None:
        self.process_socket = process_socket
        self.read_fd = read_fd
        self.write_fd = write_fd
        self.reader = LineReader()
        self.unsent = bytearray()
        self.flush_at = 0.0
        self.received_at = time.monotonic()
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)

    def flush(self) -> None:
        """Write as much of the unsent data as fits without blocking."""
        with contextlib.suppress(BlockingIOError):
            del self.unsent[: os.write(self.write_fd, self.unsent)]

    def close(self) -> None:
        os.close(self.read_fd)
        os.close(self.write_fd)
        self.process_socket.close()


class ControllerConnections(abc.ABC):
    """The part of the daemon that manages links and the table of polled descriptors."""

    def __init__(self, listener: socket.socket, build: str) -> None:
        self.listener = listener
        self.build = build
        self.links: list[Link] = []
        self.leader: Link | None = None
        self.poll = select.poll()
        self.handlers: dict[int, Callable[[], None]] = {}
        self.replaced = False  # A link of another build has connected, so this daemon must exit.

    @abc.abstractmethod
    def _refusal_reason(self, hello: Message) -> str:
        """Return why the link that sent this `hello` may not lead, or ""."""

    @abc.abstractmethod
    def _has_other_leader(self, hello: Message) -> bool:
        """Return whether another leader of the same site is linked to this node."""

    @abc.abstractmethod
    def _welcome(self, link: Link, hello: Message) -> None:
        """Make this link the leader's, and send it the node's state."""

    @abc.abstractmethod
    def _handle_message(self, message: Message) -> None:
        """Act on a message from the leader."""

    def _watch(self, descriptor: int, events: int, handler: Callable[[], None]) -> None:
        self.poll.register(descriptor, events)
        self.handlers[descriptor] = handler

    def _unwatch(self, descriptor: int) -> None:
        self.poll.unregister(descriptor)
        del self.handlers[descriptor]

    def _accept(self) -> None:
        process_socket, _ = self.listener.accept()
        process_socket.settimeout(5)
        try:
            build, descriptors, _, _ = socket.recv_fds(process_socket, 4096, 2)
            read_fd, write_fd = descriptors
        except (OSError, ValueError):
            process_socket.close()
            return
        link = Link(process_socket, read_fd, write_fd)
        if build.decode() != self.build:  # The link process will start a daemon of its build.
            self.replaced = True
            return
        with contextlib.suppress(OSError):
            process_socket.sendall(b"ok")
        self.links.append(link)
        self._watch(read_fd, select.POLLIN, lambda: self._read_link(link))

    def _service_link(self, link: Link) -> None:
        """Flush a link if that is due, and drop the link if it has failed or timed out."""
        try:
            if link.unsent and time.monotonic() >= link.flush_at:
                link.flush()
        except OSError:
            self._drop(link)
        else:
            if time.monotonic() - link.received_at > SILENCE_SECONDS:
                self._drop(link)

    def _drop(self, link: Link) -> None:
        self._unwatch(link.read_fd)
        self.links.remove(link)
        link.close()
        if link is self.leader:
            self.leader = None

    def _read_link(self, link: Link) -> None:
        try:
            data = os.read(link.read_fd, 65536)
            messages = link.reader.feed(data)
        except BlockingIOError:
            return
        except (OSError, ValueError):
            data = b""
        if not data:
            self._drop(link)
            return
        link.received_at = time.monotonic()
        for message in messages:
            if link is self.leader:
                self._handle_message(message)
            elif problem := self._refusal_reason(message):
                is_led = self._has_other_leader(message)
                link.unsent += encode({"type": "refused", "message": problem, "is_led": is_led})
                return
            else:
                self._welcome(link, message)

    def _send(self, message: Message) -> None:
        """Queue a message for the leader. It is dropped if no leader is linked."""
        if link := self.leader:
            link.flush_at = time.monotonic()
            if message["type"] == "started" and not link.unsent:
                # Delayed, so that a short job's start and end wake sshd and the controller once.
                link.flush_at += FLUSH_SECONDS
            link.unsent += encode(message)
