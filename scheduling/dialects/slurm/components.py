"""The components of a heterogeneous job: the options that pass on, and the variables of each."""

import re
from collections.abc import Iterable, Sequence

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.dialects.options import GivenOption, OptionBudget, OptionTable, ParsedOptions
from scheduling.dialects.script import check_component_count

# The options that a component takes from those before it, unless it has its own.
_PROPAGATED = {
    "account", "begin", "chdir", "comment", "container", "dependency", "distribution", "exclude",
    "export", "gid", "hold", "immediate", "job-name", "kill-on-invalid-dep", "mem", "nice",
    "no-requeue", "open-mode", "propagate", "requeue", "reservation", "signal", "time", "wckey",
    "output", "error",
}  # fmt: skip
# The variables that describe one component, and so come again as SLURM_NAME_HET_GROUP_N.
OF_COMPONENT = re.compile(
    r"SLURM_(JOB_?ID|JOB_(NAME|ACCOUNT|PARTITION|NODELIST|NUM_NODES|CPUS_PER_NODE)|NODELIST|NNODES"
    r"|NODE_ALIASES|N?TASKS_PER_\w+|NTASKS|NPROCS|CPUS_PER_\w+|MEM_PER_\w+|GPUS(_PER_\w+)?"
    r"|THREADS_PER_CORE|DISTRIBUTION|GPU_BIND)"
)


def scan(table: OptionTable, words: Sequence[str]) -> list[ParsedOptions]:
    """Parse `OPTIONS : OPTIONS ... OPERANDS`. Only the last component has the operands."""
    budget = OptionBudget()
    components = [table.scan(words, budget=budget)]
    while components[-1].operands[:1] == [":"]:
        check_component_count(len(components) + 1)
        rest, components[-1].operands = components[-1].operands[1:], []
        components.append(table.scan(rest, budget=budget))
    return components


def check(spec: JobSpec) -> None:
    """Refuse what no component may ask for, at its submission or in a later change."""
    if spec.array:
        raise RequestError(ErrorCode.ARRAY, "a heterogeneous job cannot be an array")
    if spec.harvest:
        raise RequestError(ErrorCode.UNSUPPORTED, "a heterogeneous job cannot use --harvest")
    if spec.slots:
        raise RequestError(ErrorCode.UNSUPPORTED, "a heterogeneous job cannot use -pe")


def propagated(sources: Iterable[ParsedOptions]) -> ParsedOptions:
    """Return what the next component inherits from one with these sources, the weakest first."""
    kept: dict[str, GivenOption] = {}
    for given in (given for source in sources for given in source.given):
        key = given.option.key
        kept.pop("mem" if key in ("mem-per-cpu", "mem-per-gpu") else key, None)
        if key in _PROPAGATED:
            kept[key] = given
    return ParsedOptions(kept.values())


def group_variables(components: Sequence[dict[str, str]]) -> dict[str, str]:
    """Return the variables that tell of all the components, given each one's own."""
    variables = {"SLURM_HET_SIZE": str(len(components))}
    for offset, own in enumerate(components):
        for name in filter(OF_COMPONENT.fullmatch, own):
            variables[f"{name}_HET_GROUP_{offset}"] = own[name]
    return variables
