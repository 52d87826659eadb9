from datetime import UTC, datetime

import pytest

from tests.portal.conftest import api, as_  # noqa: F401
from tests.support.loop import Loop


@pytest.fixture
def loop(as_, monkeypatch, settings):  # noqa: F811
    """On the site of `as_`, at noon on the last day of January."""
    settings.TIME_ZONE = "UTC"
    return Loop(monkeypatch, datetime(2031, 1, 31, 12, tzinfo=UTC))
