from tests.portal.conftest import as_  # noqa: F401
