import sys

from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.views import defaults

from portal.server import outages


def server_error(request: HttpRequest) -> HttpResponse:
    """Rendered without the request, since the session is in the database."""
    if (error := sys.exc_info()[1]) and (why := outages.explain(error)):
        return HttpResponse(render_to_string("503.html", {"why": why}), status=503)
    return defaults.server_error(request)
