"""The API's pagination. Lists are plain arrays, newest first, and `Link` gives the next page."""

from itertools import accumulate
from typing import Any

from django.db.models import QuerySet, TextField
from django.db.models.functions import Cast, Length
from rest_framework import serializers
from rest_framework.pagination import BasePagination
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import APIView

from portal.api.errors import validated
from scheduling.models import Attempt, Event, Job, Reservation, Task, Template

MAX_ROWS = 1000
MAX_CHARACTERS = 8_000_000  # A page ends early if its rows would have more in these columns.
_LONG_COLUMNS = {
    Attempt: ("placement",),
    Event: ("indices", "text"),
    Job: ("spec_json",),
    Reservation: ("placement", "times"),
    Task: ("indices",),
    Template: ("script", "arguments", "parameters"),
}


class PageQuerySerializer(serializers.Serializer[None]):
    before = serializers.IntegerField(
        required=False, min_value=1, max_value=2**62, help_text="Only those with a lower id."
    )
    limit = serializers.IntegerField(
        default=100, min_value=1, max_value=MAX_ROWS, help_text="How many at most; 100 if unsaid."
    )


def _count_that_fits(model: Any, ids: list[int]) -> int:
    """Return how many of the rows, newest first, fit into a page. The first always does."""
    if model not in _LONG_COLUMNS:
        return len(ids)
    lengths = (Length(Cast(name, TextField())) for name in _LONG_COLUMNS[model])
    rows = model.objects.filter(pk__in=ids).order_by("-pk").values_list(*lengths)
    for count, total in enumerate(accumulate(map(sum, rows))):
        if count and total > MAX_CHARACTERS:
            return count
    return len(ids)


class IdPagination(BasePagination):
    """Pages by id and not by offset, so that a page costs the same however far back it is."""

    def paginate_queryset(  # type: ignore[override]
        self, queryset: QuerySet[Any], request: Request, view: APIView | None = None
    ) -> list[Any]:
        query = validated(PageQuerySerializer(data=request.query_params))
        limit = query["limit"]
        before = query.get("before")
        rest = (queryset.filter(pk__lt=before) if before else queryset).order_by("-pk")
        # The ids come first, since an index can give them without reading a long table's rows.
        ids = list(rest.values_list("pk", flat=True)[: limit + 1])
        count = _count_that_fits(queryset.model, ids[:limit])
        self.headers = {}
        if len(ids) > count:
            url = replace_query_param(request.build_absolute_uri(), "before", ids[count - 1])
            self.headers["Link"] = f'<{url}>; rel="next"'
        return list(rest.filter(pk__in=ids[:count]))

    def get_paginated_response(self, data: Any) -> Response:
        return Response(data, headers=self.headers)

    def get_schema_operation_parameters(self, view: APIView) -> list[dict[str, Any]]:
        return [
            {"name": name, "in": "query", "description": field.help_text}
            | {"schema": {"type": "integer", "minimum": 1, "maximum": field.max_value}}
            for name, field in PageQuerySerializer().fields.items()
            if isinstance(field, serializers.IntegerField)
        ]
