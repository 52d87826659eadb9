"""The URL at which users reach the portal."""

import re
from urllib.parse import urlsplit

_SHAPE = re.compile(r"https?://([a-z\d][a-z\d.-]*|\[[a-f\d:]+\])(:\d{1,5})?", re.A)
_PORTS = {"http": 80, "https": 443}


def clean(text: str) -> str:
    """As a browser writes its origin."""
    url = text.strip().lower().rstrip("/")
    if not (found := _SHAPE.fullmatch(url)) or not 0 < int((found[2] or ":1")[1:]) < 65536:
        raise ValueError(f"{text!r} is not a URL such as https://cluster.example.org, with no path")
    return url.removesuffix(f":{_PORTS[urlsplit(url).scheme]}")


def host(url: str) -> str:
    return re.sub(r":\d+$", "", urlsplit(url).netloc)


def port(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or _PORTS[parts.scheme]
