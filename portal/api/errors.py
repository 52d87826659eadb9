"""How the API turns errors into HTTP responses."""

from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from rest_framework import status
from rest_framework.response import Response
from rest_framework.serializers import BaseSerializer
from rest_framework.views import exception_handler

from portal.server import outages
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.units import format_size

_STATUS = {
    ErrorCode.PERMISSION: status.HTTP_403_FORBIDDEN,
    ErrorCode.FINISHED: status.HTTP_409_CONFLICT,
    ErrorCode.STATE: status.HTTP_409_CONFLICT,
    ErrorCode.NO_FILE: status.HTTP_404_NOT_FOUND,
    ErrorCode.EXISTS: status.HTTP_409_CONFLICT,
    ErrorCode.NO_ROOM: status.HTTP_409_CONFLICT,
    ErrorCode.UNREADABLE: status.HTTP_502_BAD_GATEWAY,
}


def validated(serializer: BaseSerializer[Any]) -> Any:
    """Return a serializer's validated data, or answer 400 with the messages for each field."""
    serializer.is_valid(raise_exception=True)
    return serializer.validated_data


def http_status(refusal: RequestError) -> int:
    """Return the HTTP status for a refused request."""
    return _STATUS.get(refusal.error_code, status.HTTP_400_BAD_REQUEST)


def handle_exception(error: Exception, context: dict[str, Any]) -> Response | None:
    """Handle an exception from a view. DRF calls this in place of its own handler."""
    if isinstance(error, RequestDataTooBig):
        detail = f"A request may be {format_size(settings.DATA_UPLOAD_MAX_MEMORY_SIZE)} at most."
        return Response({"detail": detail}, status.HTTP_413_REQUEST_ENTITY_TOO_LARGE)
    if isinstance(error, RequestError):
        body = {"detail": str(error), "code": error.error_code.name.lower(), "line": error.line}
        return Response(body, http_status(error))
    if explanation := outages.explain(error):
        body = {"detail": explanation, "code": "unavailable", "line": None}
        return Response(body, status.HTTP_503_SERVICE_UNAVAILABLE)
    return exception_handler(error, context)
