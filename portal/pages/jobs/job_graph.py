"""The layout of the job page's workflow graph: each job stands to the right of its dependencies."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from scheduling.models import Job
from scheduling.reports.workflow import Link, Workflow

# Of a box.
WIDTH = 168
HEIGHT = 48
COLUMN = WIDTH + 64
ROW = HEIGHT + 20
MARGIN = 12
_CONDITIONS = {"after": "starts", "afterany": "ends", "afterok": "succeeds", "afternotok": "fails"}


class Box(NamedTuple):
    """A job, and the position of its top left corner."""

    job: Job
    x: int
    y: int


class Arrow(NamedTuple):
    """A dependency: its SVG path, its type, and its description for a tooltip."""

    path: str
    kind: str
    description: str


class Drawing(NamedTuple):
    """Everything that the template needs to draw the SVG."""

    width: int
    height: int
    boxes: list[Box]
    arrows: list[Arrow]


def _depths(workflow: Workflow) -> dict[int, int]:
    """Return each job's column."""
    depths = {job.id: 0 for job in workflow.jobs}
    for _ in workflow.jobs:  # The rounds are bounded, since finished jobs may form a cycle.
        for link in workflow.links:
            depths[link.job] = max(depths[link.job], depths[link.target] + 1)
    order = sorted(set(depths.values()))
    return {job: order.index(depth) for job, depth in depths.items()}


def _arrow(link: Link, start: Box, end: Box) -> Arrow:
    x = start.x + WIDTH
    y = start.y + HEIGHT // 2
    to_x = end.x - 2
    to_y = end.y + HEIGHT // 2
    path = f"M{x},{y}"
    bend = (COLUMN - WIDTH) // 2
    if end.x - start.x > COLUMN:  # It crosses the columns between in the gap under a row.
        gap_y = start.y + (HEIGHT + ROW) // 2
        gap_x = x + 2 * bend
        x = to_x - 2 * bend
        path += f" C{gap_x - bend},{y} {gap_x - bend},{gap_y} {gap_x},{gap_y} H{x}"
        y = gap_y
    path += f" C{x + bend},{y} {to_x - bend},{to_y} {to_x - 6},{to_y} H{to_x}"
    description = (
        f"Job {link.job} runs once job {link.target} {_CONDITIONS.get(link.kind, link.kind)}"
    )
    if link.task_by_task:
        description += ", task by task"
    return Arrow(path, link.kind, description)


def draw(workflow: Workflow) -> Drawing:
    """Give each job of a workflow a position, and each dependency an arrow."""
    depths = _depths(workflow)
    columns = defaultdict(list)
    for job in workflow.jobs:
        columns[depths[job.id]].append(job)
    boxes: dict[int, Box] = {}

    def preferred_height(job: Job) -> float:
        """Return the mean height of a job's dependencies. In that order, few arrows cross."""
        targets = (link.target for link in workflow.links if link.job == job.id)
        return fmean([boxes[target].y for target in targets if target in boxes] or [0])

    for depth, jobs in sorted(columns.items()):
        for row, job in enumerate(sorted(jobs, key=preferred_height)):
            boxes[job.id] = Box(job, MARGIN + depth * COLUMN, MARGIN + row * ROW)
    return Drawing(
        max(box.x for box in boxes.values()) + WIDTH + MARGIN,
        max(box.y for box in boxes.values()) + HEIGHT + MARGIN,
        list(boxes.values()),
        [_arrow(link, boxes[link.target], boxes[link.job]) for link in workflow.links],
    )
