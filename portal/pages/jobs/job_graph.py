"""Laying out a workflow for an SVG: each job stands to the right of all that it waits for."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from scheduling.models import Job
from scheduling.reports.workflow import Link, Workflow

WIDTH, HEIGHT = 168, 48  # Of a box.
COLUMN, ROW, MARGIN = WIDTH + 64, HEIGHT + 20, 12
_WORDS = {"after": "starts", "afterany": "ends", "afterok": "succeeds", "afternotok": "fails"}


class Box(NamedTuple):
    job: Job
    x: int
    y: int


class Arrow(NamedTuple):
    path: str
    kind: str
    words: str


class Drawing(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    arrows: list[Arrow]


def _depths(workflow: Workflow) -> dict[int, int]:
    depths = {job.id: 0 for job in workflow.jobs}
    for _ in workflow.jobs:  # No more rounds than that: finished jobs may form a ring.
        for link in workflow.links:
            depths[link.job] = max(depths[link.job], depths[link.target] + 1)
    order = sorted(set(depths.values()))
    return {job: order.index(depth) for job, depth in depths.items()}


def _arrow(link: Link, start: Box, end: Box) -> Arrow:
    x, y, to_x, to_y = start.x + WIDTH, start.y + HEIGHT // 2, end.x - 2, end.y + HEIGHT // 2
    path, bend = f"M{x},{y}", (COLUMN - WIDTH) // 2
    if end.x - start.x > COLUMN:  # It passes the columns between in the gap under a row.
        lane, near = start.y + (HEIGHT + ROW) // 2, x + 2 * bend
        x, before, y = to_x - 2 * bend, y, lane
        path += f" C{near - bend},{before} {near - bend},{lane} {near},{lane} H{x}"
    path += f" C{x + bend},{y} {to_x - bend},{to_y} {to_x - 6},{to_y} H{to_x}"
    words = f"Job {link.job} runs once job {link.target} {_WORDS.get(link.kind, link.kind)}"
    return Arrow(path, link.kind, words + ", task by task" * link.task_by_task)


def draw(workflow: Workflow) -> Drawing:
    depths, columns = _depths(workflow), defaultdict(list)
    for job in workflow.jobs:
        columns[depths[job.id]].append(job)
    boxes: dict[int, Box] = {}

    def level(job: Job) -> float:
        """Near those that it waits for, so that few arrows cross."""
        targets = (link.target for link in workflow.links if link.job == job.id)
        return fmean([boxes[target].y for target in targets if target in boxes] or [0])

    for depth, jobs in sorted(columns.items()):
        for row, job in enumerate(sorted(jobs, key=level)):
            boxes[job.id] = Box(job, MARGIN + depth * COLUMN, MARGIN + row * ROW)
    return Drawing(
        max(box.x for box in boxes.values()) + WIDTH + MARGIN,
        max(box.y for box in boxes.values()) + HEIGHT + MARGIN,
        list(boxes.values()),
        [_arrow(link, boxes[link.target], boxes[link.job]) for link in workflow.links],
    )
