"""The templates that every site has. Each is written out in whichever dialect is asked for."""

from dataclasses import dataclass
from typing import Any

from scheduling.core.units import GB
from scheduling.dialects import template_parameters

_THREADS = {"slurm": "${SLURM_CPUS_PER_TASK:-1}", "sge": "$NSLOTS"}
_INDEX = {"slurm": "$SLURM_ARRAY_TASK_ID", "pbs": "$PBS_ARRAY_INDEX", "sge": "$SGE_TASK_ID"}
_PROGRAM = "PROGRAM=./simulate  # The program to run\nINPUT=input.dat  # The file that it is given"
_RUN = '"$PROGRAM" "$INPUT"'


@dataclass(frozen=True)
class BuiltInTemplate:
    """A built-in template. It has the same attributes as a stored `Template`, where they are
    shared."""

    key: str
    name: str
    description: str
    fields: dict[str, Any]  # Written into the script as directives.
    commands: str
    parameter_lines: str = _PROGRAM
    dialects: tuple[str, ...] = ("pbs", "sge", "slurm")
    workdir: str = ""
    arguments: tuple[str, ...] = ()

    @property
    def parameters(self) -> list[template_parameters.Parameter]:
        return template_parameters.from_lines(self.parameter_lines)

    def body(self, dialect: str) -> str:
        """Return the script without its directives."""
        # A PBS job has OMP_NUM_THREADS already.
        threads = "" if dialect == "pbs" else f"export OMP_NUM_THREADS={_THREADS[dialect]}\n"
        commands = self.commands.format(threads=threads, index=_INDEX[dialect])
        return f"#!/bin/bash\n\n{commands}\n"


BUILT_IN = {
    template.key: template
    for template in (
        BuiltInTemplate("serial", "Serial", "One program on one core.", {"memory": GB}, _RUN),
        BuiltInTemplate(
            "openmp",
            "OpenMP",
            "One program with several threads, on one node.",
            {"cores": 4, "memory": 4 * GB},
            f"{{threads}}{_RUN}",
        ),
        BuiltInTemplate(
            "mpi",
            "MPI",
            "Many processes that pass messages, on any nodes.",
            {"tasks": 4, "memory": 4 * GB},
            f"mpiexec {_RUN}",
        ),
        BuiltInTemplate(
            "hybrid",
            "Hybrid",
            "MPI processes, each with several OpenMP threads.",
            {"tasks": 2, "cores": 2, "memory": 4 * GB},
            f"{{threads}}mpiexec {_RUN}",
            dialects=("pbs", "slurm"),  # A slot of Grid Engine is one core.
        ),
        BuiltInTemplate(
            "gpu",
            "GPU",
            "One program with a GPU and a few cores to feed it.",
            {"cores": 2, "gpus": 1, "memory": 8 * GB},
            f'echo "GPUs: $CUDA_VISIBLE_DEVICES"\n{_RUN}',
        ),
        BuiltInTemplate(
            "array",
            "Array over a list of files",
            "One task for each line of a list. Set the array to the number of lines.",
            {"array": "1-10", "memory": GB},
            "# Task N takes the file on line N of the list.\n"
            'file=$(sed -n "{index}"p < "$LIST" | tr -d \'\\r\')\n'
            'if [ -z "$file" ]; then echo "$LIST has no line {index}" >&2; exit 1; fi\n'
            '"$PROGRAM" "$file"',
            "PROGRAM=./analyse  # The program to run\nLIST=files.txt  # A file with a path a line",
        ),
    )
}
