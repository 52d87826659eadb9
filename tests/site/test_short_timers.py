"""The live tests' short timers name constants. This test finds a renamed one without a site."""

import pytest

from tests.support.short_timers import CHECKOUT, SHORT_TIMERS, shortened_source


@pytest.mark.parametrize("path", SHORT_TIMERS)
def test_each_timer_that_live_tests_shorten_exists(path):
    assert shortened_source(path) != (CHECKOUT / path).read_text()
