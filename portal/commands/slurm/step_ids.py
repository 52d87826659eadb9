"""The ids of steps, such as `12.0` and `12_3.batch`, by which commands select them."""

import re
from collections import defaultdict
from collections.abc import Sequence

from portal.commands.slurm.records import JobRecord
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import values
from scheduling.lifecycle import lookup
from scheduling.models import Attempt, Step


def split(word: str) -> tuple[str, str]:
    """Return the job's id and the step's name, which is empty if the word names no step."""
    match = re.fullmatch(r"(.+)\.(batch|extern|interactive|\d{1,9})", word, re.A)
    return (
        (match[1], str(int(match[2])) if match[2].isdigit() else match[2]) if match else (word, "")
    )


def running_step(attempt: Attempt, name: str) -> Step:
    step = attempt.steps.filter(number=name, ended_at=None).first() if name.isdigit() else None
    if not step:
        number = attempt.task.number or attempt.job_id
        raise RequestError(ErrorCode.UNKNOWN_JOB, f"no step {number}.{name} is running")
    return step


class NamedSteps:
    """The jobs that some ids name, and which of their rows were asked for."""

    def __init__(self, words: Sequence[str]) -> None:
        pairs = [split(word) for word in words]
        refs = [values.job_ref(job) for job, _ in pairs]
        self.matches = lookup.find_all(refs)
        found = lookup.with_components(refs, self.matches)
        self.selections = [match for matches in found for match in matches]
        self.has_steps = any(step for _, step in pairs)
        self._by_job = defaultdict[int, list[tuple[lookup.Selection, str]]](list)
        for matches, (_, step) in zip(found, pairs, strict=True):
            for match in matches if self.has_steps else ():
                self._by_job[match.job_id].append((match, step))

    def includes(self, row: JobRecord) -> bool:
        """Return whether an id names the row's step, or its job with no step."""
        return not self.has_steps or any(
            step in ("", row.step) and (not match.indices or match.indices & row.task.indices)
            for match, step in self._by_job[row.task.job_id]
        )
