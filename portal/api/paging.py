"""The API's pagination. Lists are plain arrays, newest first, and `Link` gives the next page."""

from typing import Any

from django.db.models import QuerySet
from rest_framework import serializers
from rest_framework.pagination import BasePagination
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import APIView

from portal.api.errors import validated

MAX_ROWS = 1000


class PageQuerySerializer(serializers.Serializer[None]):
    before = serializers.IntegerField(
        required=False, min_value=1, max_value=2**62, help_text="Only those with a lower id."
    )
    limit = serializers.IntegerField(
        default=100, min_value=1, max_value=MAX_ROWS, help_text="How many at most; 100 if unsaid."
    )


class IdPagination(BasePagination):
    """Pages by id and not by offset, so that a page costs the same however far back it is."""

    def first_rows(self, queryset: QuerySet[Any], count: int) -> list[Any]:
        return list(queryset[:count])

    def paginate_queryset(  # type: ignore[override]
        self, queryset: QuerySet[Any], request: Request, view: APIView | None = None
    ) -> list[Any]:
        query = validated(PageQuerySerializer(data=request.query_params))
        limit = query["limit"]
        before = query.get("before")
        rest = queryset.filter(pk__lt=before) if before else queryset
        rows = self.first_rows(rest.order_by("-pk"), limit + 1)
        self.headers = {}
        if len(rows) > limit:
            url = replace_query_param(request.build_absolute_uri(), "before", rows[limit - 1].pk)
            self.headers["Link"] = f'<{url}>; rel="next"'
        return rows[:limit]

    def get_paginated_response(self, data: Any) -> Response:
        return Response(data, headers=self.headers)

    def get_schema_operation_parameters(self, view: APIView) -> list[dict[str, Any]]:
        return [
            {"name": name, "in": "query", "description": field.help_text}
            | {"schema": {"type": "integer", "minimum": 1, "maximum": field.max_value}}
            for name, field in PageQuerySerializer().fields.items()
            if isinstance(field, serializers.IntegerField)
        ]


class IndexOnlyPagination(IdPagination):
    """Finds a page's ids first, which an index can give without reading a long table's rows."""

    def first_rows(self, queryset: QuerySet[Any], count: int) -> list[Any]:
        ids = list(queryset.values_list("pk", flat=True)[:count])
        return list(queryset.filter(pk__in=ids))
