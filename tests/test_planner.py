"""The planner, on plain data."""

from collections import Counter, defaultdict

from hypothesis import given
from hypothesis import strategies as st

from scheduling.dialects.spec import Chunk, JobSpec
from scheduling.planner.cluster import Cluster, EnvironmentRule, Host, QueueRule
from scheduling.planner.demand import demand_of
from scheduling.planner.plan import Request, Snapshot, fit_when_idle, plan

IDLE = {"mem_free": 1 << 40, "swap_free": 0}


def cluster_of(*cores, started=True):
    hosts = (
        Host(n, f"n{n}", {"cpus": count, "mem": 100, "gpus": 0}) for n, count in enumerate(cores)
    )
    rules = (EnvironmentRule("full", "4"), EnvironmentRule("single", "single"))
    return Cluster(tuple(hosts), {"q": QueueRule("q", started=started)}, rules)


def demand(cores=1, mem=1, count=1, **fields):
    return demand_of(JobSpec("pbs", queues=["q"], chunks=[Chunk(count, cores, mem)], **fields), {})


def decide(cluster, *demands, used=None, down=(), tasks=1):
    waiting = defaultdict(list)
    for number, shape in enumerate(demands):
        waiting[shape].append(Request((number,), number, tasks))
    available = {host.id: IDLE for host in cluster.hosts if host.id not in down}
    return plan(Snapshot(cluster, used or {}, available), waiting)


def placed(decision):
    return [(start.job, start.grants[0].host.name) for start in decision.starts]


def test_first_fit_in_arrival_order_passes_over_a_job_that_does_not_fit():
    decision = decide(cluster_of(4, 4), demand(3), demand(3), demand(2), demand(1))
    assert placed(decision) == [(0, "n0"), (1, "n1"), (3, "n0")]
    assert decision.reasons[demand(2)].text == "Waiting for 2 cores and 1 B of memory to be free"


def test_an_exclusive_job_waits_for_an_idle_node_and_takes_all_of_it():
    decision = decide(cluster_of(4, 4), demand(exclusive=True), demand(4), used={0: {"cpus": 1}})
    assert placed(decision) == [(0, "n1")]
    assert decision.starts[0].grants[0].amounts == {"cpus": 4, "mem": 100}


def test_each_kind_of_wait_has_its_reason():
    def code(cluster, shape, **state):
        return decide(cluster, shape, **state).reasons[shape].code

    assert code(cluster_of(4), demand(), down=[0]) == "unavailable"
    assert code(cluster_of(4, started=False), demand()) == "queue"
    assert code(cluster_of(4), demand(5)) == "never"
    assert code(cluster_of(4, 4), demand(3, count=2)) == "nodes"


def test_whether_a_job_could_ever_run_on_several_nodes():
    def shares(shape):
        found = fit_when_idle(cluster_of(8, 4, 4), shape)
        return found and [sum(grant.copies) for grant in found[1]]

    assert shares(demand(3, count=4)) == [2, 1, 1]
    assert shares(demand(3, count=5)) is shares(demand(3, count=3, place="pack")) is None
    assert shares(demand(count=3, place="scatter")) == [1, 1, 1]
    assert shares(demand(count=5, slots=[(5, 11)], parallel_environment="full")) == [4, 4]
    assert shares(demand(count=9, slots=[(9, 9)], parallel_environment="single")) is None


def test_a_long_backlog_of_one_shape_is_read_only_as_far_as_it_starts():
    requests = (Request((number,), number, 1) for number in range(10**9))
    decision = plan(Snapshot(cluster_of(4), {}, {0: IDLE}), {demand(): requests})
    assert (len(decision.starts), next(requests).job) == (4, 5)


@given(
    st.lists(st.integers(1, 8), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 70), st.integers(1, 2)), max_size=8),
)
def test_no_node_is_overfilled_and_nothing_that_fits_is_left_waiting(cores, sizes):
    decision = decide(cluster_of(*cores), *(demand(*size) for size in sizes), tasks=2)
    used = defaultdict(Counter)
    for start in decision.starts:
        used[start.grants[0].host.id] += start.grants[0].amounts
    free = [(total - used[n]["cpus"], 100 - used[n]["mem"]) for n, total in enumerate(cores)]
    assert all(cpus >= 0 and mem >= 0 for cpus, mem in free)
    started = Counter(start.job for start in decision.starts)
    for job, (each, memory, count) in enumerate(sizes):
        if started[job] < 2:
            assert demand(each, memory, count) in decision.reasons
            assert not any(each * count <= cpus and memory * count <= mem for cpus, mem in free)
