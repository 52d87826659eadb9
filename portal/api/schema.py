"""The OpenAPI schema, and the page that shows it."""

from typing import Any

from django.urls import path
from django.views.generic import TemplateView
from drf_spectacular.views import SpectacularJSONAPIView

_ERROR_RESPONSES = {
    "400": "Bad input: a `detail`, or messages under each field's name.",
    "401": "No valid token.",
    "403": "It is someone else's.",
    "404": "There is no such thing.",
    "409": "It is in the wrong state.",
    "429": "Too many requests; see `Retry-After`.",
    "502": "The node cannot give it.",
}


def add_error_responses(result: dict[str, Any], **_: Any) -> dict[str, Any]:
    """Add the error responses, which any operation may give, to the generated schema."""
    for route in result["paths"].values():
        for operation in route.values():
            for status, text in _ERROR_RESPONSES.items():
                operation["responses"].setdefault(status, {"description": text})
    return result


urlpatterns = [
    path("schema/", SpectacularJSONAPIView.as_view(), name="api-schema"),
    path("docs/", TemplateView.as_view(template_name="api/docs.html"), name="api-docs"),
]
