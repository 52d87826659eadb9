"""Whichever nodes are free, a job is granted no more than the most that it was quoted."""

import random

from scheduling.core.jobspec import Chunk
from scheduling.core.units import GB
from scheduling.planner.bounds import largest_size
from scheduling.planner.matching import resolve
from scheduling.planner.placement import idle_availability, place, size_of
from tests.planner.scenario import Scenario, host, request

SIZES = [(4, 8, 0), (4, 4, 2), (8, 8, 1), (3, 16, 1), (9, 12, 0), (10, 40, 4)]
WAYS = [
    [{"exclusive": True}, {"exclusive": True}, {"mem_per_node_bytes": 0}, {}],
    [{"place": "pack"}, {"place": "scatter"}, {"min_nodes": 2}, {"max_nodes": 2}, {}, {}, {}],
    [{"gpus_per_node": 1}, {"gpus_per_job": 3}, {"mem_per_job_bytes": 7 * GB}, {}, {}, {}],
    [{"required_hosts": ["n0"]}, {"chunks_per_node": 2}, {}, {}, {}, {}],
]


def random_request(dice):
    fields = {key: value for ways in WAYS for key, value in dice.choice(ways).items()}
    if dice.random() < 0.3:
        low, rule = dice.randint(1, 8), dice.choice(("fill", "single", "round_robin", "4"))
        slots = [(low, low + dice.choice((0, 3, 20)))]
        return request(count=low, slots=slots, parallel_environment=rule, **fields)
    chunks = [
        Chunk(dice.randint(1, 7), dice.randint(1, 3), dice.randint(1, 3) * GB)
        for _ in range(dice.choice((1, 1, 2)))
    ]
    return request(chunks=chunks, **fields)


def test_no_choice_of_free_nodes_gives_more_than_the_quote():
    dice, placed = random.Random(15), 0
    for _ in range(1500):
        sizes = dice.choices(dice.sample(SIZES, dice.choice((1, 2, 4))), k=dice.randint(1, 7))
        cluster = Scenario(*(host(n, *size) for n, size in enumerate(sizes))).cluster
        resolved = resolve(cluster, wanted := random_request(dice))
        [candidate], most = resolved.candidates, largest_size(cluster, resolved)
        availabilities = list(idle_availability(cluster, resolved, candidate))
        for _ in range(
            8 if place(resolved, candidate.rule, availabilities) else 0
        ):  # Else it is refused.
            free = dice.sample(availabilities, dice.randint(1, len(availabilities)))
            if assignments := place(resolved, candidate.rule, free):
                placed += 1
                size = size_of(assignments)
                assert all(a <= b for a, b in zip(size, most, strict=True)), (
                    sizes,
                    wanted,
                    assignments,
                )
    assert placed > 3000
