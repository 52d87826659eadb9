"""Which cores and threads an attempt gets, on stand-ins for the kernel's files."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodes.agent.daemon.resource_allocator import CpuGpuAllocator
from nodes.agent.host import topology
from nodes.agent.host.topology import Core
from tests.support.hardware import add_cpus


class Node:
    def __init__(self, cores, cpus=None):
        self.allocator, self.cpus = CpuGpuAllocator(False, cores), cpus or len(cores)
        self.claims, self._attempts = {}, 0

    def start(self, ncpus, **more):
        claim = self.allocator.choose(
            {"ncpus": ncpus, "node_cpus": self.cpus, "node_gpus": 0, **more}
        )
        self._attempts += 1
        self.claims[self._attempts] = claim
        self.allocator.reserve(self._attempts, claim)
        return claim

    def end(self, attempt):
        self.allocator.release(attempt)
        del self.claims[attempt]

    def cpus_of(self, *sizes, **more):
        return [self.start(size, **more)["cpus"] for size in sizes]


@pytest.fixture
def cores(tmp_path):
    """Two sockets of four cores. Core N has the threads N and N + 8."""
    return add_cpus(tmp_path)


def test_the_topology_is_that_of_the_cpus_that_may_be_used(tmp_path):
    cores = add_cpus(tmp_path, numa_per_socket=2)
    assert topology.summary(cores) == {"cpus": 16, "cores": 8, "sockets": 2, "numa_nodes": 4}
    assert topology.discover([1, 6, 14, 99], str(tmp_path)) == [
        Core(0, 0, (1,)),
        Core(0, 0, (99,)),
        Core(1, 3, (6, 14)),
    ]


def test_on_a_node_with_smt_two_jobs_never_share_a_core(cores):
    assert Node(cores).cpus_of(1, 1, 3) == [[0, 8], [1, 9], [4, 5, 6, 12, 13, 14]]
    assert Node(cores).start(2)["slots"] == [[0, 8], [1, 9]]


def test_where_threads_are_counted_jobs_share_a_core_only_when_they_must(cores):
    node = Node(cores, cpus=16)
    assert node.cpus_of(1, 3, 2, 8) == [[0], [1, 2, 9], [3, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    assert node.cpus_of(2) == [[8, 10]]
    assert Node(cores, cpus=16).cpus_of(3, one_thread=True) == [[0, 1, 2]]


def test_a_job_may_ask_to_be_spread_or_to_divide_its_cores(cores):
    assert Node(cores).start(2, spreads_cpus=True)["slots"] == [[0, 8], [4, 12]]
    assert Node(cores).start(4, cpus_per_socket=2)["cpus"][:4] == [0, 1, 4, 5]
    whole_node = Node(cores).start(8, cpus_per_socket=1)
    assert [slot[0] for slot in whole_node["slots"]] == [0, 4, 1, 2, 3, 5, 6, 7]
    assert Node(cores).start(2, cpus_per_core=2)["slots"] == [[0], [8], [1], [9]]


def test_only_a_job_that_needs_them_takes_the_cores_of_a_suspended_one(cores):
    node = Node(cores)
    node.cpus_of(4, 2)
    node.allocator.set_cpus_lent(1, True)
    assert node.cpus_of(1) == [[6, 14]]
    assert node.start(4)["cpus"] == node.claims[1]["cpus"]


@st.composite
def machines(draw):
    """Some have cores with different numbers of threads."""
    sockets, nodes, size = (draw(st.integers(1, most)) for most in (3, 2, 3))
    threads = draw(st.sampled_from([(1,), (2,), (4,), (2, 1)]))
    return [
        Core(n // size // nodes, n // size, tuple(range(4 * n, 4 * n + threads[n % len(threads)])))
        for n in range(sockets * nodes * size)
    ]


OPTIONS = [{}, {}, {}, {"spreads_cpus": True}, {"cpus_per_socket": 2}, {"one_thread": True}]


@given(machines(), st.sampled_from(["cores", "threads", "more"]), st.data())
def test_jobs_are_kept_apart_and_each_is_kept_together(cores, counted, data):
    core_of = {cpu: core for core in cores for cpu in core.cpus}
    count = {"cores": len(cores), "threads": len(core_of), "more": 2 * len(core_of) + 1}[counted]
    node, sizes = Node(cores, count), {}
    for _ in range(12):
        room = count - sum(sizes[attempt] for attempt in node.claims)
        if not room or (node.claims and data.draw(st.integers(0, 2)) == 0):
            node.end(data.draw(st.sampled_from(sorted(node.claims))))
            continue
        use = Counter(cpu for claim in node.claims.values() for cpu in claim["cpus"])
        idle = [core for core in cores if not any(map(use.get, core.cpus))]
        size, options = data.draw(st.integers(1, room)), data.draw(st.sampled_from(OPTIONS))
        claim = node.start(size, **options)
        sizes[max(node.claims)] = size
        own = {core_of[cpu] for cpu in claim["cpus"]}
        assert len(claim["slots"]) == min(size, len(core_of))
        assert sorted(cpu for slot in claim["slots"] for cpu in slot) == claim["cpus"]
        others = core_of.keys() - set(claim["cpus"])
        assert all(use[cpu] <= use[other] for cpu in claim["cpus"] for other in others)
        if counted == "cores":
            assert {tuple(slot) for slot in claim["slots"]} == {core.cpus for core in own}
        room_in = Counter()
        for core in idle:
            weight = 1 if count == len(cores) else len(core.cpus)
            room_in.update({"all": weight, ("socket", core.socket): weight, core.numa_node: weight})
        if room_in.pop("all", 0) >= size:
            assert own <= set(idle)
        for place, has in room_in.items() if not options else ():
            level = "socket" if isinstance(place, tuple) else "numa_node"
            assert has < size or len({getattr(core, level) for core in own}) == 1
