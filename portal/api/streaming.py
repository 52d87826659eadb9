"""Sending a list that has no pages, such as all nodes, without building all of it in memory."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse
from rest_framework.renderers import JSONRenderer
from rest_framework.serializers import Serializer

CHUNK_BYTES = 1 << 17


def _chunks(items: Iterable[Any], serializer: Serializer[Any]) -> Iterator[bytes]:
    renderer = JSONRenderer()
    chunk = bytearray(b"[")
    for position, item in enumerate(items):
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
        if position:
            chunk += b","
        chunk += renderer.render(serializer.to_representation(item))
    yield bytes(chunk + b"]")


def list_response(items: Iterable[Any], serializer: Serializer[Any]) -> HttpResponseBase:
    """Answer with a JSON array of the items. One of several chunks is streamed.

    A streamed answer takes turns as a listing does, and stops if its client has gone.
    """
    chunks = _chunks(items, serializer)
    first = next(chunks)
    if second := next(chunks, None):
        return StreamingHttpResponse(chain([first, second], chunks), "application/json")
    return HttpResponse(first, "application/json")
