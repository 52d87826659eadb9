"""The WSGI application behind the commands' Unix socket. The kernel identifies the caller."""

import json
import logging
import os
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from django import db
from django.utils import timezone

from nodes.agent.util.accounts import peer_uid
from portal.client import wire
from portal.commands import registry
from portal.commands.common.call import Call, ResponseComplete
from portal.commands.common.callers import Caller
from portal.server import outages, worker_pool
from scheduling.config import audit
from scheduling.core.units import MB

log = logging.getLogger(__name__)
MAX_CALL_BYTES = 16 * MB
TOO_LARGE = wire.pack([("stderr", b"The call is too large.\n"), ("exit", b"1"), ("end", b"")])
_listing_pool = worker_pool.BoundedPool(2)


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    uid = peer_uid(environ["gunicorn.socket"])
    # The gateway relays calls from nodes, and names their caller in a header. Only Fairway's own
    # account may do so, and that account can write to the database anyway.
    relayed = environ.get("HTTP_FAIRWAY_CALLER") if uid == os.getuid() else None
    try:
        caller = Caller(*json.loads(relayed)) if relayed else Caller.here(uid)
        length = int(environ.get("CONTENT_LENGTH") or 0)
        if length > MAX_CALL_BYTES:
            raise ValueError("the call is too large")
        call = Call(wire.unpack(environ["wsgi.input"].read(length)), caller)
    except ValueError:
        start_response("400 Bad Request", [("Content-Length", "0")])
        return []
    db.close_old_connections()
    body = respond(call)
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


def respond(call: Call) -> bytes:
    """Run the command, and return the packed response.

    Listings share a small pool, so that a submission never queues behind them.
    """
    if call.name in registry.LISTINGS:
        return _listing_pool.run(lambda: _run_command(call))
    return _run_command(call)


def _run_command(call: Call) -> bytes:
    try:
        with timezone.override(call.zone), audit.attributed_to(call.name, lambda: call.user):
            call.exit(registry.run(call))
    except ResponseComplete:
        pass
    except Exception as error:
        if isinstance(error, db.OperationalError) and call.retries_on_outage:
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
