"""The WSGI application behind the commands' Unix socket. The kernel identifies the caller."""

import json
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from wsgiref.types import StartResponse, WSGIEnvironment

from django import db
from django.http import StreamingHttpResponse
from django.utils import timezone

from nodes.agent.util.accounts import peer_uid
from portal.client import wire
from portal.commands import registry
from portal.commands.common.call import Call, ResponseComplete
from portal.commands.common.callers import Caller
from portal.server import outages, served_request
from scheduling.config import audit
from scheduling.core.units import MB, format_size
from scheduling.db.slices import ClientGoneError

log = logging.getLogger(__name__)
MAX_CALL_BYTES = 16 * MB
MAX_FIELDS = 100  # The client sends about fifteen.
TOO_LARGE = wire.pack(
    [
        ("stderr", f"The call is too large: {format_size(MAX_CALL_BYTES)} at most.\n".encode()),
        ("exit", b"1"),
        ("end", b""),
    ]
)
Write = Callable[[bytes], object]


class CommandResponse(StreamingHttpResponse):
    """A view's response to a call that has not been run yet.

    A command writes its output as it goes, which Django has no means for. So portal/wsgi.py sends
    this response's headers, and then passes the call to `answer`.
    """

    def __init__(self, call: Call) -> None:
        headers = {"X-Accel-Buffering": "no"}  # Otherwise nginx would buffer it on its disk.
        super().__init__(map(respond, [call]), "application/octet-stream", headers=headers)
        self.call = call


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    uid = peer_uid(environ["gunicorn.socket"])
    # The gateway relays calls from nodes, and names their caller in a header. Only Fairway's own
    # account may do so, and that account can write to the database anyway.
    relayed = environ.get("HTTP_FAIRWAY_CALLER") if uid == os.getuid() else None
    try:
        caller = Caller(*json.loads(relayed)) if relayed else Caller.here(uid)
        length = int(environ.get("CONTENT_LENGTH") or 0)
        if length > MAX_CALL_BYTES:
            start_response("200 OK", [])
            return [TOO_LARGE]
        served_request.take_turn(f"account {caller.account}")
        call = Call(wire.unpack(environ["wsgi.input"].read(length), MAX_FIELDS), caller)
    except (ValueError, ClientGoneError):
        start_response("400 Bad Request", [("Content-Length", "0")])
        return []
    db.close_old_connections()
    answer(call, start_response("200 OK", []))
    return []


def answer(call: Call, write: Write) -> None:
    """Run the command, and write its response as it is made. Stop if the client has gone."""
    call.write = partial(served_request.write, write)
    with suppress(ClientGoneError):
        call.write(respond(call))


def respond(call: Call) -> bytes:
    """Run the command, and return the packed response, less what `call.write` has been given."""
    try:
        if call.name in registry.LISTINGS:
            served_request.begin_listing()
        with audit.attributed_to(call.name, lambda: call.user), timezone.override(call.zone):
            call.exit(registry.run(call))
    except ResponseComplete:
        pass
    except ClientGoneError:
        raise
    except Exception as error:
        may_repeat = call.retries_on_outage and not call.has_written
        if isinstance(error, db.OperationalError) and may_repeat:
            # A wait for a job outlasts a restart of the database: the client calls again.
            call.response = [("pause", b"2")]
        else:
            log.exception("%s failed", call.name)
            explanation = (
                outages.explain(error) or "Fairway could not do this; its log tells an admin why"
            )
            call.print_error(f"{call.name}: {explanation}")
            call.send("exit", "1")
    return wire.pack([*call.response, ("end", b"")])
