"""Where a step's tasks go, and the short forms in which that is passed on."""

import re

from hypothesis import given
from hypothesis import strategies as st

from portal.client.steps import layout
from portal.client.steps.exchange import Exchange
from portal.client.steps.placement import Free, place

nodes = st.lists(
    st.fixed_dictionaries(
        {
            "name": st.just("n"),
            "cores": st.integers(1, 8),
            "gpus": st.lists(st.sampled_from("ab"), max_size=3),
            "mem_bytes": st.integers(4, 16),
        }
    ),
    min_size=1,
    max_size=4,
)
groups = st.lists(
    st.fixed_dictionaries(
        {
            "tasks": st.integers(1, 6),
            "most_tasks": st.lists(st.integers(1, 8), min_size=4, max_size=4),
            "least_nodes": st.just(1),
            "most_nodes": st.integers(1, 4),
            "required_nodes": st.sampled_from([[], [0]]),
            "distribution": st.sampled_from(["block", "pack", "cyclic", "plane"]),
            "plane_size": st.integers(1, 3),
            "node_of_task": st.just([]),
            "cores_per_task": st.integers(1, 2),
            "overcommits": st.just(False),
            "takes_whole_nodes": st.sampled_from([False, False, True]),
            "gpus_per_task": st.sampled_from([0, 0, 1]),
            "gpus_per_node": st.just(0),
            "gpu_type": st.sampled_from(["", "a"]),
            "mem_per_node_bytes": st.sampled_from([0, 4]),
            "mem_per_core_bytes": st.just(0),
        }
    ),
    min_size=1,
    max_size=3,
)


@given(nodes, groups)
def test_every_task_is_placed_once_on_cores_and_gpus_of_its_own(nodes, groups):
    parts = place(nodes, groups, [Free.all_of(node) for node in nodes]) or []
    ranks = sorted(task["rank"] for part in parts for task in part["tasks"])
    assert not parts or ranks == list(range(sum(group["tasks"] for group in groups)))
    for part in parts:
        node = nodes[part["node"]]
        assert part["mem_bytes"] <= node["mem_bytes"]
        for kind, size in (("cores", node["cores"]), ("gpus", len(node["gpus"]))):
            taken = [unit for task in part["tasks"] for unit in task[kind]]
            assert len(set(taken)) == len(taken)
            assert set(taken) <= set(part[kind]) <= set(range(size))
        for task in part["tasks"]:
            group = groups[task["group"]]
            assert len(task["cores"]) == group["cores_per_task"]
            assert len(task["gpus"]) == group["gpus_per_task"]
            assert all(group["gpu_type"] in ("", node["gpus"][gpu]) for gpu in task["gpus"])
    for number, group in enumerate(groups if parts else []):
        counts = {p["node"]: sum(t["group"] == number for t in p["tasks"]) for p in parts}
        used = {index for index, count in counts.items() if count}
        assert set(group["required_nodes"]) <= used and len(used) <= group["most_nodes"]
        assert all(count <= group["most_tasks"][index] for index, count in counts.items())


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(1, 3))
def test_a_reader_of_the_process_mapping_finds_each_ranks_node(pattern, repeats):
    places = pattern * repeats
    triples = re.findall(r"\((\d+),(\d+),(\d+)\)", layout.process_mapping(places))
    once = [
        int(first) + node
        for first, count, each in triples
        for node in range(int(count))
        for _ in range(int(each))
    ]
    assert (once * len(places))[: len(places)] == places


def test_the_layout_of_a_large_step_is_short():
    assert layout.process_mapping([n % 1000 for n in range(128_000)]) == "(vector,(0,1000,1))"
    assert layout.process_mapping([n // 128 for n in range(128_000)]) == "(vector,(0,1000,128))"
    assert layout.to_ranges(range(7, 128_000, 1000)) == [[7, 127_008, 1000]]


@given(st.sets(st.integers(0, 40)))
def test_ranges_give_their_numbers_back(numbers):
    assert layout.from_ranges(layout.to_ranges(sorted(numbers))) == sorted(numbers)


def test_a_fence_waits_for_its_own_places_and_not_for_one_that_has_ended():
    sent = []
    exchange = Exchange([0, 1, 2], lambda place, note: sent.append((place, note["data"])))
    exchange.on_note(0, {"fence": "all", "ranks": None, "data": "a"})
    exchange.on_note(2, {"fence": "two", "ranks": [0, 2], "data": "y"})
    exchange.on_note(2, {"fence": "all", "ranks": None, "data": "c"})
    assert not sent
    exchange.on_note(0, {"fence": "two", "ranks": [0, 2], "data": "x"})
    exchange.on_place_ended(1)
    assert sent == [(0, ["x", "y"]), (2, ["x", "y"]), (0, ["a", "c"]), (2, ["a", "c"])]
