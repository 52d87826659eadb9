"""srun and MPI. Started as plain copies, the ranks of an MPI program would each be a world alone.

A program that is linked with an MPI is started by that MPI's own mpiexec. For any other, such as a
Python script, the ranks are told of a process manager that is only a trap: one that calls it is
an MPI program after all, and the step ends with a message.
"""

from __future__ import annotations

import contextlib
import os
import re
import select
import threading
from collections.abc import Callable
from typing import Any

from .server_connection import say

_LIBRARY = re.compile(r"\b(libmpich\w*\.so[.\d]*|libmpi\.so\.\d+) => (/\S+)")
ADVICE = (
    "error: this is an MPI program, and srun cannot tell which MPI it uses, so its ranks would "
    "each run alone. Start it with mpiexec in place of srun; that finds the job's nodes by itself."
)


def launch_command(step: dict[str, Any], environment: dict[str, str]) -> list[str] | None:
    import mmap
    import shutil

    path, name = f"{environment.get('PATH', '')}:.", step["command"][0]
    program = shutil.which(os.path.join(step["directory"] * ("/" in name), name), path=path)
    ranks = sum(count for _, _, count in step["places"])
    try:
        with open(program or "", "rb") as file:
            content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        # In a step, Open MPI will not even run alone. But one rank is not worth a call of ldd.
        if content[:4] != b"\x7fELF" or (ranks == 1 and content.find(b"libmpi", 0, 1 << 24) < 0):
            return None
        import subprocess

        linked = subprocess.run(["ldd", file.name], capture_output=True, env=environment).stdout
    except (OSError, ValueError):
        return None
    if not (found := _LIBRARY.search(os.fsdecode(linked))):
        return None
    is_hydra = "mpich" in found[1] or found[1].endswith(".12")  # MPICH, and those of its ABI.
    # A system's own directories may hold several MPIs; any other holds one, beside its launcher.
    names = ["mpiexec.hydra"] if is_hydra else ["mpiexec.openmpi", "orterun"]
    if not found[2].startswith(("/usr/lib/", "/lib")):
        above = os.path.dirname(os.path.dirname(found[2]))
        names = [f"{above}/bin/mpiexec", f"{above}/../bin/mpiexec", *names]
    if not (launcher := next(filter(None, (shutil.which(n, path=path) for n in names)), None)):
        return None
    hosts = ",".join(f"{node}:{count}" for _, node, count in step["places"])
    command = [launcher, "-n", str(ranks)]
    if is_hydra:
        command += ["-hosts", hosts, *["-l"] * step["label"]]
    else:
        command += ["--host", hosts, "--bind-to", "none", *["--tag-output"] * step["label"]]
    return [*command, os.path.abspath(file.name), *step["command"][1:]]


class Guard:
    """MPICH and its kin call on the descriptor PMI_FD, and Open MPI on PMIx's port."""

    def __init__(self, size: int) -> None:
        import socket

        self.has_tripped = False
        self._size, self._namespace = size, f"fairway-{os.urandom(8).hex()}"
        self._pmi, self._theirs = socket.socketpair()
        self._theirs.set_inheritable(True)
        self._pmix = socket.create_server(("127.0.0.1", 0))

    def variables(self, rank: int) -> dict[str, str]:
        address = f"{self._namespace}.0;tcp4://127.0.0.1:{self._pmix.getsockname()[1]}"
        return {
            **{f"PMIX_SERVER_URI{version}": address for version in (2, 21, 3, 4, 41)},
            "PMIX_NAMESPACE": self._namespace,
            **dict.fromkeys(("PMIX_RANK", "PMI_RANK"), str(rank)),
            "PMI_SIZE": str(self._size),
            "PMI_FD": str(self._theirs.fileno()),
            "OMPI_MCA_ess": "pmi",
        }

    def start(self, end_ranks: Callable[[], None]) -> None:
        def watch() -> None:
            while self._pmi not in select.select([self._pmi, self._pmix], [], [])[0]:
                with contextlib.suppress(OSError):
                    caller = self._pmix.accept()[0]
                    caller.settimeout(2)
                    if self._namespace.encode() in caller.recv(4096):  # Not just anyone.
                        break
            self.has_tripped = True
            say(ADVICE, "srun")
            end_ranks()

        threading.Thread(target=watch, daemon=True).start()
