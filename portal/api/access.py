"""The API's authentication, permissions, rate limit and JSON parser. settings.py names them."""

import io
import re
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
from rest_framework.permissions import BasePermission
from rest_framework.request import Request
from rest_framework.throttling import BaseThrottle

from portal.server import served_request
from scheduling.models import Token

MAX_JSON_VALUES = 500_000
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class BearerTokenAuthentication(TokenAuthentication):
    """Authenticates by the header `Authorization: Bearer TOKEN`."""

    keyword = "Bearer"

    def authenticate_credentials(self, key: str) -> tuple[User, None]:
        if user := Token.owner_of(key):
            served_request.take_turn(f"user {user.pk}")
            return user, None
        raise exceptions.AuthenticationFailed("The token is not valid.")


def caller(request: Request) -> User:
    """Return the authenticated user of a request."""
    return cast(User, request.user)


class IsSuperuser(BasePermission):
    """Admits only Fairway's admins. DRF's `IsAdminUser` would admit any staff."""

    message = "That is for admins."

    def has_permission(self, request: Request, view: object) -> bool:
        return bool(request.user.is_superuser)


class PerMinuteThrottle(BaseThrottle):
    """Limits each user's requests a minute. Each web process counts separately.

    DRF's own throttle would copy the time of every earlier request at each new one.
    """

    _lock = threading.Lock()
    _minute = 0
    _counts = Counter[object]()

    def allow_request(self, request: Request, view: object) -> bool:
        client = request.user.pk or request.META.get("REMOTE_ADDR")
        with PerMinuteThrottle._lock:
            minute = int(time.time() // 60)
            if minute != PerMinuteThrottle._minute:
                PerMinuteThrottle._minute = minute
                PerMinuteThrottle._counts = Counter()
            PerMinuteThrottle._counts[client] += 1
            return bool(PerMinuteThrottle._counts[client] <= settings.API_REQUESTS_A_MINUTE)

    def wait(self) -> float:
        return 60 - time.time() % 60


def _has_too_many_values(data: bytes) -> bool:
    """Count the values of JSON without parsing it, which can take thirty times its size."""
    if len(data) <= MAX_JSON_VALUES:
        return False
    outside_strings = _JSON_STRING.sub(b"", data, count=2 * MAX_JSON_VALUES)
    return sum(map(outside_strings.count, b",[{")) > MAX_JSON_VALUES


class TolerantJSONParser(JSONParser):
    """Parses JSON that may start with a byte order mark, and refuses any too deep or too wide."""

    def parse(
        self,
        stream: IO[Any],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> Any:
        data = stream.read()
        if _has_too_many_values(data):
            raise exceptions.ParseError(f"The JSON may have {MAX_JSON_VALUES:,} values at most.")
        try:
            return super().parse(io.BytesIO(data), media_type, {"encoding": "utf-8-sig"})
        except RecursionError:
            raise exceptions.ParseError("The JSON is nested too deeply.") from None
