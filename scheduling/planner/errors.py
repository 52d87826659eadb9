"""Attributes an exception to the job that was being handled, so that other jobs can go on."""

from collections.abc import Hashable
from types import TracebackType

# The jobs in open `handling` blocks, the innermost last. It is exact in the loop's process, where
# only one thread handles jobs.
_handled_jobs: list[int] = []


def job_being_handled() -> int | None:
    """Return the job of the innermost `handling` block. Another thread may ask."""
    return next(iter(_handled_jobs[-1:]), None)


class JobError(Exception):
    """An exception in the handling of one job, which is this error's `__cause__`.

    If `run` is given, only the run with that key is at fault.
    """

    def __init__(self, job: int, run: Hashable = None) -> None:
        super().__init__(f"job {job} could not be handled")
        self.job, self.run = job, run


class handling:  # Named as contextlib's are. A class costs a fifth of a generator's time.
    """A context manager that turns an exception into a `JobError`. The innermost names the job."""

    __slots__ = ("job", "run")

    def __init__(self, job: int, run: Hashable = None) -> None:
        self.job, self.run = job, run

    def __enter__(self) -> None:
        _handled_jobs.append(self.job)

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        _handled_jobs.pop()
        if isinstance(error, Exception) and not isinstance(error, JobError | MemoryError):
            raise JobError(self.job, self.run) from error
