"""The OpenAPI schema, and the page that shows it."""

from typing import Any

from django.urls import path
from django.views.generic import TemplateView
from drf_spectacular.views import SpectacularJSONAPIView

_REFUSALS = {
    "400": "Bad input: a `detail`, or messages under each field's name.",
    "401": "No valid token.",
    "403": "It is someone else's.",
    "404": "There is no such thing.",
    "409": "It is in the wrong state.",
    "429": "Too many requests; see `Retry-After`.",
    "502": "The node cannot give it.",
}


def add_refusals(result: dict[str, Any], **_: Any) -> dict[str, Any]:
    """Any operation may answer with any of them."""
    for operation in (each for route in result["paths"].values() for each in route.values()):
        for status, text in _REFUSALS.items():
            operation["responses"].setdefault(status, {"description": text})
    return result


urlpatterns = [
    path("schema/", SpectacularJSONAPIView.as_view(), name="api-schema"),
    path("docs/", TemplateView.as_view(template_name="api/docs.html"), name="api-docs"),
]
