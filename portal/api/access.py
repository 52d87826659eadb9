"""Who is calling the API, and how much they may send."""

import io
from collections.abc import Mapping
from typing import IO, Any

from django.conf import settings
from django.contrib.auth.models import User
from rest_framework import exceptions, status
from rest_framework.authentication import TokenAuthentication
from rest_framework.parsers import JSONParser

from scheduling.models import Token
from scheduling.units import size_text


class BearerToken(TokenAuthentication):
    keyword = "Bearer"

    def authenticate_credentials(self, key: str) -> tuple[User, None]:
        if user := Token.owner_of(key):
            return user, None
        raise exceptions.AuthenticationFailed("The token is not valid.")


class TooLarge(exceptions.APIException):
    status_code = status.HTTP_413_REQUEST_ENTITY_TOO_LARGE


class BoundedJson(JSONParser):
    def parse(
        self,
        stream: IO[Any],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> Any:
        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        if len(body := stream.read(limit + 1)) > limit:
            raise TooLarge(f"A request may be {size_text(limit)} at most.")
        try:
            return super().parse(io.BytesIO(body), media_type, {"encoding": "utf-8-sig"})
        except RecursionError:
            raise exceptions.ParseError("The JSON is nested too deeply.") from None
