"""A job keeps to a limit on nodes or on a type of GPU by its choice of nodes."""

from scheduling.core.limit_types import NODES, parse_resource_caps
from scheduling.planner.cluster import LimitRule
from tests.planner.scenario import Scenario, host


def test_a_job_takes_roomier_nodes_to_keep_to_a_limit_on_nodes():
    cluster = Scenario(*[8] * 5, limits=(LimitRule("two", per="job", caps={NODES: 2}),))
    for node in range(3):
        cluster.running(4, 1, on=node)
    cluster.submit(count=12)
    [start] = cluster.plan().starts
    assert len(start.assignments) == 2


def test_a_job_that_names_no_type_of_gpu_counts_under_the_one_that_it_gets():
    hosts = [host(n, 8, gpus=2, gpu_types={kind: 2}) for n, kind in enumerate(("big", "small"))]
    cluster = Scenario(*hosts, limits=(LimitRule("one", caps=parse_resource_caps({"gpu:big": 1})),))
    for _ in range(4):
        cluster.submit(gpus=1)
    assert [start.assignments[0].host.id for start in cluster.plan().starts] == [0, 1, 1]
    assert cluster.reason(cluster.submit(gpus=2, gpu_type="big")).code == "gpu_limit"
