from typing import Any

from rest_framework import status
from rest_framework.response import Response
from rest_framework.views import exception_handler

from scheduling.refusals import Fault, Refusal

_STATUS = {
    Fault.PERMISSION: status.HTTP_403_FORBIDDEN,
    Fault.FINISHED: status.HTTP_409_CONFLICT,
    Fault.STATE: status.HTTP_409_CONFLICT,
    Fault.UNREADABLE: status.HTTP_502_BAD_GATEWAY,
}


def answer_refusals(error: Exception, context: dict[str, Any]) -> Response | None:
    if isinstance(error, Refusal):
        body = {"detail": str(error), "code": error.fault.name.lower(), "line": error.line}
        return Response(body, _STATUS.get(error.fault, status.HTTP_400_BAD_REQUEST))
    return exception_handler(error, context)
