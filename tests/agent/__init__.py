import pytest

pytest.register_assert_rewrite("tests.agent.transparent_checkpoints")
