"""The daemon's links: taking them over, reading and writing them, and dropping silent ones."""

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
    """The controller's end of a session: descriptors that the link process handed over."""

    def __init__(self, holder: socket.socket, reading: int, writing: int) -> None:
        self.holder, self.reading, self.writing = holder, reading, writing
        self.reader = LineReader()
        self.unsent = bytearray()
        self.flush_at = 0.0
        self.heard_at = time.monotonic()
        os.set_blocking(reading, False)
        os.set_blocking(writing, False)

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            del self.unsent[: os.write(self.writing, self.unsent)]

    def close(self) -> None:
        os.close(self.reading)
        os.close(self.writing)
        self.holder.close()


class ControllerConnections(abc.ABC):
    def __init__(self, listener: socket.socket, build: str) -> None:
        self.listener, self.build = listener, build
        self.links: list[Link] = []
        self.leader: Link | None = None
        self.poll = select.poll()
        self.handlers: dict[int, Callable[[], None]] = {}
        self.replaced = False

    @abc.abstractmethod
    def _objection(self, hello: Message) -> str:
        """Why this link may not lead, or nothing."""

    @abc.abstractmethod
    def _is_anothers(self, hello: Message) -> bool:
        """Whether a leader of the same site has the node's attempts in hand."""

    @abc.abstractmethod
    def _welcome(self, link: Link, hello: Message) -> None:
        """Make it the leader."""

    @abc.abstractmethod
    def _obey(self, message: Message) -> None:
        """A message of the leader's."""

    def _watch(self, descriptor: int, events: int, handler: Callable[[], None]) -> None:
        self.poll.register(descriptor, events)
        self.handlers[descriptor] = handler

    def _unwatch(self, descriptor: int) -> None:
        self.poll.unregister(descriptor)
        del self.handlers[descriptor]

    def _accept(self) -> None:
        holder, _ = self.listener.accept()
        holder.settimeout(5)
        try:
            build, descriptors, _, _ = socket.recv_fds(holder, 4096, 2)
            reading, writing = descriptors
        except (OSError, ValueError):
            holder.close()
            return
        link = Link(holder, reading, writing)
        if build.decode() != self.build:  # The link starts a daemon of its own build.
            self.replaced = True
            return
        with contextlib.suppress(OSError):
            holder.sendall(b"ok")
        self.links.append(link)
        self._watch(reading, select.POLLIN, lambda: self._read_link(link))

    def _tend(self, link: Link) -> None:
        try:
            if link.unsent and time.monotonic() >= link.flush_at:
                link.flush()
        except OSError:
            self._drop(link)
        else:
            if time.monotonic() - link.heard_at > SILENCE_SECONDS:
                self._drop(link)

    def _drop(self, link: Link) -> None:
        self._unwatch(link.reading)
        self.links.remove(link)
        link.close()
        if link is self.leader:
            self.leader = None

    def _read_link(self, link: Link) -> None:
        try:
            data = os.read(link.reading, 65536)
            messages = link.reader.feed(data)
        except BlockingIOError:
            return
        except (OSError, ValueError):
            data = b""
        if not data:
            self._drop(link)
            return
        link.heard_at = time.monotonic()
        for message in messages:
            if link is self.leader:
                self._obey(message)
            elif problem := self._objection(message):
                refusal = {"message": problem, "is_led": self._is_anothers(message)}
                link.unsent += encode({"type": "refused", **refusal})
                return
            else:
                self._welcome(link, message)

    def _send(self, message: Message) -> None:
        if link := self.leader:
            # A short job's start goes with its end, so sshd and the controller wake once for both.
            can_wait = message["type"] == "started" and not link.unsent
            link.flush_at = time.monotonic() + FLUSH_SECONDS * can_wait
            link.unsent += encode(message)
