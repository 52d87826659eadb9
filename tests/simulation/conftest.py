import pytest


@pytest.fixture
def db(django_db_setup, django_db_blocker):
    """The test database with no transaction around the test, since a seed must really commit.

    Each seed works on a copy of it: see database.py.
    """
    with django_db_blocker.unblock():
        yield
