"""The routes for monitoring and load balancers: /metrics and /health."""

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from django.views.decorators.cache import never_cache
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import CollectorRegistry
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.renderers import BaseRenderer, JSONRenderer
from rest_framework.request import Request
from rest_framework.views import APIView

from portal.monitoring import health
from portal.monitoring.metrics import SiteCollector


class _AnyFormat(BaseContentNegotiation):
    """Leaves the `Accept` header to prometheus-client. Errors are JSON."""

    def select_renderer(self, *_: object, **__: object) -> tuple[BaseRenderer, str]:
        return JSONRenderer(), JSONRenderer.media_type


class MetricsView(APIView):
    """The site's metrics for Prometheus. Only admins get those that name projects or users."""

    schema = None
    content_negotiation_class = _AnyFormat

    def get(self, request: Request) -> HttpResponse:
        registry = CollectorRegistry()
        registry.register(SiteCollector(is_for_admin=request.user.is_superuser))
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return HttpResponse(encode(registry), content_type=content_type)


@never_cache
def report_health(request: HttpRequest) -> HttpResponse:
    """Report the state of each part of the site, with status 503 if any is failing."""
    parts, causes = health.report()
    is_healthy = set(parts.values()) == {"ok"}
    body: dict[str, object] = {"status": "ok" if is_healthy else "failing", **parts}
    if causes:
        body["causes"] = causes
    response = JsonResponse(body, status=200 if is_healthy else 503)
    # Django would otherwise log an error at every poll. It has no public switch for one response.
    response._has_been_logged = True  # type: ignore[attr-defined]
    return response


urlpatterns = [path("metrics", MetricsView.as_view()), path("health", report_health)]
