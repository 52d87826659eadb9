"""Attributes an exception to the job that was being handled, so that other jobs can go on."""

from collections.abc import Hashable
from types import TracebackType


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
        return None

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, JobError | MemoryError):
            raise JobError(self.job, self.run) from error
