"""Makes each request to a page or the API wait for its turn, and refuses one that is too large."""

from django.conf import settings
from django.http import (
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    JsonResponse,
    StreamingHttpResponse,
)
from django.utils.deprecation import MiddlewareMixin

from portal.server import served_request
from scheduling.core.units import format_size
from scheduling.db.slices import ClientGoneError

CLIENT_CLOSED_REQUEST = 499  # nginx's status for it.
# Users' files are never read whole, and an admin's import has a limit of its own.
_MONITORED_PATHS = ("/health", "/metrics")
_UPLOAD_PATHS = ("/files/", "/api/v1/files/", "/admin/import/")


class TurnsMiddleware(MiddlewareMixin):
    """The middleware. It comes after authentication, and before anything reads the body."""

    def process_request(self, request: HttpRequest) -> HttpResponse | None:
        if refusal := _refuse_if_too_large(request):
            return refusal
        is_api = request.path.startswith("/api/")
        # A token's owner is known only later, in portal/api/access.py. Monitors never wait.
        if (is_api and "Authorization" in request.headers) or request.path in _MONITORED_PATHS:
            return None
        user_id = None if is_api else request.user.pk
        try:
            served_request.take_turn(
                f"user {user_id}" if user_id else f"address {request.META.get('REMOTE_ADDR')}"
            )
        except ClientGoneError as error:
            return self.process_exception(request, error)
        return None

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        is_gone = isinstance(error, ClientGoneError)
        return HttpResponse(status=CLIENT_CLOSED_REQUEST) if is_gone else None

    def process_response(
        self, request: HttpRequest, response: HttpResponseBase
    ) -> HttpResponseBase:
        if isinstance(response, StreamingHttpResponse):
            response.streaming_content = served_request.as_listing(iter(response))
        return response


def _refuse_if_too_large(request: HttpRequest) -> HttpResponse | None:
    """Refuse a body by its stated length. Django's own limit leaves out uploaded files."""
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    length = str(request.META.get("CONTENT_LENGTH") or 0)
    if not length.isdecimal() or int(length) <= limit or request.path.startswith(_UPLOAD_PATHS):
        return None
    detail = f"A request may be {format_size(limit)} at most."
    if request.path.startswith("/api/"):
        return JsonResponse({"detail": detail}, status=413)
    return HttpResponse(detail, "text/plain", status=413)
