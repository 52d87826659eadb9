"""Who is calling the API, and what they have sent."""

from collections.abc import Mapping
from typing import IO, Any

from django.contrib.auth.models import User
from rest_framework import exceptions
from rest_framework.authentication import TokenAuthentication
from rest_framework.parsers import JSONParser

from scheduling.models import Token


class BearerToken(TokenAuthentication):
    keyword = "Bearer"

    def authenticate_credentials(self, key: str) -> tuple[User, None]:
        if user := Token.owner_of(key):
            return user, None
        raise exceptions.AuthenticationFailed("The token is not valid.")


class Json(JSONParser):
    def parse(
        self,
        stream: IO[Any],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            return super().parse(stream, media_type, {"encoding": "utf-8-sig"})
        except RecursionError:
            raise exceptions.ParseError("The JSON is nested too deeply.") from None
