"""The routes that monitors and load balancers ask."""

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
    """prometheus-client reads `Accept` itself. Refusals are JSON."""

    def select_renderer(self, *_: object, **__: object) -> tuple[BaseRenderer, str]:
        return JSONRenderer(), JSONRenderer.media_type


class Metrics(APIView):
    schema, content_negotiation_class = None, _AnyFormat

    def get(self, request: Request) -> HttpResponse:
        registry = CollectorRegistry()
        registry.register(SiteCollector(with_projects=request.user.is_superuser))
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return HttpResponse(encode(registry), content_type=content_type)


@never_cache
def report_health(request: HttpRequest) -> HttpResponse:
    parts, causes = health.report()
    is_well = set(parts.values()) == {"ok"}
    body = {"status": "ok" if is_well else "failing", **parts}
    response = JsonResponse(
        {**body, "causes": causes} if causes else body, status=200 if is_well else 503
    )
    response._has_been_logged = True  # type: ignore[attr-defined]  # Or each poll would be.
    return response


urlpatterns = [path("metrics", Metrics.as_view()), path("health", report_health)]
