"""Each MPI that the tests use, as a directory with the ring program and its usual launchers."""

import subprocess
from pathlib import Path

from tests.support.needs import CACHE, MPIS

RING = Path(__file__).parent / "ring.c"
SUMS = RING.with_name("sums.c")
OF_DEBIAN = ["openmpi", "mpich"]
ALL = [*OF_DEBIAN, *MPIS]


def build(name, directory, source=RING):
    program, prefix, before = directory / source.stem, CACHE / name, ""
    launcher = f"/usr/bin/{{}}.{name}" if name in OF_DEBIAN else f"{prefix}/bin/{{}}"
    if name in OF_DEBIAN:
        commands = [[f"mpicc.{name}", "-o", program, source]]
    elif name == "openmpi5":
        commands = [["env", "OMPI_CC=gcc", prefix / "bin/mpicc", "-o", program, source]]
    else:  # Its runtime comes without headers, and has MPICH's binary interface.
        library = [f"-L{prefix}/lib", "-l:libmpi.so.12", f"-Wl,-rpath,{prefix}/lib"]
        commands = [["mpicc.mpich", "-c", "-o", f"{program}.o", source]]
        commands += [["gcc", "-o", program, f"{program}.o", *library]]
        before = f"CONDA_PREFIX={prefix} PATH={prefix}/bin:$PATH\n"
        before += f". {prefix}/etc/conda/activate.d/mpivars.activate.sh\n"
    for command in commands:
        subprocess.run(command, check=True)
    for usual in ("mpiexec", "mpirun"):
        (directory / usual).write_text(f'#!/bin/bash\n{before}exec {launcher.format(usual)} "$@"\n')
        (directory / usual).chmod(0o755)
    # As a user's wrapper script is, this hides from srun which MPI the program uses.
    (directory / "wrapped").write_text(f'#!/bin/bash\n{before}"$@"\n')
    (directory / "wrapped").chmod(0o755)
    return directory
