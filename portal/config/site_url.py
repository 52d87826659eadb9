"""Validates and takes apart the URL at which users reach the portal."""

import re
from urllib.parse import urlsplit

_ORIGIN = re.compile(r"https?://([a-z\d][a-z\d.-]*|\[[a-f\d:]+\])(:(?P<port>\d{1,5}))?", re.A)
_DEFAULT_PORTS = {"http": 80, "https": 443}


def clean(text: str) -> str:
    """Return the URL in the form of a browser's Origin header. Raises ValueError."""
    url = text.strip().lower().rstrip("/")
    match = _ORIGIN.fullmatch(url)
    if not match or (match["port"] and not 0 < int(match["port"]) < 65536):
        raise ValueError(f"{text!r} is not a URL such as https://cluster.example.org, with no path")
    return url.removesuffix(f":{_DEFAULT_PORTS[urlsplit(url).scheme]}")


def host(url: str) -> str:
    """Return the URL's host. An IPv6 address keeps its brackets."""
    return re.sub(r":\d+$", "", urlsplit(url).netloc)


def port(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or _DEFAULT_PORTS[parts.scheme]
