"""Admission and planning of a request that lists very many queues, nodes or hosts."""

import pytest

from scheduling.core.errors import RequestError
from scheduling.planner import matching


def test_nodes_are_not_tested_again_for_each_queue_entry(loop, monkeypatch):
    names = [f"m{number}" for number in range(20)]
    loop.apply(nodes=[{"name": name, "local": True, "features": [name]} for name in names])
    tested, mismatch = [], matching._mismatch
    monkeypatch.setattr(matching, "_mismatch", lambda *both: tested.append(1) or mismatch(*both))
    job = loop.submit("-q " + ",".join(f"cpu@{name}" for name in names * 2), prefix="#$")
    assert loop.states(job) == ["running"] and len(loop.job(job).spec.queues) == 20
    assert len(tested) < 100


@pytest.mark.parametrize(
    ("prefix", "option", "item", "count", "message"),
    [
        ("#$", "-q ", "cpu@n01.{}", 1001, "1,000 queues"),
        ("#$", "-q ", "cpu@*{}", 101, "100 patterns"),
        ("#PBS", "-W stagein=", "a@localhost.{}:b", 101, "100 hosts"),
    ],
)
def test_too_long_a_list_is_refused(loop, prefix, option, item, count, message):
    with pytest.raises(RequestError, match=message):
        loop.submit(option + ",".join(map(item.format, range(count))), prefix=prefix)
