from datetime import UTC, datetime

import pytest

from tests.portal.conftest import api, as_  # noqa: F401
from tests.support.clock import all_clocks_frozen_at
from tests.support.loop import Loop


@pytest.fixture
def loop(as_, settings):  # noqa: F811
    """The scheduler of the site of `as_`, at noon on the last day of January."""
    settings.TIME_ZONE = "UTC"
    with all_clocks_frozen_at(datetime(2031, 1, 31, 12, tzinfo=UTC)) as clock:
        yield Loop(clock)
