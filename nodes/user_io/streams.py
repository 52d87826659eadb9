"""Reaching users' files through a node, on channels that never pass through the loop."""

from collections.abc import Generator
from typing import Any, NamedTuple

from nodes.agent.protocol import Message
from nodes.ssh import transport
from nodes.ssh.transport import Target
from nodes.user_io import channels
from nodes.user_io.channels import FileOperationError, Key

_pool = channels.Pool()


class Excerpt(NamedTuple):
    data: bytes
    offset: int
    size: int


def read_file(
    target: Target, account: str, path: str, offset: int, limit: int, *, allow_system: bool
) -> Excerpt:
    """Up to `limit` bytes from `offset` (from the end if negative), read as `account`."""
    answer = ask(Key(target, account, allow_system), "read", path=path, offset=offset, limit=limit)
    return Excerpt(answer["data"], answer["offset"], answer["size"])


def ask(key: Key, errand: str, data: bytes = b"", **arguments: Any) -> Message:
    """The answer to one of `nodes.agent.file_ops`, with its bytes under `data`."""
    *_, answer = frames(key, errand, data, **arguments)
    return answer


def frames(
    key: Key, errand: str, data: bytes = b"", **arguments: Any
) -> Generator[Message, None, None]:
    """The parts of an answer as they come. Closing this early ends the errand."""
    if key.is_long:
        channels.expect_wait()
    while True:
        channel, has_answered = _pool.take(key), False
        try:
            channel.send({"errand": errand, **arguments}, data)
            while (frame := channel.receive())[0].get("more"):
                has_answered = True
                if frame[1]:
                    yield {"data": frame[1]}
            break
        except BaseException as error:
            is_lost = isinstance(error, transport.FAILURES) and not isinstance(
                error, FileOperationError
            )
            _pool.drop(channel, blame_link=is_lost)
            if not is_lost:
                raise
            # Unless a kept channel had ended unnoticed.
            if has_answered or channel.uses == 1 or isinstance(error, TimeoutError):
                raise FileOperationError(channels.silence(error), "STUCK") from error
    answer, data = frame
    (_pool.drop if answer.get("code") == "STUCK" else _pool.give_back)(channel)
    if "error" in answer:
        raise FileOperationError(answer["error"], answer["code"])
    yield {**answer, "data": data}
