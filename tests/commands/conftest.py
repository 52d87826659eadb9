from tests.compat.conftest import cli, guest_cli, loop, site_file  # noqa: F401
