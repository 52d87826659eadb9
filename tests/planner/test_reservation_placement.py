"""What a node has free in every occurrence of a new reservation."""

import random

from scheduling.planner.reservation_placement import _free_throughout
from scheduling.planner.timeline import Timeline, booking, release


def test_skipping_occurrences_gives_what_looking_at_each_does():
    dice = random.Random(1)
    for _ in range(1000):
        timeline = Timeline.idle(None, (16, 64))
        for _ in range(dice.randrange(4)):
            amounts, start = (dice.randrange(4), dice.randrange(16)), dice.randrange(40)
            if dice.random() < 0.3:
                timeline = timeline.with_events(amounts, [release(start, amounts)])
            else:
                end = start + dice.randint(1, 9)
                timeline = timeline.with_events(None, booking(start, end, amounts))
        length = dice.randint(1, 4)
        starts = range(dice.randrange(10), 40, length + dice.randrange(4))
        times = [(start, start + length) for start in starts]

        in_each = [timeline.free_during(start, end) for start, end in times]
        assert _free_throughout(timeline, times) == tuple(map(min, *in_each))


def test_the_work_does_not_grow_with_the_occurrences(monkeypatch):
    periods = []
    monkeypatch.setattr(Timeline, "free_during", lambda _, *period: periods.append(period) or (1,))
    timeline = Timeline.idle(None, (4,), booking(1005, 1015, (3,)))

    _free_throughout(timeline, [(start, start + 2) for start in range(0, 5000, 10)])

    assert sorted(periods) == [(0, 2), (1010, 1012)]
