"""Settings for tests that run in-process, and for mypy. They never touch a real home."""

import atexit
import os
import shutil
import tempfile

os.environ["FAIRWAY_HOME"] = _home = tempfile.mkdtemp(prefix="fairway-test-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
for _name in [name for name in os.environ if name.startswith("FAIRWAY_")]:
    if _name not in ("FAIRWAY_HOME", "FAIRWAY_TEST_DATABASE"):
        del os.environ[_name]
# The URL of a PostgreSQL server on which Django may make a database, in place of SQLite.
os.environ["FAIRWAY_DATABASE_URL"] = os.environ.get("FAIRWAY_TEST_DATABASE", "")
os.environ["FAIRWAY_TIME_ZONE"] = "UTC"  # Not the zone of the machine that runs the tests.

from portal.settings import *  # noqa: E402, F403

# Or WhiteNoise would list every static file again for each test client.
WHITENOISE_AUTOREFRESH = True
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
# pytest-django knows only Django's own engine for SQLite, and would put each process's database in
# a file.
if not os.environ["FAIRWAY_DATABASE_URL"]:
    DATABASES["default"]["TEST"] = {"NAME": ":memory:"}  # noqa: F405
