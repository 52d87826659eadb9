from collections.abc import Callable

from django.http import HttpRequest, HttpResponse
from django_htmx.http import HttpResponseClientRefresh

POLICY = "default-src 'self'; frame-ancestors 'none'; form-action 'self'; base-uri 'none'"
View = Callable[[HttpRequest], HttpResponse]


def page_rules(view: View) -> View:
    def middleware(request: HttpRequest) -> HttpResponse:
        response = view(request)
        # A session has ended under an open page: show the sign-in page whole, not in a fragment.
        if "HX-Request" in request.headers and response.status_code == 302:
            response = HttpResponseClientRefresh()
        response.headers.setdefault("Content-Security-Policy", POLICY)
        return response

    return middleware
