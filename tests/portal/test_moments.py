"""Pages show a time's year unless it is this one."""

import re
from pathlib import Path

from django.conf import settings
from django.utils import timezone

from portal.pages.template_filters import moment


def test_the_year_is_shown_unless_it_is_this_one():
    when = timezone.localtime().replace(month=1, day=5, hour=9, minute=1, second=7)
    assert (moment(when), moment(when, "H:i:s")) == ("Jan 5, 09:01", "Jan 5, 09:01:07")
    assert (moment(when.replace(year=2099)), moment(None)) == ("Jan 5, 2099, 09:01", "")


def test_no_template_has_a_day_and_time_that_always_leave_out_the_year():
    for path in Path(settings.TEMPLATES[0]["DIRS"][0]).rglob("*.html"):
        assert not re.search(r'date:"[^"Y]*j[^"Y]*H[^"Y]*"', path.read_text()), path
