"""The page for server errors, which explains an outage if it recognises one."""

import sys

from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.views import defaults

from portal.server import outages


def server_error(request: HttpRequest) -> HttpResponse:
    error = sys.exception()
    explanation = outages.explain(error) if error else ""
    if explanation:
        # Rendered without the request, since its session is in the database, which may be down.
        return HttpResponse(render_to_string("503.html", {"why": explanation}), status=503)
    return defaults.server_error(request)
