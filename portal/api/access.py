"""Who is calling the API, and what they have sent."""

import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import IO, Any, cast

from django.conf import settings
from django.contrib.auth.models import User
from rest_framework import exceptions
from rest_framework.authentication import TokenAuthentication
from rest_framework.parsers import JSONParser
from rest_framework.request import Request
from rest_framework.throttling import BaseThrottle

from scheduling.models import Token


class BearerToken(TokenAuthentication):
    keyword = "Bearer"

    def authenticate_credentials(self, key: str) -> tuple[User, None]:
        if user := Token.owner_of(key):
            return user, None
        raise exceptions.AuthenticationFailed("The token is not valid.")


def caller(request: Request) -> User:
    return cast(User, request.user)


class Rate(BaseThrottle):
    """So many requests a minute from each user, to each web process."""

    _lock, _minute, _counts = threading.Lock(), 0, Counter[object]()

    def allow_request(self, request: Request, view: object) -> bool:
        with Rate._lock:  # DRF's own throttle would copy every request's time at each request.
            if (minute := int(time.time() // 60)) != Rate._minute:
                Rate._minute, Rate._counts = minute, Counter()
            Rate._counts[who := request.user.pk or request.META.get("REMOTE_ADDR")] += 1
            return bool(Rate._counts[who] <= settings.API_REQUESTS_A_MINUTE)

    def wait(self) -> float:
        return 60 - time.time() % 60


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
