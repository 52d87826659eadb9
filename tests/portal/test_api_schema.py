"""The OpenAPI schema, and Schemathesis against a real site."""

import subprocess
import sys
from pathlib import Path

import pytest
from drf_spectacular.drainage import GENERATOR_STATS
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.validation import validate_schema

from tests.support.site import Shell

HOOKS = Path(__file__).parents[1] / "support/fuzzing_hooks.py"


@pytest.mark.django_db
def test_the_schema_is_valid_and_describes_every_view():
    validate_schema(SchemaGenerator().get_schema(public=True))
    assert not GENERATOR_STATS


@pytest.mark.needs("root", "postgresql")
def test_schemathesis_finds_no_server_error(world, new_site, request):
    """As an ordinary user, whose made-up scripts never start: the queue is stopped."""
    site, guest, directory = new_site("postgresql"), world.guest(), world.directory()
    node = f'[[nodes]]\nname = "n01"\n{site.node_keys(ssh=False)}'
    site.up(f'{node}[[queues]]\nname = "cpu"\nstarted = false\n[[users]]\nname = "{guest.name}"')
    Shell(site, world.directory(), guest.name)(
        "mkdir -p ~/fuzzed; sbatch --wrap true; sbatch -a 1-3 --wrap true"
    )
    token = site.fairway("token", guest.name).stdout.strip()
    examples = 200 if request.config.getoption("both_setups") else 6
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"]
    command += ["run", f"{site.url}/api/v1/schema/", "-H", f"Authorization: Bearer {token}"]
    command += ["--checks=not_a_server_error", "--phases=fuzzing", "--mode=all", "--seed=1"]
    command += [f"--max-examples={examples}", "--generation-database=none", "--no-shrink"]
    # That would revoke the token. tests/portal/test_lists.py has it.
    command += ["--exclude-operation-id=tokens_destroy", "--suppress-health-check=all"]
    environment = site.environment | {"no_proxy": "127.0.0.1", "SCHEMATHESIS_HOOKS": str(HOOKS)}
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + site.log()
    assert "Traceback" not in site.log()
