"""What every dialect provides, and what it is told about a run."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec, Origin, Submission
from scheduling.dialects.options import ParsedOptions, Table
from scheduling.dialects.script import HeaderRules

Aliases = Mapping[str, str]  # A site's own name for a resource: mem, gpus or scratch.


class Share(NamedTuple):
    """The part of a job on one node. `chunks` counts each of the spec's kinds."""

    node: str
    ncpus: int
    mem_bytes: int
    ngpus: int
    chunks: list[int]


@dataclass(frozen=True)
class RunContext:
    """One attempt, as a job's environment describes it."""

    job: int
    number: int
    index: int | None
    server: str
    user: str
    queue: str
    project: str
    parallel_environment: str
    arch: str
    shares: list[Share]
    restarts: int
    position: int = 0  # Of the node that it is described for.

    @property
    def here(self) -> Share:
        return self.shares[self.position]

    @property
    def pbs_id(self) -> str:
        return f"{self.job}{'' if self.index is None else f'[{self.index}]'}.{self.server}"


@dataclass
class JobEnvironment:
    """What a job finds when it starts. Places and files are as in the agent's `Order`."""

    variables: dict[str, str] = field(default_factory=dict)
    places: dict[str, tuple[str, str]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)

    def set_path(self, name: str, path: str) -> None:
        if path.startswith("~"):
            self.places[name] = ("home", path[1:])
        else:
            self.variables[name] = path


class Dialect(abc.ABC):
    name: str
    title: str
    options: Table
    header: HeaderRules
    no_index: int  # What a path's index is outside an array.

    @abc.abstractmethod
    def begin(self, origin: Origin) -> Submission:
        """A job with this system's defaults."""

    def apply(self, options: ParsedOptions, submission: Submission, aliases: Aliases) -> None:
        """Lay one source of options over what the job has so far."""
        for given in options.given:
            option = given.option
            if option.refused:
                raise RequestError(
                    ErrorCode.UNSUPPORTED, f"{given}: {option.refused}", given.name, given.line
                )
            if option.ignored:
                place = f"line {given.line}: " if given.line else ""
                submission.warnings.append(f"{place}{given.name} has no effect: {option.ignored}")
            elif option.sets:
                setattr(submission.spec, option.sets, given.value)
            if given.line:
                submission.lines[given.text] = given.line
            else:
                submission.lines.pop(given.text, None)
        self._apply(options, submission, aliases)

    @abc.abstractmethod
    def _apply(self, options: ParsedOptions, submission: Submission, aliases: Aliases) -> None:
        """The options that do more than set one field."""

    @abc.abstractmethod
    def finish(self, submission: Submission) -> None:
        """Choose the interpreter, and add the variables that describe the submission."""

    @abc.abstractmethod
    def default_output(self, spec: JobSpec, stream: str) -> tuple[str, str]:
        """Templates for the path of `stdout` or `stderr`, and for its name in a directory."""

    @abc.abstractmethod
    def add_environment(self, spec: JobSpec, run: RunContext, environment: JobEnvironment) -> None:
        """Add this system's variables, files and messages."""
