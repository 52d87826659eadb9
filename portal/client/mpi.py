"""How srun starts MPI programs, whose ranks would each run alone if started as plain copies.

A program that is linked with an MPI library is started by that MPI's own mpiexec. For any other,
such as a Python script, the ranks are given the address of a dummy process manager. A rank that
contacts it is an MPI program after all, and the step then ends with a message.
"""

from __future__ import annotations

import contextlib
import os
import re
import select
import threading
from collections.abc import Callable
from typing import Any

from .server_connection import print_error

_LIBRARY = re.compile(r"\b(libmpich\w*\.so[.\d]*|libmpi\.so\.\d+) => (/\S+)")
ADVICE = (
    "error: this is an MPI program, and srun cannot tell which MPI it uses, so its ranks would "
    "each run alone. Start it with mpiexec in place of srun; that finds the job's nodes by itself."
)


def launch_command(step: dict[str, Any], environment: dict[str, str]) -> list[str] | None:
    """Return the mpiexec command for a step, or None if its program is linked with no known MPI."""
    import shutil

    search_path = f"{environment.get('PATH', '')}:."
    name = step["command"][0]
    if "/" in name:
        name = os.path.join(step["directory"], name)
    program = shutil.which(name, path=search_path)
    rank_count = sum(count for _, _, count in step["places"])
    if not program:
        return None
    library = _linked_mpi(program, rank_count, environment)
    if not library:
        return None
    library_name, library_path = library
    is_hydra = "mpich" in library_name or library_name.endswith(".12")  # MPICH, or its ABI.
    names = ["mpiexec.hydra"] if is_hydra else ["mpiexec.openmpi", "orterun"]
    # A system's own directories may hold several MPIs; any other holds one, beside its launcher.
    if not library_path.startswith(("/usr/lib/", "/lib")):
        prefix = os.path.dirname(os.path.dirname(library_path))
        names = [f"{prefix}/bin/mpiexec", f"{prefix}/../bin/mpiexec", *names]
    launchers = (shutil.which(name, path=search_path) for name in names)
    launcher = next(filter(None, launchers), None)
    if not launcher:
        return None
    hosts = ",".join(f"{node}:{count}" for _, node, count in step["places"])
    command = [launcher, "-n", str(rank_count)]
    command += ["-hosts", hosts] if is_hydra else ["--host", hosts, "--bind-to", "none"]
    if step["label"]:
        command.append("-l" if is_hydra else "--tag-output")
    return [*command, os.path.abspath(program), *step["command"][1:]]


def _linked_mpi(
    program: str, rank_count: int, environment: dict[str, str]
) -> tuple[str, str] | None:
    """Return the name and the path of the MPI library that a program is linked with, if any."""
    import mmap

    try:
        with open(program, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        if content[:4] != b"\x7fELF":
            return None
        # In a step, Open MPI needs its launcher even for one rank. But most single ranks are not
        # MPI programs, and searching the file is cheaper than running ldd.
        if rank_count == 1 and content.find(b"libmpi", 0, 1 << 24) < 0:
            return None
        import subprocess

        linked = subprocess.run(["ldd", program], capture_output=True, env=environment).stdout
    except (OSError, ValueError):
        return None
    match = _LIBRARY.search(os.fsdecode(linked))
    return (match[1], match[2]) if match else None


class MpiDetector:
    """A dummy process manager, which detects ranks that turn out to use MPI.

    MPICH and its derivatives contact it on the descriptor PMI_FD, and Open MPI on a PMIx port.
    """

    def __init__(self, size: int) -> None:
        import socket

        self.has_detected = False
        self._size = size
        self._namespace = f"fairway-{os.urandom(8).hex()}"
        self._pmi, self._pmi_for_ranks = socket.socketpair()
        self._pmi_for_ranks.set_inheritable(True)
        self._pmix = socket.create_server(("127.0.0.1", 0))

    def variables(self, rank: int) -> dict[str, str]:
        """Return the variables that direct a rank's MPI library to this detector."""
        address = f"{self._namespace}.0;tcp4://127.0.0.1:{self._pmix.getsockname()[1]}"
        return {
            **{f"PMIX_SERVER_URI{version}": address for version in (2, 21, 3, 4, 41)},
            "PMIX_NAMESPACE": self._namespace,
            **dict.fromkeys(("PMIX_RANK", "PMI_RANK"), str(rank)),
            "PMI_SIZE": str(self._size),
            "PMI_FD": str(self._pmi_for_ranks.fileno()),
            "OMPI_MCA_ess": "pmi",
        }

    def start(self, end_ranks: Callable[[], None]) -> None:
        """Wait in a thread for a rank to make contact, then explain and call `end_ranks`."""

        def watch() -> None:
            while self._pmi not in select.select([self._pmi, self._pmix], [], [])[0]:
                with contextlib.suppress(OSError):
                    caller = self._pmix.accept()[0]
                    caller.settimeout(2)
                    # Any local process can connect, but only a rank knows the namespace.
                    if self._namespace.encode() in caller.recv(4096):
                        break
            self.has_detected = True
            print_error(ADVICE, "srun")
            end_ranks()

        threading.Thread(target=watch, daemon=True).start()
