"""The table of commands: each command's options, and the function that runs it.

To add a command such as `sdiag`:

1. Write slurm/sdiag.py, with an `OPTIONS` table and `run(call)`. slurm/sprio.py is a short model.
2. Add it to `SLURM` below, and to `LISTINGS` if it reads many jobs or nodes.
3. Add its name to the commands in portal/client/__init__.py, so that it is installed.
4. Run `make docs`, which rewrites docs/commands.md from the option tables.

A command fails by raising `RequestError`, which its system's errors.py then prints.
"""

from collections.abc import Callable
from typing import NamedTuple

from portal.commands import completion, qsub, rsh
from portal.commands.common import flavours, in_job
from portal.commands.common.call import Call
from portal.commands.pbs import control as pbs_control
from portal.commands.pbs import errors as pbs_errors
from portal.commands.pbs import pbsdsh, pbsnodes, qcat, qselect, tracejob
from portal.commands.pbs import qstat as pbs_qstat
from portal.commands.pbs import reservations as pbs_reservations
from portal.commands.sge import control as sge_control
from portal.commands.sge import errors as sge_errors
from portal.commands.sge import qacct, qhost, qmod, qrsh
from portal.commands.sge import qstat as sge_qstat
from portal.commands.sge import reservations as sge_reservations
from portal.commands.slurm import errors as slurm_errors
from portal.commands.slurm import (
    sacct,
    sacctmgr,
    salloc,
    sattach,
    sbatch,
    sbcast,
    scancel,
    scontrol,
    sinfo,
    sprio,
    squeue,
    srun,
    sshare,
    sstat,
)
from scheduling.core.errors import RequestError
from scheduling.dialects.options import OptionTable


class Command(NamedTuple):
    """One system's version of a command. `run` returns the exit status."""

    options: OptionTable
    run: Callable[[Call], int]


PBS = {
    "qsub": Command(qsub.TABLES["pbs"], qsub.run),
    "qstat": Command(pbs_qstat.OPTIONS, pbs_qstat.run),
    "qdel": Command(pbs_control.QDEL, pbs_control.qdel),
    "qhold": Command(pbs_control.QHOLD, pbs_control.qhold),
    "qrls": Command(pbs_control.QRLS, pbs_control.qrls),
    "qalter": Command(pbs_control.QALTER, pbs_control.qalter),
    "qsig": Command(pbs_control.QSIG, pbs_control.qsig),
    "qrerun": Command(pbs_control.QRERUN, pbs_control.qrerun),
    "qselect": Command(qselect.OPTIONS, qselect.run),
    "qcat": Command(qcat.QCAT, qcat.qcat),
    "qtail": Command(qcat.QTAIL, qcat.qtail),
    "tracejob": Command(tracejob.OPTIONS, tracejob.run),
    "pbsnodes": Command(pbsnodes.OPTIONS, pbsnodes.run),
    "pbsdsh": Command(pbsdsh.OPTIONS, pbsdsh.run),
    "pbs_rsub": Command(pbs_reservations.RSUB, pbs_reservations.rsub),
    "pbs_rstat": Command(pbs_reservations.RSTAT, pbs_reservations.rstat),
    "pbs_rdel": Command(pbs_reservations.RDEL, pbs_reservations.rdel),
}
SGE = {
    "qsub": Command(qsub.TABLES["sge"], qsub.run),
    "qstat": Command(sge_qstat.OPTIONS, sge_qstat.run),
    "qdel": Command(sge_control.QDEL, sge_control.qdel),
    "qhold": Command(sge_control.QHOLD, sge_control.qhold),
    "qrls": Command(sge_control.QRLS, sge_control.qrls),
    "qalter": Command(sge_control.QALTER, sge_control.qalter),
    **{name: Command(table, qrsh.run) for name, table in qrsh.TABLES.items()},
    "qmod": Command(qmod.OPTIONS, qmod.run),
    "qacct": Command(qacct.OPTIONS, qacct.run),
    "qhost": Command(qhost.OPTIONS, qhost.run),
    "qrsub": Command(sge_reservations.QRSUB, sge_reservations.qrsub),
    "qrstat": Command(sge_reservations.QRSTAT, sge_reservations.qrstat),
    "qrdel": Command(sge_reservations.QRDEL, sge_reservations.qrdel),
}
SLURM = {
    "sbatch": Command(sbatch.OPTIONS, sbatch.run),
    "srun": Command(srun.OPTIONS, srun.run),
    "salloc": Command(salloc.OPTIONS, salloc.run),
    "sattach": Command(sattach.OPTIONS, sattach.run),
    "sbcast": Command(sbcast.OPTIONS, sbcast.run),
    "sstat": Command(sstat.OPTIONS, sstat.run),
    "squeue": Command(squeue.OPTIONS, squeue.run),
    "scancel": Command(scancel.OPTIONS, scancel.run),
    "scontrol": Command(scontrol.OPTIONS, scontrol.run),
    "sinfo": Command(sinfo.OPTIONS, sinfo.run),
    "sacct": Command(sacct.OPTIONS, sacct.run),
    "sacctmgr": Command(sacctmgr.OPTIONS, sacctmgr.run),
    "sshare": Command(sshare.OPTIONS, sshare.run),
    "sprio": Command(sprio.OPTIONS, sprio.run),
}
# These can take long, so they take turns of their own: see portal/server/served_request.py.
LISTINGS = frozenset(
    {
        "qstat",
        "qselect",
        "qcat",
        "qtail",
        "tracejob",
        "pbsnodes",
        "qhost",
        "qacct",
        "squeue",
        "sinfo",
        "sacct",
        "sprio",
        "sshare",
        "sstat",
    }
)
SYSTEMS = {"pbs": PBS, "sge": SGE, "slurm": SLURM}
# Fairway's own programs, which belong to no system.
HELPER_COMMANDS: dict[str, Callable[[Call], int]] = {
    "fairway-rsh": rsh.run,
    "fairway-stage": in_job.stage,
    "fairway-completion": lambda call: completion.run(call, SYSTEMS),
}
_REPORTERS = {"pbs": pbs_errors.report, "sge": sge_errors.report, "slurm": slurm_errors.report}


def run(call: Call) -> int:
    """Run the command that the call names, and return its exit status."""
    if problem := call.size_problem:
        call.print_error(f"{call.name}: {problem}")
        return 1
    tables = {
        name: commands[call.name].options
        for name, commands in SYSTEMS.items()
        if call.name in commands
    }
    if call.name in HELPER_COMMANDS:
        try:
            return HELPER_COMMANDS[call.name](call)
        except RequestError as error:
            call.print_error(f"{call.name}: {error}")
            return 255
    if not tables:
        call.print_error(f"{call.name}: Fairway has no such command")
        return 127
    call.system = next(iter(tables))
    call.check_zone()
    try:
        if len(tables) > 1:
            call.system = flavours.choose_system(call, tables)
        return SYSTEMS[call.system][call.name].run(call)
    except RequestError as error:
        return _REPORTERS[call.system](call, error)
