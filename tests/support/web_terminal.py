"""A client of the portal's terminal: a WebSocket that carries a session's frames."""

import json
import os

from websockets.sync.client import connect

from portal.client.session import COUNT, DATA, HEADER, HELLO, NOTE, RECEIVED, WRITTEN


class WebTerminal:
    """A client in place of the browser. `shown` is the output so far."""

    def __init__(self, url, headers, request):
        address = url.replace("http", "ws", 1)
        self.socket = connect(
            address, additional_headers=headers, proxy=None, legacy=True, max_queue=None
        )
        self.shown, self.notes = b"", []
        self._incoming, self._received = b"", 0
        self._send(HELLO, 0, COUNT.pack(0) + os.urandom(8))
        self.send_note(start={**request, "size": [24, 80]})

    def _send(self, kind, channel, data):
        self.socket.send(HEADER.pack(kind, channel, len(data)) + data)

    def send_note(self, **note):
        self._send(NOTE, 0, json.dumps(note).encode())

    def type(self, text):
        self._send(DATA, 0, text.encode())

    def receive(self, seconds=60, acknowledge=True):
        """Receive one message, or raise TimeoutError."""
        self._incoming += self.socket.recv(seconds)
        while len(self._incoming) >= HEADER.size:
            kind, _, length = HEADER.unpack_from(self._incoming)
            if len(self._incoming) < (end := HEADER.size + length):
                break
            data, self._incoming = self._incoming[HEADER.size : end], self._incoming[end:]
            self._received += kind not in (HELLO, RECEIVED)
            self.notes += [json.loads(data)] if kind == NOTE else []
            if kind == DATA:
                self.shown += data
                if acknowledge:
                    self.acknowledge(length)
        self._send(RECEIVED, 0, COUNT.pack(self._received))

    def acknowledge(self, count):
        self._send(WRITTEN, 1, COUNT.pack(count))

    def expect(self, text):
        """Wait for the text, and return the output before it."""
        while text.encode() not in self.shown:
            self.receive()
        before, _, self.shown = self.shown.partition(text.encode())
        return before.decode(errors="replace")
