from tests.portal.conftest import api, as_  # noqa: F401
