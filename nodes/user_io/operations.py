"""Running file operations on a node, as a user.

The operations are those of nodes/agent/file_ops. They use the web process's own channels, and never
pass through the scheduler.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

from nodes.agent.protocol import OPERATION_KEY, Message
from nodes.ssh import transport
from nodes.ssh.transport import Target
from nodes.user_io import channels
from nodes.user_io.channels import ChannelKey, FileOperationError

_pool = channels.Pool()


class Excerpt(NamedTuple):
    """A part of a file, with its offset and the size of the whole file."""

    data: bytes
    offset: int
    size: int


def read_file(
    target: Target, account: str, path: str, offset: int, limit: int, *, allow_system: bool
) -> Excerpt:
    """Read up to `limit` bytes from `offset` (from the end if negative), as `account`."""
    answer = run(
        ChannelKey(target, account, allow_system), "read", path=path, offset=offset, limit=limit
    )
    return Excerpt(answer["data"], answer["offset"], answer["size"])


def run(key: ChannelKey, operation: str, data: bytes = b"", **arguments: Any) -> Message:
    """Run an operation, and return its answer, with any bytes under `data`."""
    *_, answer = run_streaming(key, operation, data, **arguments)
    return answer


def run_streaming(
    key: ChannelKey, operation: str, data: bytes = b"", **arguments: Any
) -> Generator[Message, None, None]:
    """Run an operation, and yield the parts of its answer as they arrive.

    Closing the generator early ends the operation.
    """
    if key.is_long:
        channels.prepare_to_wait()  # Another thread takes this one's place in the web server.
    while True:
        channel = _pool.take(key)
        has_answered = False
        try:
            channel.send({OPERATION_KEY: operation, **arguments}, data)
            answer, payload = channel.receive()
            while answer.get("more"):
                has_answered = True
                if payload:
                    yield {"data": payload}
                answer, payload = channel.receive()
            break
        except FileOperationError:
            _pool.drop(channel)
            raise
        except transport.FAILURES as error:
            _pool.drop(channel, connection_failed=True)
            # A reused channel may have ended while it was idle. Only then is a retry safe.
            is_new = channel.uses == 1
            if has_answered or is_new or isinstance(error, TimeoutError):
                raise FileOperationError(channels.no_answer_message(error), "STUCK") from error
        except BaseException:
            _pool.drop(channel)
            raise
    if answer.get("code") == "STUCK":
        _pool.drop(channel)
    else:
        _pool.release(channel)
    if "error" in answer:
        raise FileOperationError(answer["error"], answer["code"])
    yield {**answer, "data": payload}
