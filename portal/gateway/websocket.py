"""A browser's WebSocket as a stream endpoint. Its binary messages form one stream of bytes."""

import asyncio
from contextlib import suppress

from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol

from nodes.agent.tunnel.multiplexer import CHUNK_BYTES

QUIET_SECONDS = 20  # After one such silence the browser is pinged, and after two it is given up.
# The rate is limited, so that a terminal that runs `yes` does not occupy the whole gateway.
MAX_BYTES_PER_SECOND = 2 << 20


class WebSocket:
    """The server's end of a WebSocket whose handshake is complete.

    However the browser leaves, `read` reports a broken connection and never a hang-up. So the
    session host waits for the browser to return, as after a reload.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._protocol = ServerProtocol(state=State.OPEN, max_size=1 << 20)

    async def read(self) -> bytes:
        while self._protocol.state is State.OPEN:
            if not (data := await self._receive()):
                break
            self._protocol.receive_data(data)
            self._flush()
            frames = [
                event for event in self._protocol.events_received() if isinstance(event, Frame)
            ]
            if any(frame.opcode is Opcode.TEXT for frame in frames):
                self._close(CloseCode.UNSUPPORTED_DATA)
                continue
            binary = (Opcode.BINARY, Opcode.CONT)
            if data := b"".join(frame.data for frame in frames if frame.opcode in binary):
                return data
        raise ConnectionResetError

    async def _receive(self) -> bytes:
        """Return the next bytes from the socket, or b"" if the browser has closed or is silent."""
        for _ in range(2):
            try:
                async with asyncio.timeout(QUIET_SECONDS):
                    return await self._reader.read(CHUNK_BYTES)
            except OSError:  # The timeout, or a fault of the connection.
                if self._protocol.state is State.OPEN:
                    self._protocol.send_ping(b"")
                    self._flush()
        self._writer.transport.abort()
        return b""

    async def write(self, data: bytes) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_binary(data)
            self._flush()
            with suppress(OSError):
                await self._writer.drain()
            if len(data) > 1024:
                await asyncio.sleep(len(data) / MAX_BYTES_PER_SECOND)

    def finish(self) -> None:
        self._close(CloseCode.NORMAL_CLOSURE)

    def drop(self) -> None:
        self._close(CloseCode.TRY_AGAIN_LATER)
        self._writer.close()

    def _close(self, code: CloseCode) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(code)
            self._flush()

    def _flush(self) -> None:
        data = b"".join(self._protocol.data_to_send())
        if data and not self._writer.is_closing():
            self._writer.write(data)
