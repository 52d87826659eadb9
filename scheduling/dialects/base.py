"""The interface that each dialect implements, and the data that it gets about a run."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec, Origin, Submission
from scheduling.dialects.options import OptionTable, ParsedOptions
from scheduling.dialects.script import HeaderRules

Aliases = Mapping[str, str]  # From a site's own resource name to mem, gpus or scratch.


class NodeShare(NamedTuple):
    """The part of a job that is on one node."""

    node: str
    ncpus: int
    mem_bytes: int
    ngpus: int
    chunks: list[int]  # How many of each entry of `JobSpec.chunks` the node has.


@dataclass(frozen=True)
class RunContext:
    """The facts about one attempt that go into the job's environment and output paths."""

    job: int
    number: int  # A Slurm array task's own job id; otherwise the same as `job`.
    index: int | None  # None outside an array.
    server: str
    user: str
    queue: str
    project: str
    parallel_environment: str
    arch: str
    shares: list[NodeShare]
    restarts: int
    position: int = 0  # The index in `shares` of the node whose environment is being built.

    @property
    def here(self) -> NodeShare:
        """The share of the node whose environment is being built."""
        return self.shares[self.position]

    @property
    def pbs_id(self) -> str:
        subjob = "" if self.index is None else f"[{self.index}]"
        return f"{self.job}{subjob}.{self.server}"


@dataclass
class JobEnvironment:
    """The variables, files and messages that a job gets on one node.

    They reach the node in the agent's `LaunchRequest`: see nodes/agent/protocol.py.
    """

    variables: dict[str, str] = field(default_factory=dict)
    # Variables that only the node can fill in. Each is a key such as "jobdir", and a suffix.
    node_variables: dict[str, tuple[str, str]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # By "jobdir/NAME" or "tmpdir/NAME".
    # The line that is added to the job's error file when the job is killed, by cause.
    notes: dict[str, str] = field(default_factory=dict)

    def set_path(self, name: str, path: str) -> None:
        """Set a variable to a path. The node expands a leading `~`, as only it knows the home."""
        if path.startswith("~"):
            self.node_variables[name] = ("home", path[1:])
        else:
            self.variables[name] = path


class Dialect(abc.ABC):
    """One batch system's options, defaults and job environment."""

    name: str
    title: str
    options: OptionTable
    header: HeaderRules
    index_outside_array: int  # The array index in the output paths of a job that is no array.

    @abc.abstractmethod
    def new_submission(self, origin: Origin) -> Submission:
        """Return a new submission with this system's defaults."""

    def apply(self, options: ParsedOptions, submission: Submission, aliases: Aliases) -> None:
        """Apply one source of options, such as a script's header, on top of the submission."""
        for given in options.given:
            option = given.option
            if option.refused:
                raise RequestError(
                    ErrorCode.UNSUPPORTED, f"{given}: {option.refused}", given.name, given.line
                )
            if option.ignored:
                prefix = f"line {given.line}: " if given.line else ""
                submission.warnings.append(f"{prefix}{given.name} has no effect: {option.ignored}")
            elif option.sets:
                setattr(submission.spec, option.sets, given.value)
            if given.line:
                submission.lines[given.text] = given.line
            else:
                submission.lines.pop(given.text, None)
        self._apply(options, submission, aliases)

    @abc.abstractmethod
    def _apply(self, options: ParsedOptions, submission: Submission, aliases: Aliases) -> None:
        """Apply the options that do more than set one field of the spec."""

    @abc.abstractmethod
    def finish(self, submission: Submission) -> None:
        """Choose the interpreter, and add the variables that describe the submission."""

    @abc.abstractmethod
    def default_output(self, spec: JobSpec, stream: str) -> tuple[str, str]:
        """Return two templates for `stdout` or `stderr`: its default path, and its file name.

        The file name is used when the job's own path turns out to be a directory.
        """

    @abc.abstractmethod
    def add_environment(self, spec: JobSpec, run: RunContext, environment: JobEnvironment) -> None:
        """Add this system's variables, files and messages for one run."""
