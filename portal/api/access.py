"""The API's authentication, permissions, rate limit and JSON parser. settings.py names them."""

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

from scheduling.models import Token


class BearerTokenAuthentication(TokenAuthentication):
    """Authenticates by the header `Authorization: Bearer TOKEN`."""

    keyword = "Bearer"

    def authenticate_credentials(self, key: str) -> tuple[User, None]:
        if user := Token.owner_of(key):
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


class TolerantJSONParser(JSONParser):
    """Parses JSON that may start with a byte order mark, and refuses very deep nesting."""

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
