"""The result of a job on several nodes, when the leader that began to end it is replaced."""

from itertools import permutations

import pytest

from scheduling.loop.multinode_results import MultinodeResult
from scheduling.models import Attempt

NODES = (1, 2, 3)
GIVEN_UP = {"cause": "lost", "message": "it stopped answering"}


def obeyed(request):
    """A shepherd's report of an end repeats the cause and message of the stop request."""
    return {"cause": request["cause"], "message": request.get("message", "")}


def parts():
    return MultinodeResult(Attempt(placement=[{"node": n, "name": f"n{n}"} for n in NODES]))


@pytest.mark.parametrize("silent", NODES)
def test_the_node_that_was_given_up_is_the_one_blamed(silent):
    leader = parts()
    leader.add_end(silent, GIVEN_UP)
    for node in leader.unfinished_nodes:
        leader.add_end(node, obeyed(leader.stop_reason()))
    result = leader.result()
    assert result.items() >= GIVEN_UP.items() and result.get("node", "n1") == f"n{silent}"


@pytest.mark.parametrize("silent", NODES)
@pytest.mark.parametrize("order", list(permutations(NODES)))
def test_a_job_is_still_lost_under_a_leader_that_never_gave_its_node_up(silent, order):
    old = parts()
    old.add_end(silent, GIVEN_UP)
    stopped = obeyed(old.stop_reason())

    came_back_in_time = parts()
    for node in order:
        came_back_in_time.add_end(node, stopped)
    assert came_back_in_time.result()["cause"] == "lost"

    still_at_work = parts()
    for node in order:
        if node != silent:
            still_at_work.add_end(node, stopped)
    assert still_at_work.stop_reason()["cause"] == "lost"


def test_the_others_end_with_the_script_whichever_is_reported_first():
    leader = parts()
    leader.add_end(2, {"cause": "done"})
    assert leader.stop_reason() == {}
    leader.add_end(1, {"cause": "", "exit_code": 0})
    assert leader.stop_reason() == {"cause": "done"}
    leader.add_end(3, {"cause": "done"})
    assert leader.result() == {"cause": "", "exit_code": 0}
