"""Lists come newest first, as plain arrays. A `Link` header leads to the next page."""

from typing import Any

from django.db.models import QuerySet
from rest_framework import serializers
from rest_framework.pagination import BasePagination
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import APIView

from portal.api.errors import checked

MAX_ROWS = 1000


class Position(serializers.Serializer[None]):
    before = serializers.IntegerField(
        required=False, min_value=1, max_value=2**62, help_text="Only those with a lower id."
    )
    limit = serializers.IntegerField(
        default=100, min_value=1, max_value=MAX_ROWS, help_text="How many at most; 100 if unsaid."
    )


class ById(BasePagination):
    """By id and not by offset, so that a page costs the same however far back it is."""

    def newest(self, queryset: QuerySet[Any], count: int) -> list[Any]:
        return list(queryset[:count])

    def paginate_queryset(  # type: ignore[override]
        self, queryset: QuerySet[Any], request: Request, view: APIView | None = None
    ) -> list[Any]:
        position = checked(Position(data=request.query_params))
        limit, before = map(position.get, ("limit", "before"))
        rest = queryset.filter(pk__lt=before) if before else queryset
        rows, self.headers = self.newest(rest.order_by("-pk"), limit + 1), {}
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
            for name, field in Position().fields.items()
            if isinstance(field, serializers.IntegerField)
        ]


class ByIdsFirst(ById):
    """For a long table. The search asks for ids alone, which an index can give without the rows."""

    def newest(self, queryset: QuerySet[Any], count: int) -> list[Any]:
        return list(queryset.filter(pk__in=list(queryset.values_list("pk", flat=True)[:count])))
