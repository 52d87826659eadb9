"""The part of Django's settings that is about signing in."""

from typing import Any

APPS: list[str] = []
MIDDLEWARE: list[str] = []
SETTINGS: dict[str, Any] = {}
